"""Giving every debugger that is built on pdb a prompt at the controller's terminal.

Methods of `pdb.Pdb` itself are replaced, so `breakpoint()`, `dist.breakpoint()` and a debugger that
the user makes all behave alike. The terminal is held only while a prompt is shown. So a step over a
collective cannot wait for a rank that is itself waiting for the terminal.
"""

import bdb
import functools
import importlib
import inspect
import pdb
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any, NoReturn

from pytest_ddp._common.stacks import is_users, positions_from
from pytest_ddp._compat.stdlib import thread_frames
from pytest_ddp._debug import frames
from pytest_ddp._debug.terminal import BorrowedTerminal, NoDebugger
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.debugging import (
    DebuggerOptions,
    LeavePrompt,
    Leaving,
    OpenPostMortem,
    PromptGranted,
    PromptLeft,
    PromptRefused,
)
from pytest_ddp._protocol.encoding import Message

#: Returns the frames of the call with a serial, or of the latest call for 0, if they were kept.
CallFrames = Callable[[int], list[tuple[FrameType, int, int]]]


class RankDebugger:
    """There is one in a process."""

    def __init__(
        self,
        rank: int,
        options: DebuggerOptions,
        channel: Callable[[], Channel],
        unwind: Callable[[], NoReturn],
    ) -> None:
        """`unwind` ends the user's code in the main thread, once the user has quit."""
        self._rank, self._options, self._channel, self._unwind = rank, options, channel, unwind
        self._terminal = BorrowedTerminal(channel)
        self._main = threading.get_ident()
        self._error: BaseException | None = None
        self._post_mortems: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._first_path = ""
        self._is_tracing = self._is_prompting = False
        self.call_frames: CallFrames = lambda serial: []

    def install(self) -> None:
        """Take pdb over in this process, for good."""
        base: Any = pdb.Pdb
        base.interaction = self._at_the_terminal(base.interaction)
        base.get_stack = _get_stack
        base.stop_here = lambda debugger, frame: (
            bdb.Bdb.stop_here(debugger, frame)
            and (frames.is_worth_a_stop(frame, self._first_path or frame.f_code.co_filename))
        )
        pdb.set_trace = self._set_trace
        if self._options.post_mortem:  # Now, since Python starts no thread once it is exiting.
            threading.Thread(target=self._serve_post_mortems, daemon=True).start()

    def new_debugger(self, reason: str, **options: Any) -> Any:
        """Make the debugger that `--pdbcls` names, once this rank has the terminal."""
        __tracebackhide__ = True
        kind = self._debugger_class()
        if not self._terminal.take(reason):
            return _Skipped()
        if header := options.get("header"):
            print(header)
        self._first_path, self._is_tracing = "", True
        try:
            return kind()
        except BaseException:
            self._terminal.give_back("continued")
            raise

    def begin_users_code(self) -> None:
        self._error = None

    def end_users_code(self) -> None:
        """Stop stepping, which would otherwise go on in the next test."""
        if self._is_tracing:
            self._is_tracing = False
            if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
                sys.settrace(None)
            self._terminal.give_back("continued")

    def keep(self, error: BaseException | None) -> None:
        """Keep the first error of the user's code alive, if a post-mortem may follow."""
        if self._options.post_mortem and self._error is None:
            self._error = error

    def handle(self, message: Message) -> None:
        """Act on a message from the channel for interrupts, in the thread that reads that."""
        if isinstance(message, PromptGranted):
            self._terminal.answer([self._channel().fds.popleft() for _ in range(2)])
        elif isinstance(message, PromptRefused):
            self._terminal.answer(message)
        elif isinstance(message, LeavePrompt):
            self._terminal.end_input()
        elif isinstance(message, OpenPostMortem):
            self._post_mortems.put(message.serial)

    def _set_trace(self, **options: Any) -> None:
        __tracebackhide__ = True
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        self.new_debugger("set_trace", **options).set_trace(caller)

    def _serve_post_mortems(self) -> None:
        """They have a thread of their own, since a script's main one may be blocked in a call."""
        while True:
            self._post_mortem(self._post_mortems.get())

    def _post_mortem(self, serial: int) -> None:
        if (traceback := self._traceback_for(serial)) is None:
            self._channel().send(PromptLeft("continued"))
            return
        try:
            debugger = self.new_debugger("post_mortem")
        except NoDebugger as error:
            print(error, file=sys.stderr)
            self._channel().send(PromptLeft("continued"))
            return
        with suppress(SystemExit):
            debugger.reset()
            debugger.interaction(None, traceback)
        self._terminal.give_back("continued")

    def _traceback_for(self, serial: int) -> TracebackType | None:
        """Take the first of the places that has a frame of the user's, or else any."""
        candidates = [
            frames.as_traceback(self.call_frames(serial) if serial else []),
            self._error.__traceback__ if self._error else None,
            frames.as_traceback(positions_from(thread_frames().get(self._main))),
            frames.as_traceback(self.call_frames(0)),
        ]
        return next(filter(_has_users_frame, candidates), candidates[0] or candidates[1])

    def _debugger_class(self) -> Any:
        __tracebackhide__ = True
        module, _, name = (self._options.class_name or "pdb:Pdb").partition(":")
        try:
            return functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except (AttributeError, ImportError) as error:
            raise NoDebugger(f"--pdbcls: could not import '{module}:{name}': {error}") from None

    def _at_the_terminal(self, interaction: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(interaction)
        def interact(debugger: Any, frame: FrameType | None, *args: Any) -> None:
            __tracebackhide__ = True
            if self._terminal.is_held and self._is_prompting:  # As by pdb's `debug` command.
                return interaction(debugger, frame, *args)
            if not self._terminal.take("set_trace"):
                if frame is not None:
                    debugger.set_continue()
                return None
            self._first_path = self._first_path or (frame.f_code.co_filename if frame else "")
            self._is_tracing = self._is_prompting = True
            how: Leaving = "quit"
            try:
                how = self._prompt(debugger, lambda: interaction(debugger, frame, *args))
            finally:
                self._is_prompting = False
                self._terminal.give_back(how)
            if how == "quit":
                self._unwind() if threading.get_ident() == self._main else sys.exit()

        return interact

    def _prompt(self, debugger: Any, interact: Callable[[], None]) -> Leaving:
        label = f"[rank {self._rank}] "
        debugger.prompt = label + debugger.prompt.removeprefix(label)
        debugger.stdin, debugger.stdout = sys.stdin, sys.stdout
        debugger.use_rawinput = debugger.nosigint = True
        continued: list[bool] = []

        def set_continue() -> None:
            continued.append(True)
            type(debugger).set_continue(debugger)

        debugger.set_continue = set_continue
        try:
            interact()
        finally:
            del debugger.set_continue
        return "quit" if debugger.quitting else "continued" if continued else "stepping"


class _Skipped:
    """Stands for the debugger in a rank that `--ddp-debug-rank` has not picked."""

    def set_trace(self, frame: FrameType | None = None) -> None:
        pass

    def runcall(self, function: Callable[..., Any]) -> Any:
        __tracebackhide__ = True
        return function()


def _get_stack(debugger: Any, frame: FrameType | None, traceback: Any) -> tuple[Any, int]:
    """Open at the user's line after a failure, and in `dist.breakpoint()`."""
    whole, position = bdb.Bdb.get_stack(debugger, frame, traceback)
    stack = frames.without_harness(whole)
    is_torchs = frame is not None and frame.f_globals.get("__name__") == "torch.distributed"
    if frame is None or is_torchs or whole[position] not in stack:
        return stack, frames.users_position(stack)
    return stack, stack.index(whole[position])


def _has_users_frame(traceback: TracebackType | None) -> bool:
    while traceback is not None and not is_users(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    return traceback is not None
