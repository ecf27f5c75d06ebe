"""Supervising several runs at once, with code that was written for one.

Each run has a thread, but the threads take turns: only one executes at a time, and it gives way
only while it waits in `poll`. The ranks, which do the work, run side by side all the same.
"""

import select
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
#: A thread that is told to give up must kill its processes, which takes a few seconds at most.
_CLEANUP_TIMEOUT = 30.0

_turn = threading.Lock()


class _GiveUp(BaseException):
    """Unwinds a run, since the thread that waits for it has been interrupted."""


class _Taker(threading.Thread):
    """A thread that takes turns."""

    must_give_up = False


def side_by_side(calls: Sequence[Callable[[], T]]) -> list[T | None]:
    """Make the calls, each of which has a time limit of its own. One that raises gives None."""
    results: list[T | None] = [None] * len(calls)
    streams = sys.stdout, sys.stderr

    def make(number: int) -> None:
        with _turn, suppress(BaseException):
            sys.stdout, sys.stderr = streams
            try:
                results[number] = calls[number]()
            finally:
                sys.stdout, sys.stderr = streams

    threads = [_Taker(target=make, args=(n,), daemon=True) for n in range(len(calls))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        for thread in threads:
            thread.must_give_up = True
        for thread in (thread for thread in threads if thread.ident):
            thread.join(_CLEANUP_TIMEOUT)
        sys.stdout, sys.stderr = streams
    return results


def poll(poller: "select.poll", seconds: float) -> list[tuple[int, int]]:
    """Return the descriptors that are ready, once there is one or the time is up."""
    if not isinstance(thread := threading.current_thread(), _Taker):
        return poller.poll(seconds * 1000)
    streams = sys.stdout, sys.stderr  # A run redirects them.
    _turn.release()
    try:
        poller.poll(seconds * 1000)
    finally:
        _turn.acquire()
    sys.stdout, sys.stderr = streams
    if thread.must_give_up:
        raise _GiveUp
    return poller.poll(0)  # Another run may have read a channel that they share.
