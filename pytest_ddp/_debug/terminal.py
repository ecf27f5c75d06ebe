"""Borrowing the controller's terminal for as long as one prompt lasts."""

import queue
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import FileIO, TextIOWrapper

from pytest_ddp._common.unpatched import os
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.debugging import Leaving, PromptLeft, PromptRefused, WantsPrompt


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
