"""Lending the terminal to ranks, one at a time: at a breakpoint, or for `--pdb`'s post-mortem.

The controller does nothing else meanwhile, and its clock stands still. So no time limit runs, and
no deadlock is declared.
"""

import inspect
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pytest

from pytest_ddp._common import clock
from pytest_ddp._common.stacks import is_pytests, is_users
from pytest_ddp._common.text import label_lines
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._compat import plugins, stdlib
from pytest_ddp._config.keys import CURRENT_ITEM, IS_REPEAT, OPTIONS
from pytest_ddp._process.client import RankProcess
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
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.verdict import Verdict
from pytest_ddp._pytest import reports

QUITTING = "Quitting debugger"
#: The seconds for which the terminal waits: for lower ranks that stop at the same line, for a rank
#: that is stepping, for one that is asked for a post-mortem, and for one that must leave.
_TOGETHER, _STEP, _ANSWER, _LEAVE = 0.1, 1.0, 30.0, 2.0
_TICK = 0.02
#: Set on a test once a rank's post-mortem has taken the place of pytest's own.
HAD_POST_MORTEM = pytest.StashKey[bool]()


def debugger_options(config: pytest.Config) -> DebuggerOptions:
    parts = config.getoption("usepdb_cls", None) or ()
    return DebuggerOptions(":".join(parts), bool(config.getoption("usepdb", False)))


class Prompts:
    """There is one for a session."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        #: Once the user has quit, the outcome that says so.
        self.quit: RankOutcome | None = None
        #: The rank that is stepping, and how much it had printed at its last prompt.
        self._stepping: tuple[RankProcess, int] | None = None

    def serve(self, ranks: Sequence[RankProcess], may_stop: bool) -> RankOutcome | None:
        """Answer ranks until none asks for a prompt. If the user quits now, return `quit`."""
        if not any(map(_has_message, ranks)):
            return None
        had_quit = self.quit is not None
        with self._at_the_terminal() as problem:
            if not (problem or self._stepping):
                _await_message(ranks[0], _TOGETHER)
            while asking := [process for process in ranks if _has_message(process)]:
                last = self._stepping[0] if self._stepping else None
                process = last if last in asking else asking[0]
                assert process is not None
                wish = process.interrupts.inbox.popleft()
                if not isinstance(wish, WantsPrompt):
                    continue
                if self.quit or not may_stop or not self._is_picked(process, ranks):
                    process.interrupts.send(PromptRefused())
                elif refusal := problem or _problem_with(process):
                    process.interrupts.send(PromptRefused(refusal))
                elif self._lend(process, wish) == "stepping":
                    _await_message(process, _STEP)
        return None if had_quit else self.quit

    def post_mortem(
        self,
        ranks: Sequence[RankProcess],
        places: Sequence[Sequence[int]],
        report: pytest.TestReport,
    ) -> str:
        """Show the report, and open a prompt at the first of these places that has frames.

        A place is a rank with the serial of a call, or with 0. Return why none opened, if so.
        """
        picked = self._config.stash[OPTIONS].debug_rank
        if picked is not None and picked < len(ranks):
            places = [*(place for place in places if place[0] == picked), (picked, 0)]
        with self._at_the_terminal() as problem:
            for rank, serial in () if problem else places:
                process = ranks[rank]
                problem = _problem_with(process)
                try:
                    if problem or not process.interrupts.send(OpenPostMortem(serial)):
                        continue
                    if isinstance(wish := _next_message(process, _ANSWER), WantsPrompt):
                        self._show(report)
                        self._lend(process, wish)
                        return ""
                except KeyboardInterrupt:  # Under `--pdb`, pytest would make it the test's error.
                    process.interrupts.send(PromptRefused())
                    self._end_session(process)
                    return ""
                problem = f"rank {rank} has no frames to show"
            return problem

    def _end_session(self, process: RankProcess) -> None:
        self.quit = RankOutcome(process.rank, "failed", QUITTING, origin="exit", fatal=True)
        self._session.shouldstop = QUITTING

    def _show(self, report: pytest.TestReport) -> None:
        writer, self._stepping = self._config.get_terminal_writer(), None
        writer.line()
        writer.sep(">", "traceback")
        report.toterminal(writer)

    def _is_picked(self, process: RankProcess, ranks: Sequence[RankProcess]) -> bool:
        picked = self._config.stash[OPTIONS].debug_rank
        return picked is None or picked >= len(ranks) or picked == process.rank

    @contextmanager
    def _at_the_terminal(self) -> Iterator[str]:
        """Stop the clocks and the capturing. It yields why there can be no prompt, if so."""
        if hasattr(self._config, "workerinput"):
            yield "a rank has no terminal for a debugger under xdist; run this test without -n"
            return
        item = self._config.stash.get(CURRENT_ITEM, None)
        with plugins.real_terminal(self._config):
            if problem := _problem_with_terminal(self._config):
                yield problem
                return
            if item is not None:
                plugins.stop_timeouts(item)
            with clock.stopped():
                yield ""
        if item is not None:
            plugins.restart_timeout(item, 0.0, in_body=IS_REPEAT not in item.stash)

    def _lend(self, process: RankProcess, wish: WantsPrompt) -> Leaving:
        """Let a rank have the terminal, and put its modes back however that ends."""
        writer = self._config.get_terminal_writer()
        if self._stepping is not None and self._stepping[0] is process:
            writer.write(label_lines(process.rank, process.stdout.text_from(self._stepping[1])))
        else:
            writer.line()
            writer.sep(">", f"PDB {wish.reason} in rank {process.rank}")
        writer.flush()
        modes, printed = termios.tcgetattr(0), process.stdout.size
        try:
            how = _grant_prompt(process)
        finally:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)
        self._stepping = (process, printed) if how == "stepping" else None
        if how == "quit":
            self._end_session(process)
        return how


def _grant_prompt(process: RankProcess) -> Leaving:
    """Let the rank open its prompt, and wait for as long as the user stays there.

    A rank that dies at the prompt has its death reported later.
    """
    try:
        # The user may see the prompt, and press Ctrl-C, before this call has returned.
        process.interrupts.send(PromptGranted(), [0, 1])
        left = _next_message(process, float("inf"))
    except KeyboardInterrupt:
        process.interrupts.send(LeavePrompt())
        with suppress(KeyboardInterrupt):
            if _next_message(process, _LEAVE) is not None:
                return "quit"
        process.kill()  # It is busy with a command, or reads in its own way.
        process.server.wait_for_exit([process.child], _LEAVE)
        return "quit"
    return left.how if isinstance(left, PromptLeft) else "continued"


def _problem_with_terminal(config: pytest.Config) -> str:
    if not os.isatty(0) or config.pluginmanager.getplugin("terminalreporter") is None:
        return "a rank has no terminal for a debugger, since pytest's own input is not one"
    with suppress(OSError):  # It is a terminal, but does not control this process.
        if os.tcgetpgrp(0) != os.getpgrp():
            return "a rank has no terminal for a debugger, since pytest runs in the background"
    return ""


def _problem_with(process: RankProcess) -> str:
    if process.is_remote:
        return (
            f"rank {process.rank} has no terminal for a debugger, since it belongs to another of "
            "the launcher's processes; pass --ddp-debug-rank=0, or run pytest without a launcher"
        )
    return "" if process.alive else f"rank {process.rank} has died, or had to be killed"


def _has_message(process: RankProcess) -> bool:
    return bool(process.interrupts.drain())


def _await_message(process: RankProcess, seconds: float) -> None:
    """Wait until the rank has a message, or is gone."""
    deadline = time.monotonic() + seconds
    while not _has_message(process) and time.monotonic() < deadline:
        if not (process.server.check() and process.alive):
            return
        process.interrupts.is_readable(_TICK)


def _next_message(process: RankProcess, seconds: float) -> Message | None:
    _await_message(process, seconds)
    return process.interrupts.inbox.popleft() if _has_message(process) else None


def open_post_mortem(
    prompts: Prompts, item: pytest.Item, ranks: Sequence[RankProcess], verdict: Verdict
) -> None:
    """Under `--pdb`, enter the rank with the first cause. If none can be, the verdict says why."""
    is_wanted = item.config.getoption("usepdb", False) and not (
        prompts.quit or IS_REPEAT in item.stash
    )
    if not is_wanted or verdict.status != "failed" or verdict.xfail:
        return
    first = verdict.causes[0]
    if first.outcome.origin == "exit":
        return
    places = sorted(first.outcome.calls, key=lambda call: call[0] != first.outcome.rank)
    # All ranks are involved in a diagnosis or a timeout, and the first may be past reach.
    involved = range(len(ranks)) if first.outcome.origin in ("diagnosis", "timeout") else ()
    places += [[rank, 0] for rank in dict.fromkeys([first.outcome.rank, *first.ranks, *involved])]
    if problem := prompts.post_mortem(
        ranks, places, reports.standalone_report(item, "call", verdict)
    ):
        verdict.notes.append(f"\n--pdb opened no prompt: {problem}")
    else:
        item.stash[HAD_POST_MORTEM] = True


def error_would_escape() -> bool:
    """Say whether an error raised here would fail the test, which does not seem to expect one."""
    frame = inspect.currentframe()
    while frame is not None and not is_pytests(frame.f_code.co_filename):
        if is_users(frame.f_code.co_filename) and stdlib.may_swallow(frame, in_handler=False):
            return False
        frame = frame.f_back
    return True
