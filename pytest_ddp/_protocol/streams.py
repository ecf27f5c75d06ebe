"""Files that a child writes and the controller reads.

They are files, not pipes, so that a writer never blocks and what it wrote survives its crash.
They have no names, so that nothing is left on disk whoever dies.
"""

import fcntl
import signal
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from pytest_ddp._common import linux
from pytest_ddp._common.unpatched import os

_CHUNK = 1 << 20
#: The descriptors of a `Start` are stdout, stderr, then those that this lists for the child.
FDS_VARIABLE = "PYTEST_DDP_FDS"
# Real-time signals where there are any: training code uses SIGUSR1 and SIGUSR2.
#: Makes a rank write its stacks, even while it holds the GIL.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2 + 2) - 2


class RankFds(NamedTuple):
    """A rank's descriptors, besides stdout and stderr."""

    requests: int
    #: Read by a thread, while the main one runs the test.
    interrupts: int
    #: What pytest shows at once, such as live logs.
    terminal: int
    stacks: int
    journal: int


class Stream:
    """One such file, and how far it has been read."""

    def __init__(self, *, in_memory: bool = False) -> None:
        """Make it. One `in_memory` is quicker to write, and must be read as it grows."""
        self._file = (in_memory and linux.memory_file()) or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._freed = 0
        self.fd = self._file.fileno()
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)
        self._offset = 0

    def unread(self) -> int:
        """Count the bytes that were written since the last read."""
        return max(0, os.fstat(self.fd).st_size - self._offset)

    def chunks(self, *, whole_lines: bool = False) -> Iterator[bytes]:
        """Yield what was written since the last read, in pieces of bounded size."""
        remaining = self.unread()
        while remaining > 0:
            chunk = os.pread(self.fd, min(_CHUNK, remaining), self._offset)
            if whole_lines and (b"\n" in chunk or len(chunk) < _CHUNK):
                chunk = chunk[: chunk.rfind(b"\n") + 1]
            if not chunk:
                return
            self._offset += len(chunk)
            remaining -= len(chunk)
            if self._offset - self._freed > _CHUNK:
                linux.free_start_of_file(self.fd, self._offset)
                self._freed = self._offset
            yield chunk

    def text(self) -> str:
        return b"".join(self.chunks()).decode(errors="replace")

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def text_from(self, offset: int) -> str:
        """Return some of what is unread beyond this offset, and leave it unread."""
        return os.pread(self.fd, _CHUNK, max(offset, self._offset)).decode(errors="replace")

    def recycle(self) -> None:
        """Give the disk space back. Call it while the writer is idle."""
        if self._offset > _CHUNK and not self.unread():
            os.ftruncate(self.fd, 0)
            self._offset = self._freed = 0

    def close(self) -> None:
        self._file.close()
