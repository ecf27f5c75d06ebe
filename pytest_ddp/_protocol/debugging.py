"""What a rank and the controller say about the debugger, on the rank's channel for interrupts."""

from dataclasses import dataclass
from typing import Literal

from pytest_ddp._protocol.encoding import Message

#: How a rank has left its prompt. One that is "stepping" will be back in a moment, as a rule.
Leaving = Literal["stepping", "continued", "quit"]


@dataclass(frozen=True)
class DebuggerOptions(Message):
    """What the command line says."""

    #: As `--pdbcls` names it, in the form "module:Class". Empty for pdb's own.
    class_name: str = ""
    #: `--pdb` is on, so the rank keeps the frames that a post-mortem needs.
    post_mortem: bool = False


@dataclass(frozen=True)
class WantsPrompt(Message):
    """A rank has stopped, and waits for its turn at the terminal."""

    #: Why, as in "set_trace".
    reason: str


@dataclass(frozen=True)
class PromptGranted(Message):
    """It comes with the descriptors of the terminal's input and output."""


@dataclass(frozen=True)
class PromptRefused(Message):
    """The rank gets no prompt. With a problem its code fails, and without one it goes on."""

    problem: str = ""


@dataclass(frozen=True)
class PromptLeft(Message):
    """The rank is done with the terminal, or has had no frames for a post-mortem."""

    how: Leaving


@dataclass(frozen=True)
class LeavePrompt(Message):
    """The user has pressed Ctrl-C, which reaches only the controller."""


@dataclass(frozen=True)
class OpenPostMortem(Message):
    """Ask for a prompt at the call with this serial, or for 0 where the request has ended."""

    serial: int = 0


@dataclass(frozen=True)
class MayExit(Message):
    """A script's process that has waited for a possible post-mortem need wait no longer."""
