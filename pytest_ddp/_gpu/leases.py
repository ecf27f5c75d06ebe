"""Sharing a host's GPUs between pytest processes.

Each GPU has a lock file, which the kernel frees when its holder dies. Whoever wants GPUs first
takes a ticket, and is served once no earlier ticket is for any of the same GPUs, so that small
groups cannot starve a large one. It takes all that it needs or none, so that nobody deadlocks.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_POLL_INTERVAL = 0.05
#: How long a holder may keep others waiting. A group on GPUs takes seconds to start.
_TENURE = 5.0


class LeaseError(Exception):
    pass


class Lease:
    def __init__(self, office: "GpuLocks", locks: dict[str, BaseFileLock]) -> None:
        self.gpus = list(locks)
        self._office = office
        self._locks = locks
        self._since = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether it is another's turn."""
        return time.monotonic() - self._since > _TENURE and self._office.is_wanted(self.gpus)

    def close(self) -> None:
        for lock in self._locks.values():
            lock.release()


class GpuLocks:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def take(self, gpus: Sequence[str], count: int, timeout: float) -> Lease | None:
        """`count` of these GPUs; None if they did not come free in time."""
        deadline = time.monotonic() + timeout
        try:
            with self._ticket(gpus) as name:
                while True:
                    if not self.is_wanted(gpus, before=name) and (lease := self._try(gpus, count)):
                        return lease
                    if time.monotonic() >= deadline:
                        return None
                    time.sleep(_POLL_INTERVAL)
        except OSError as error:
            raise LeaseError(
                f"cannot lease GPUs in {self._folder}: {error}; give --ddp-lease-dir a folder "
                "that every user of these GPUs may write"
            ) from None

    def is_wanted(self, gpus: Sequence[str], before: str = "~") -> bool:
        for ticket in self._folder.glob("*.ticket"):
            with suppress(FileNotFoundError):
                if (
                    ticket.stem < before
                    and self._is_alive(ticket.stem)
                    and not set(gpus).isdisjoint(ticket.read_text().split())
                ):
                    return True
        return False

    def _try(self, gpus: Sequence[str], count: int) -> Lease | None:
        locks = {}
        for gpu in gpus:
            if lock := self._lock(re.sub(r"[^\w-]", "_", gpu)):
                locks[gpu] = lock
            if len(locks) == count:
                return Lease(self, locks)
        Lease(self, locks).close()
        return None

    @contextmanager
    def _ticket(self, gpus: Sequence[str]) -> Iterator[str]:
        with suppress(FileExistsError):
            self._folder.mkdir(parents=True)
            self._folder.chmod(0o777)
        name = f"{time.time_ns():020}-{os.urandom(4).hex()}"
        with FileLock(self._folder / f"{name}.lock", timeout=1, mode=0o666):
            try:
                with (self._folder / f"{name}.ticket").open("x") as file:
                    os.fchmod(file.fileno(), 0o644)
                    file.write(" ".join(gpus))
                yield name
            finally:
                self._discard(name)

    def _is_alive(self, ticket: str) -> bool:
        lock = self._lock(ticket)
        if lock is not None:
            self._discard(ticket)
            lock.release()
        return lock is None

    def _discard(self, ticket: str) -> None:
        for suffix in ("ticket", "lock"):
            with suppress(OSError):
                (self._folder / f"{ticket}.{suffix}").unlink()

    def _lock(self, name: str) -> BaseFileLock | None:
        lock = FileLock(self._folder / f"{name}.lock", mode=0o666)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return None
        return lock
