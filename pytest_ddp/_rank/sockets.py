"""Cutting a rank off from its peers.

Gloo cannot abort, and no signal interrupts it. Shutting its sockets down makes the collectives
at both ends raise within milliseconds, after which fixtures can still be torn down.
"""

import contextlib
import stat
from collections.abc import Iterator

from pytest_ddp._common import linux
from pytest_ddp._common.unpatched import os, socket


class PeerSockets:
    """The sockets that lead from this rank to others."""

    def __init__(self) -> None:
        self._known: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """Take the sockets that open meanwhile for peers'. All others are the test's own."""
        before = _open_sockets()
        try:
            with linux.polite_new_threads():
                yield
        finally:
            self._known = self._known | (_open_sockets() - before)

    def cut(self) -> None:
        """Shut every connection to a peer down."""
        for fd, _ in self._known & _open_sockets():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
                connection.getpeername()  # Raises for a listener, whose shutdown aborts Gloo.
                connection.shutdown(socket.SHUT_RDWR)


def _open_sockets() -> set[tuple[int, int]]:
    """Return the descriptor and the inode of each socket, since descriptors are reused."""
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                found.add((fd, status.st_ino))
    return found
