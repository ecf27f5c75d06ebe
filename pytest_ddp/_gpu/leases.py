"""This module shares a host's GPUs between pytest processes.

Each GPU has a lock file, which the kernel frees when its holder dies. A process that wants GPUs
first takes a ticket, and is served once no earlier ticket is for any of the same GPUs, so that
small groups cannot starve a large one. It takes all the GPUs that it needs or none, so that two
processes cannot deadlock.

A ticket, NAME.ticket, lists the GPUs that are wanted. NAME.holder lists those of a lease, and says
who has it. Either counts only while its owner holds NAME.lock.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from pytest_ddp._common.unpatched import os, time
from pytest_ddp._gpu import lock_files

_POLL_INTERVAL = 0.05
#: A lease is kept for this many seconds even if others wait, since ranks on GPUs start slowly.
_MIN_HOLD_TIME = 5.0
#: A wait is announced after this many seconds.
_QUIET_WAIT = 1.0
#: The time comes first, so that tickets are ordered by their names.
_NOTE_NAME = re.compile(r"\d{20}-[0-9a-f]{8}")
_MAX_DESCRIPTION = 300


class LeaseError(Exception):
    """GPUs could not be leased: they did not come free, or the lock folder is unusable."""


class Lease:
    """The exclusive use of some GPUs, until `close` or the end of this process."""

    def __init__(self, gpu_locks: "GpuLocks", gpus: list[str], held: ExitStack) -> None:
        self.gpus = gpus
        self._gpu_locks = gpu_locks
        self._held = held
        self._taken_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether the lease has been held for its minimum time, and another request is waiting."""
        return time.monotonic() - self._taken_at > _MIN_HOLD_TIME and self._gpu_locks.is_wanted(
            self.gpus
        )

    def close(self) -> None:
        self._held.close()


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
            lock_files.prepare_folder(self._folder)
            with self._post("ticket", " ".join(gpus)) as name:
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
                "of mode 1777 that all users of these GPUs share"
            ) from None

    def is_wanted(self, gpus: Sequence[str], before: str | None = None) -> bool:
        """Return whether a live process is waiting for any of `gpus`.

        Given the name of a ticket as `before`, only earlier tickets count.
        """
        return any(
            (before is None or name < before) and not set(gpus).isdisjoint(text.split())
            for name, text in self._live_notes("ticket")
        )

    def holders(self, gpus: Sequence[str]) -> str:
        """Say who holds any of `gpus`."""
        counts: Counter[str] = Counter()
        for _, text in self._live_notes("holder"):
            held, _, description = text.partition("\n")
            # Another user wrote it, so leave out anything that a terminal would act on.
            holder = "".join(filter(str.isprintable, description[:_MAX_DESCRIPTION]))
            counts[holder] += len(set(gpus).intersection(held.split()))
        named = [f"{holder} holds {count}" for holder, count in counts.items() if count]
        return "; ".join(named) or "another pytest run holds them, or is ahead in the line"

    def _try_lease(self, gpus: Sequence[str], count: int) -> Lease | None:
        """Lock `count` of `gpus` without waiting, or lock none and return None."""
        self._live_notes("holder")  # A run that was killed has left its own behind.
        with ExitStack() as held:
            taken = []
            for gpu in gpus:
                if lock := lock_files.try_lock(self._lock_path(gpu)):
                    held.callback(lock.release)
                    taken.append(gpu)
                if len(taken) == count:
                    note = f"{' '.join(taken)}\n{_describe_this_process()}"
                    held.enter_context(self._post("holder", note))
                    return Lease(self, taken, held.pop_all())
        return None

    @contextmanager
    def _post(self, kind: str, text: str) -> Iterator[str]:
        """Keep a "ticket" or a "holder" note in the folder during the block, and yield its name."""
        name = f"{time.time_ns():020}-{os.urandom(4).hex()}"
        path, lock = self._folder / f"{name}.{kind}", lock_files.try_lock(self._lock_path(name))
        assert lock is not None  # Nobody knows the name before the note is written.
        try:
            lock_files.write_new(path, text)
            yield name
        finally:
            lock_files.remove_own(path)
            lock.release()

    def _live_notes(self, kind: str) -> list[tuple[str, str]]:
        """Return each such note's name and text. Remove those of this user's dead processes."""
        notes = []
        for path in sorted(self._folder.glob(f"*.{kind}")):
            if not _NOTE_NAME.fullmatch(path.stem):
                continue
            if lock_files.is_locked(lock := self._lock_path(path.stem)):
                notes.append((path.stem, lock_files.read_text(path)))
            else:
                lock_files.remove_own(path)
                lock_files.remove_own(lock)
        return notes

    def _lock_path(self, name: str) -> Path:
        return self._folder / (re.sub(r"[^\w-]", "_", name) + ".lock")


def _describe_this_process() -> str:
    process = psutil.Process()
    return f"process {process.pid} of {process.username()}, in {process.cwd()},"
