"""This module shares a host's GPUs between pytest processes.

Each GPU has a lock file, which the kernel frees when its holder dies. A process that wants GPUs
first takes a ticket, and is served once no earlier ticket is for any of the same GPUs, so that
small groups cannot starve a large one. It takes all the GPUs that it needs or none, so that two
processes cannot deadlock.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from pytest_ddp._common.unpatched import os, time

_POLL_INTERVAL = 0.05
#: A lease is kept for this many seconds even if others wait, since ranks on GPUs start slowly.
_MIN_HOLD_TIME = 5.0


class LeaseError(Exception):
    """GPUs could not be leased: they did not come free, or the lock folder is unusable."""


class Lease:
    """The exclusive use of some GPUs, until `close` or the end of this process."""

    def __init__(self, gpu_locks: "GpuLocks", locks: dict[str, BaseFileLock]) -> None:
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

    def take(self, gpus: Sequence[str], count: int, timeout: float) -> Lease | None:
        """Lease any `count` of `gpus`, or return None after waiting for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        try:
            with self._hold_ticket(gpus) as name:
                while True:
                    if not self.is_wanted(gpus, before=name) and (
                        lease := self._try_lease(gpus, count)
                    ):
                        return lease
                    if time.monotonic() >= deadline:
                        return None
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

    def _try_lease(self, gpus: Sequence[str], count: int) -> Lease | None:
        """Lock `count` of `gpus` without waiting, or lock none and return None."""
        locks = {}
        for gpu in gpus:
            if lock := self._try_lock(re.sub(r"[^\w-]", "_", gpu)):
                locks[gpu] = lock
            if len(locks) == count:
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
        with FileLock(self._folder / f"{name}.lock", timeout=1, mode=0o666):
            try:
                with (self._folder / f"{name}.ticket").open("x") as file:
                    os.fchmod(file.fileno(), 0o644)
                    file.write(" ".join(gpus))
                yield name
            finally:
                self._discard_ticket(name)

    def _has_live_owner(self, ticket: str) -> bool:
        """Return whether a ticket's owner still holds its lock. If not, remove the ticket."""
        lock = self._try_lock(ticket)
        if lock is not None:
            self._discard_ticket(ticket)
            lock.release()
        return lock is None

    def _discard_ticket(self, ticket: str) -> None:
        for suffix in ("ticket", "lock"):
            with suppress(OSError):
                (self._folder / f"{ticket}.{suffix}").unlink()

    def _try_lock(self, name: str) -> BaseFileLock | None:
        """Acquire NAME.lock without waiting, or return None if it is held."""
        lock = FileLock(self._folder / f"{name}.lock", mode=0o666)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return None
        return lock
