"""Writing the journal that `core.collectives.records` describes.

Each line is one write to a file, so that it is there even if Gloo aborts the process.
"""

import threading
from collections.abc import Callable, Hashable
from os import write

from pytest_ddp._observe.events import Call

_MAX_DEFINITIONS = 4096


class Journal:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.RLock()
        self._lines: dict[Hashable, bytes] = {}
        self._defined = 0
        #: How many calls were confirmed.
        self.serial = 0
        self._state = b"R\n"

    def define(self, key: Hashable, describe: Callable[[], Call]) -> bytes:
        """The line that stands for a call. Most calls repeat, so `describe` seldom runs."""
        line = self._lines.get(key)
        if line is None:
            text = describe().to_json().encode()
            with self._lock:
                number = self._defined % _MAX_DEFINITIONS
                self._defined += 1
                if len(self._lines) >= _MAX_DEFINITIONS // 2:
                    self._lines.clear()  # Long before a number is used again.
                line = self._lines[key] = b"%d\n" % number
                write(self._fd, b"D%d %s\n" % (number, text))
        return line

    def announce(self, line: bytes) -> None:
        write(self._fd, b"?" + line)

    def confirm(self, line: bytes) -> int:
        with self._lock:
            write(self._fd, line)
            self.serial += 1
            self._state = b"R\n"
            return self.serial

    def set_state(self, state: bytes, *, as_of: int) -> None:
        """Ignored if calls were made since number `as_of`, when the state was seen."""
        with self._lock:
            if as_of == self.serial and state != self._state:
                self._state = state
                write(self._fd, state)

    def note(self, line: bytes) -> None:
        write(self._fd, line)
