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
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from io import FileIO, TextIOWrapper
from types import FrameType, TracebackType
from typing import Any, NoReturn

from pytest_ddp._common.stacks import is_harness, is_rank_loop, is_users, positions_from
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.stdlib import thread_frames
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.debugging import (
    DebuggerOptions,
    LeavePrompt,
    Leaving,
    OpenPostMortem,
    PromptGranted,
    PromptLeft,
    PromptRefused,
    WantsPrompt,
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
            and (_is_worth_a_stop(frame, self._first_path or frame.f_code.co_filename))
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
            _as_traceback(self.call_frames(serial) if serial else []),
            self._error.__traceback__ if self._error else None,
            _as_traceback(positions_from(thread_frames().get(self._main))),
            _as_traceback(self.call_frames(0)),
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
    stack = _without_harness(whole)
    is_torchs = frame is not None and frame.f_globals.get("__name__") == "torch.distributed"
    if frame is None or is_torchs or whole[position] not in stack:
        return stack, _users_position(stack)
    return stack, stack.index(whole[position])


def _has_users_frame(traceback: TracebackType | None) -> bool:
    while traceback is not None and not is_users(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    return traceback is not None


#: A frame with the line to show, as pdb lists them.
_StackEntry = tuple[FrameType, int]


def _without_harness(stack: Sequence[_StackEntry]) -> list[_StackEntry]:
    """Leave out the plugin's frames, and all that lie below the rank's own work."""
    paths = [frame.f_code.co_filename for frame, _ in stack]
    first = max((number for number, path in enumerate(paths) if is_rank_loop(path)), default=0)
    own = [entry for entry in stack[first:] if not is_harness(entry[0].f_code.co_filename)]
    start = next((n for n, (frame, _) in enumerate(own) if is_users(frame.f_code.co_filename)), 0)
    return own[start:] or list(stack)


def _users_position(stack: Sequence[_StackEntry]) -> int:
    """Return the position of the user's innermost frame, or else of the innermost of all."""
    own = (number for number, (frame, _) in enumerate(stack) if is_users(frame.f_code.co_filename))
    return max(own, default=len(stack) - 1)


def _is_worth_a_stop(frame: FrameType, first_path: str) -> bool:
    """Say whether this code runs for the user, and not for the harness.

    `first_path` is the file in which the debugger began, which may be an installed one.
    """
    current: FrameType | None = frame
    while current is not None:
        path = current.f_code.co_filename
        if is_harness(path):
            return False
        if path == first_path or is_users(path):
            return True
        current = current.f_back
    return True


def _as_traceback(innermost_first: Iterable[tuple[FrameType, int, int]]) -> TracebackType | None:
    """Make a traceback of frames, each with its instruction and its line."""
    traceback = None
    for frame, instruction, line in innermost_first:
        traceback = TracebackType(traceback, frame, instruction, line)
    return traceback


class NoDebugger(RuntimeError):
    """A breakpoint was reached where no prompt can be given."""


class BorrowedTerminal:
    """One thread at a time holds it. The process's standard streams lead there meanwhile."""

    def __init__(self, channel: Callable[[], Channel]) -> None:
        """`channel` returns the channel for interrupts, whose reader must call `answer`."""
        self._channel, self._pid = channel, os.getpid()
        self._answers: queue.SimpleQueue[PromptRefused | list[int]] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._holder: int | None = None
        self._restore = ExitStack()

    @property
    def is_held(self) -> bool:
        """Whether the calling thread holds it."""
        return self._holder == threading.get_ident() and os.getpid() == self._pid

    def take(self, reason: str) -> bool:
        """Wait for the terminal. Return False if this rank is to go on without a prompt.

        The wait lasts as long as the user stays at another prompt, and ends with the controller.
        """
        __tracebackhide__ = True
        if os.getpid() != self._pid:
            raise NoDebugger(
                "a process that a rank has started has no terminal for a debugger; for a "
                "DataLoader, pass num_workers=0"
            )
        if self.is_held:
            return True
        with ExitStack() as stack:
            stack.enter_context(self._turn)
            self._channel().send(WantsPrompt(reason))
            if isinstance(answer := self._answers.get(), PromptRefused):
                if answer.problem:
                    raise NoDebugger(answer.problem)
                return False
            _redirect(stack, *answer)
            self._holder, self._restore = threading.get_ident(), stack.pop_all()
        return True

    def give_back(self, how: Leaving) -> None:
        if self.is_held:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            self._holder = None
            # First, so that no other thread's wish comes before it.
            self._channel().send(PromptLeft(how))
            self._restore.close()

    def answer(self, answer: PromptRefused | list[int]) -> None:
        """Pass the controller's refusal, or the terminal's descriptors, to the waiting thread."""
        self._answers.put(answer)

    def end_input(self) -> None:
        """Make the prompt read the end of its input, as if the user had pressed Ctrl-D."""
        if (holder := self._holder) is not None:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)
            signal.pthread_kill(holder, signal.SIGWINCH)  # readline then looks at its input again.


def _redirect(stack: ExitStack, source: int, target: int) -> None:
    """Line editing needs the terminal on descriptors 0 and 1 themselves."""
    for name, number, terminal in (
        ("stdin", 0, source),
        ("stdout", 1, target),
        ("stderr", 2, target),
    ):
        with suppress(AttributeError, OSError, ValueError):
            getattr(sys, name).flush()
        stack.callback(os.close, saved := os.dup(number))
        stack.callback(os.dup2, saved, number)
        stack.callback(setattr, sys, name, getattr(sys, name))
        os.dup2(terminal, number)
        raw = FileIO(number, "w" if number else "r", closefd=False)
        setattr(sys, name, TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    os.close(source)
    os.close(target)
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing it turns line editing on.
