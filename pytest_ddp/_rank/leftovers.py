"""Letting the threads and child processes that tests have left finish, before a rank exits."""

import threading
import traceback
from collections.abc import Callable, Sequence

from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import exiting, stdlib
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.replies import RankOutcome

#: The seconds that they get after Ctrl-C. Those that are older than any test never get more, since
#: what stops them may be a hook, such as `pytest_unconfigure`, that no rank calls.
_BRIEF_WAIT = 2.0
_TICK = 0.01
_REMEDY = (
    "Its work may be unfinished. Wait for it in the test or in a fixture's teardown, or start it "
    "with daemon=True if it need not finish."
)


class Leftovers:
    """The threads and child processes that are not daemons. Make it before the first test."""

    def __init__(self, rank: int, channel: Channel) -> None:
        self._rank, self._channel = rank, channel
        self._older = {*exiting.running_threads(), *exiting.running_children()}

    def finish(self, seconds: float) -> RankOutcome | None:
        """Wait for them in an interpreter's order. Return a failure that names any which go on."""
        began = time.monotonic()
        if exiting.running_threads():
            exiting.release_threads()
            self._wait(exiting.running_threads, began, seconds)
        if exiting.running_children() and self._older.issuperset(exiting.running_threads()):
            exiting.release_children()
            self._wait(exiting.running_children, began, seconds)
        threads = [one for one in exiting.running_threads() if one not in self._older]
        children = [one for one in exiting.running_children() if one not in self._older]
        names = [f"thread {one.name!r}" for one in threads]
        names += [f"child process {one.name!r}" for one in children]
        if not names:
            return None
        waited = min(seconds, round(time.monotonic() - began))
        summary = f"cut off {', '.join(names)}, still running {waited:g} s into the rank's exit"
        details = "\n".join([*map(_describe, threads), _REMEDY])
        return RankOutcome(self._rank, "failed", summary, details=details, at=time.time())

    def _wait(self, running: Callable[[], Sequence[object]], began: float, seconds: float) -> None:
        while left := running():
            # The controller's next word is a second `Exit`, or its own end.
            is_hurried = bool(self._channel.inbox) or self._channel.is_readable(0)
            is_brief = is_hurried or self._older.issuperset(left)
            if time.monotonic() - began >= (min(seconds, _BRIEF_WAIT) if is_brief else seconds):
                return
            time.sleep(_TICK)


def _describe(thread: threading.Thread) -> str:
    frame = stdlib.thread_frames().get(thread.ident or 0)
    stack = "".join(traceback.format_stack(frame)) if frame else ""
    return f"Thread {thread.name!r} was at:\n{stack}"
