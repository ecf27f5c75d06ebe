"""Waiting for a script's processes, ending them as torchrun would, and judging their exits."""

import math
import signal
from collections.abc import Sequence
from dataclasses import replace

from pytest_ddp._common import clock, stacks
from pytest_ddp._common.text import describe_exit
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.debugging import MayExit
from pytest_ddp._protocol.own_ranks import DidNoWork
from pytest_ddp._protocol.replies import Notice, RankOutcome
from pytest_ddp._protocol.verdict import merge
from pytest_ddp._rules.hints import VIRTUAL_GPUS_REMEDY, says_it_lacks_gpus
from pytest_ddp._run.script_spec import RunSpec, ScriptResult
from pytest_ddp._run.supervisor import Deadline, RequestResult, Supervisor, WatchedRanks

#: How long the others may go on after one process has failed, before they get SIGTERM.
_GRACE = 2.0
#: torchrun's time between SIGTERM and SIGKILL.
KILL_AFTER = 30.0
_KILL_TIMEOUT = 4.0
#: The characters at the end of stderr in which a crash's stack is looked for.
_STDERR_SEARCHED = 1 << 20
_LAST_LINES, _LONGEST_LINE = 20, 300
STARTS_RANKS = (
    "the script starts ranks of its own: one of its child processes called init_process_group. "
    "It was started once for each rank, as torchrun would, so nothing watched those. Pass "
    "own_ranks=True to run_script, or to Job"
)
_NO_INPUT = "A script's stdin is empty in a test. Give it the answer in an argument or a variable."
_LEFT_EARLY = (
    "the script checked nothing: it made no process group, and exited with 0 after printing "
    f"{{line!r}}. {VIRTUAL_GPUS_REMEDY}"
)


class ScriptSupervisor(Supervisor):
    """Waits until each process has exited, and ends them as torchrun would."""

    tick = 0.02

    def __init__(self, processes: list[RankProcess], spec: RunSpec, strays_file: str = "") -> None:
        # The output is kept whole, for the results.
        onlookers = replace(spec.onlookers, show_output=lambda ranks: None)
        is_checked = spec.settings.check_collectives
        super().__init__(WatchedRanks(processes, onlookers, check_collectives=is_checked))
        #: Once the wait is over, how each process has ended.
        self.results: list[ScriptResult] = []
        #: While it is set, each process that has ended its script waits to be let go.
        self._on_failure = spec.on_failure if spec.debugger.post_mortem else None
        self._spec, self._strays_file = spec, strays_file
        self._terminate_at = math.inf
        self.had_alarm = False
        #: The ranks that had not ended when they were sent a signal.
        self._signalled: set[int] = set()

    def wait_through_alarms(self, deadline: Deadline) -> RequestResult:
        __tracebackhide__ = True
        try:
            return self.wait(deadline)
        except self._spec.alarms:
            self.had_alarm = True
            return self.wait(Deadline(-math.inf, deadline.seconds))

    def stop(self) -> None:
        """Kill the processes, and take in what they said last."""
        self._offer_post_mortem()
        self._is_stopping = True
        self._signalled.update(self._pending)
        kill(self._ranks)
        while self._read(0):
            pass
        self._pending.clear()

    def _note_exit(self, process: RankProcess, code: int) -> None:
        super()._note_exit(process, code)
        if code:
            self._begin_grace()

    def _begin_grace(self) -> None:
        self._terminate_at = min(self._terminate_at, clock.seconds() + _GRACE)

    def _refuse(self, text: str) -> None:
        """End the run for the way in which the script starts its ranks."""
        self._diagnosis = RankOutcome(0, "failed", text, origin="diagnosis", fatal=True)

    def _examine(self, deadline: Deadline) -> bool:
        if self._strays_file and os.access(self._strays_file, os.F_OK):
            self._refuse(STARTS_RANKS)
        return super()._examine(deadline)

    def _act(self, deadline: Deadline) -> None:
        now = clock.seconds()
        if self._diagnosis or (self._is_stopping and now > deadline.at):
            self.stop()
        elif now > self._terminate_at and not self._is_stopping:
            self._is_stopping = True
            self._signalled.update(self._pending)
            for process in self._pending.values():
                process.terminate_group()
                process.signal(signal.SIGKILL, after=KILL_AFTER)
        elif now > deadline.at:
            self.time_out(deadline.seconds)
        self._offer_post_mortem()

    def _finish(self, deadline: Deadline) -> None:
        self._examine(Deadline.after(0))
        self._offer_post_mortem()
        self.results = [_result_of(process) for process in self._ranks]
        self._outcomes = self._final_outcomes()
        is_idle = all(DidNoWork() in self._messages[result.rank] for result in self.results)
        has_passed = all(outcome.status == "passed" for outcome in self._outcomes.values())
        if is_idle and has_passed and (notice := self._notice_on_gpus()):
            first = self._outcomes[0]
            self._outcomes[0] = replace(first, notices=[notice, *first.notices])
        for rank, outcome in self._outcomes.items():
            has_failed = outcome.status == "failed" and outcome.origin in ("", "crash")
            if has_failed and not outcome.hint and not outcome.path and self._lack_of_gpus(rank):
                self._outcomes[rank] = replace(outcome, hint=VIRTUAL_GPUS_REMEDY)
            elif has_failed and outcome.summary == "EOFError: EOF when reading a line":
                self._outcomes[rank] = replace(outcome, hint=_NO_INPUT)

    def _lack_of_gpus(self, rank: int) -> str:
        """Return the last line of a rank on the CPU, if that says that it has too few GPUs."""
        if self._spec.gpus or self._spec.settings.layout.virtual_gpus:
            return ""
        outputs = self.results[rank].stdout, self.results[rank].stderr
        lines = (text[-_LONGEST_LINE:].strip().rpartition("\n")[2] for text in outputs)
        return next(filter(says_it_lacks_gpus, lines), "")

    def _notice_on_gpus(self) -> Notice | None:
        """For a script that has done no work and exited with 0, say if it left for want of GPUs."""
        for line in filter(None, map(self._lack_of_gpus, range(len(self.results)))):
            return Notice("unchecked", "", _LEFT_EARLY.format(line=line))
        return None

    def _offer_post_mortem(self) -> None:
        """Once there is a first cause, or all have ended well, let the processes go."""
        if self._on_failure is None:
            return
        verdict = merge(list(self._outcomes.values()), diagnosis=self._diagnosis)
        is_undecided = self._monitor is not None and self._monitor.is_undecided
        is_over = len(self._outcomes) == len(self._ranks) and not is_undecided
        if verdict.status == "failed" or is_over:
            on_failure, self._on_failure, known = self._on_failure, None, len(verdict.notes)
            on_failure(self._ranks, verdict)
            self._notes += verdict.notes[known:]
            for process in self._ranks:
                process.interrupts.send(MayExit())

    def _final_outcomes(self) -> dict[int, RankOutcome]:
        outcomes = {}
        for result in self.results:
            rank, code = result.rank, result.returncode
            said = self._outcomes.get(rank) or RankOutcome(rank, "failed", origin="crash")
            if said.origin in ("timeout", "diagnosis"):
                outcomes[rank] = said
            elif code and rank in self._signalled:
                summary = f"{describe_exit(code)} on being stopped"
                outcomes[rank] = RankOutcome(rank, "stopped", summary, notices=said.notices)
            else:
                outcomes[rank] = final_outcome(said, result)
        return outcomes


def final_outcome(said: RankOutcome, result: ScriptResult) -> RankOutcome:
    """Fail a process for what it has said, or for its exit code: either may hide a failure."""
    rank, code = result.rank, result.returncode
    if said.status == "failed" and said.origin != "crash":
        return replace(said, details=said.details or _last_words(result))
    if code == 0:
        return RankOutcome(rank, "passed", warnings=said.warnings, notices=said.notices)
    frames = stacks.parse_dump(result.stderr[-_STDERR_SEARCHED:])
    return RankOutcome(
        rank,
        "failed",
        describe_exit(code),
        details=stacks.format_stacks(frames) or _last_words(result),
        origin="crash",
        at=said.at or time.time(),
        fatal=True,
        notices=said.notices,
    )


def _last_words(result: ScriptResult) -> str:
    """Return the end of stderr, which is all that explains an exit with no traceback."""
    lines = result.stderr[-_STDERR_SEARCHED:].splitlines()[-_LAST_LINES:]
    return "\n".join(["Its stderr ends with:", *lines]) if lines else ""


def kill(processes: Sequence[RankProcess]) -> None:
    for process in processes:
        process.signal(signal.SIGKILL)
    for process in processes:
        process.await_exit(_KILL_TIMEOUT)


def _result_of(process: RankProcess) -> ScriptResult:
    code = -signal.SIGKILL if process.child.code is None else process.child.code
    return ScriptResult(process.rank, code, process.stdout.text(), process.stderr.text())
