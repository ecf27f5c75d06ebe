"""This module shares a host's GPUs between pytest processes.

Each GPU has a lock file, which the kernel frees when its holder dies. A process that wants GPUs
first takes a ticket, and is served once no earlier ticket is for any of the same GPUs, so that
small groups cannot starve a large one. It takes all the GPUs that it needs or none, so that two
processes cannot deadlock.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pytest_ddp._common.unpatched import os, time
from pytest_ddp._gpu.lock_files import LockFile, read_note, try_lock

_POLL_INTERVAL = 0.05
#: A lease is kept for this many seconds even if others wait, since ranks on GPUs start slowly.
_MIN_HOLD_TIME = 5.0
#: A wait is announced after this many seconds.
_QUIET_WAIT = 1.0


class LeaseError(Exception):
    """GPUs could not be leased: they did not come free, or the lock folder is unusable."""


class Lease:
    """The exclusive use of some GPUs, until `close` or the end of this process."""

    def __init__(self, gpu_locks: "GpuLocks", locks: dict[str, LockFile]) -> None:
        self.gpus = list(locks)
        self._gpu_locks = gpu_locks
        self._locks = locks
        self._taken_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether the lease has been held for its minimum time, and another request is waiting."""
        return time.monotonic() - self._taken_at > _MIN_HOLD_TIME and self._gpu_locks.is_wanted(
            self.gpus
        )

    def close(self) -> None:
        for lock in self._locks.values():
            lock.release()


class GpuLocks:
    """Leases GPUs through the lock files and the tickets in a folder that all runs share."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def take(
        self,
        gpus: Sequence[str],
        count: int,
        timeout: float,
        on_long_wait: Callable[[], None] | None = None,
    ) -> Lease | None:
        """Lease any `count` of `gpus`, or return None after waiting for `timeout` seconds."""
        began = time.monotonic()
        try:
            with self._hold_ticket(gpus) as name:
                while True:
                    if not self.is_wanted(gpus, before=name) and (
                        lease := self._try_lease(gpus, count)
                    ):
                        return lease
                    waited = time.monotonic() - began
                    if waited >= timeout:
                        return None
                    if on_long_wait is not None and waited > _QUIET_WAIT:
                        on_long_wait()
                        on_long_wait = None
                    time.sleep(_POLL_INTERVAL)
        except OSError as error:
            raise LeaseError(
                f"cannot lease GPUs in {self._folder}: {error}; give --ddp-lease-dir a folder "
                "that every user of these GPUs may write"
            ) from None

    def is_wanted(self, gpus: Sequence[str], before: str | None = None) -> bool:
        """Return whether a live process is waiting for any of `gpus`.

        Given the name of a ticket as `before`, only earlier tickets count.
        """
        for ticket in self._folder.glob("*.ticket"):
            with suppress(FileNotFoundError):
                if (
                    (before is None or ticket.stem < before)
                    and self._has_live_owner(ticket.stem)
                    and not set(gpus).isdisjoint(ticket.read_text().split())
                ):
                    return True
        return False

    def holders(self, gpus: Sequence[str]) -> str:
        """Say who holds any of `gpus`."""
        notes = Counter(read_note(self._lock_path(gpu)) for gpu in gpus)
        named = [f"{note} holds {count}" for note, count in notes.items() if note]
        return "; ".join(named) or "another pytest run holds them, or is ahead in the line"

    def _try_lease(self, gpus: Sequence[str], count: int) -> Lease | None:
        """Lock `count` of `gpus` without waiting, or lock none and return None."""
        locks = {}
        for gpu in gpus:
            if lock := try_lock(self._lock_path(gpu)):
                locks[gpu] = lock
            if len(locks) == count:
                for lock in locks.values():
                    lock.leave_note(_describe_this_process())
                return Lease(self, locks)
        Lease(self, locks).close()
        return None

    @contextmanager
    def _hold_ticket(self, gpus: Sequence[str]) -> Iterator[str]:
        """Wait in line for `gpus` during the block, and yield the ticket's name.

        NAME.ticket lists the GPUs, and holding NAME.lock shows that its owner is alive. The modes
        let other users share the folder.
        """
        with suppress(FileExistsError):
            self._folder.mkdir(parents=True)
            self._folder.chmod(0o777)
        # Tickets are ordered by their names, which start with the time.
        name = f"{time.time_ns():020}-{os.urandom(4).hex()}"
        lock = try_lock(self._lock_path(name))
        assert lock is not None  # Nobody knows the name before the ticket is written.
        try:
            with (self._folder / f"{name}.ticket").open("x") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(" ".join(gpus))
            yield name
        finally:
            self._discard_ticket(name)
            lock.release()

    def _has_live_owner(self, ticket: str) -> bool:
        """Return whether a ticket's owner still holds its lock. If not, remove the ticket."""
        lock = try_lock(self._lock_path(ticket))
        if lock is not None:
            self._discard_ticket(ticket)
            lock.release()
        return lock is None

    def _discard_ticket(self, ticket: str) -> None:
        for suffix in ("ticket", "lock"):
            with suppress(OSError):
                (self._folder / f"{ticket}.{suffix}").unlink()

    def _lock_path(self, name: str) -> Path:
        return self._folder / (re.sub(r"[^\w-]", "_", name) + ".lock")


def _describe_this_process() -> str:
    process = psutil.Process()
    return f"process {process.pid} of {process.username()}, in {process.cwd()},"
