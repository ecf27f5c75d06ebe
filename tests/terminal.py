"""Running pytest on a scratch project, at a real pseudo-terminal."""

import os
import re
import select
import signal
import sys
import termios
import time

import psutil
from harness import clean_environ, is_running, run_pytest_in, server, wait_for

_PATIENCE = 90
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


def _main(path, name, args, environ):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    terminal = os.open(name, os.O_RDWR)  # It becomes the controlling terminal of the session.
    for number in range(3):
        os.dup2(terminal, number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    run_pytest_in(path, args, environ)


class Terminal:
    """A user's side of the terminal."""

    def __init__(self, project, *args):
        self._master, self._slave = os.openpty()
        self._modes = termios.tcgetattr(self._slave)
        args = [f"--basetemp={project.path / 'tmp'}", *args]
        environ = clean_environ({"TERM": "xterm", "HOME": str(project.path)})
        self._process = server.Process(
            target=_main, args=(project.path, os.ttyname(self._slave), args, environ)
        )
        self._process.start()
        self._raw, self._seen, self._family = b"", 0, set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        os.close(self._master)
        os.close(self._slave)

    @property
    def text(self):
        return _ESCAPES.sub("", self._raw.decode(errors="replace"))

    def expect(self, pattern):
        """Wait for new output that matches, and return all that is new up to the match's end."""
        deadline = time.monotonic() + _PATIENCE
        while not (found := re.compile(pattern).search(self.text, self._seen)):
            is_over = not self._process.is_alive()
            assert self._read() or not is_over, self.text
            assert time.monotonic() < deadline, self.text
        start, self._seen = self._seen, found.end()
        return self.text[start : found.end()]

    def prompt(self, rank):
        shown = self.expect(r"\[rank \d\] \(\w+\) ")
        assert re.search(rf"\[rank {rank}\] \(\w+\) $", shown), self.text
        self._family |= set(psutil.Process(self._process.pid).children(recursive=True))
        return shown

    def type(self, keys):
        os.write(self._master, keys.encode())

    def ask(self, rank, command):
        """Give a command at the prompt, and return all that is shown up to the next."""
        self.type(f"{command}\n")
        return self.prompt(rank)

    def finish(self, pattern):
        """Wait for pytest's end, see that it has left nothing behind, and return its exit code."""
        self.expect(pattern)
        wait_for(lambda: not self._read() and not self._process.is_alive())
        assert termios.tcgetattr(self._slave) == self._modes
        wait_for(lambda: not any(map(is_running, self._family)), 20)
        return self._process.exitcode

    def _read(self):
        if ready := select.select([self._master], [], [], 0.05)[0]:
            self._raw += os.read(self._master, 1 << 16)
        return bool(ready)
