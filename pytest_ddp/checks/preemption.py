"""`assert_survives_preemption`: killing a job at each moment of its saves, and starting it again.

This module makes the runs. `_rules/preemption.py` chooses the moments and judges the traces, and
`_state/endings.py` compares the weights.
"""

import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pytest_ddp._common import cautions, disks
from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.process_trees import kill_together
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.jobs import PREEMPTION as CHECK
from pytest_ddp._protocol.jobs import PreemptionPlan, StoredWeights
from pytest_ddp._protocol.watch import Stop, Watch
from pytest_ddp._pytest.handle import GroupHandle, driver_and_settings
from pytest_ddp._pytest.jobs import AnyJob, JobRun, JobRunner, running_jobs
from pytest_ddp._rules import preemption as rules
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp._rules.preemption import Interruption, Moment, Survival, steps_taken
from pytest_ddp._rules.races import changes_files
from pytest_ddp._rules.standstill import Standstill, longest_stop
from pytest_ddp._run.steering import Steering
from pytest_ddp._sandbox import node_disk
from pytest_ddp._sandbox.view import is_below
from pytest_ddp._state.endings import Weights, result_differences, weight_difference
from pytest_ddp.trace import Finding, Trace
from pytest_ddp.trace.codes import NOT_REPEATABLE
from pytest_ddp.trace.events import Event
from pytest_ddp.trace.finding import raise_unless_accepted

#: The default tolerances. On as many ranks, a resumed run repeats the same arithmetic. On another
#: number, sums are rounded in another order, and that builds up over the steps that are left.
_RTOL, _RESIZED_RTOL = 1e-5, 1e-3
#: Parts of the names of logs that are not text.
_BINARY_LOGS = ("tfevents", ".wandb")


def assert_survives_preemption(
    ddp_group: GroupHandle,
    job: AnyJob,
    *,
    resume_world_size: int | None = None,
    rtol: float | None = None,
) -> None:
    """Fail unless a job that is killed at any moment, and started again, ends as a whole run does.

    `job` is a function that each rank calls with a folder, or a script with its arguments, in which
    "{folder}" stands for that. It is started again on `resume_world_size` ranks, if that is given.
    Weights may differ by `rtol` of the distance that training has moved them.
    """
    __tracebackhide__ = True
    driver, settings = driver_and_settings(CHECK, ddp_group)
    resume_size = settings.world_size
    if resume_world_size is not None:
        require_count(f"{CHECK}: resume_world_size", resume_world_size)
        resume_size = ddp_group.using(world_size=resume_world_size).world_size
    if rtol is None:
        rtol = _RTOL if resume_size == settings.world_size else _RESIZED_RTOL
    if isinstance(rtol, bool) or not isinstance(rtol, int | float) or not 0 <= rtol < 1:
        raise ValueError(f"{CHECK}: rtol must be a number from 0 to below 1, got {rtol!r}")
    if not settings.check_collectives:
        raise ValueError(f"{CHECK} cannot observe a job with check_collectives=False; turn it on")
    with running_jobs(CHECK, driver, settings) as runner:
        raise_unless_accepted(_Preemptions(runner, job, resume_size, rtol).try_all())


class _Preemptions:
    """All the runs of one job."""

    def __init__(self, runner: JobRunner, job: AnyJob, resume_size: int, rtol: float) -> None:
        __tracebackhide__ = True
        self._runner, self._job, self._rtol = runner, runner.prepare(job), rtol
        self._size, self._resume_size = runner.settings.world_size, resume_size
        self._folder, self._stage = str(runner.folder), "running the job whole"
        #: The first finding of each code that the test does not accept.
        self._findings: dict[str, Finding] = {}
        self._survivals: list[Survival] = []
        #: By the digest of each folder that has been tried, the resumed run if it has ended well.
        self._resumed: dict[str, Trace | None] = {}
        #: A resumed run has used up its time limit, which each further one might do too.
        self._has_hung = False
        steering = Steering(Watch(self._folder))
        self._whole = self._run_whole(self._size, steering)
        self._steps, self._usual_seconds = steps_taken(self._whole.trace), steering.longest_request

    def try_all(self) -> Iterable[Finding]:
        """After a finding, make only the few runs that could show an independent one."""
        __tracebackhide__ = True
        self._require_something_to_compare()
        whole = self._whole.trace
        finished = self._runner.home.rename(self._runner.scratch / "finished")
        moments = rules.distinct_moments(rules.accesses(whole))
        plans, missed = list(rules.sigterm_plans(whole)), 0
        total, between_saves = len(moments) + len(plans) + 1, rules.before_last_save(whole, moments)
        stages = (f"interruption {number} of {total}" for number in range(1, total + 1))
        for moment in moments:
            self._stage = next(stages)
            if not self._findings or (moment is between_saves and not self._has_hung):
                missed += not self._kill_at(moment)
        self._stage = next(stages)
        if not self._has_hung:
            self._resume_when_finished(finished)
        self._try_signals(plans, stages)
        if not self._findings:
            self._require_resuming()
        if missed and not self._findings:
            (cautions.issue if missed < len(moments) else cautions.nothing_compared)(
                f"{CHECK} could not kill the job at {missed} of {len(moments)} moments, which did "
                "not come up again; save by steps, and not by the clock"
            )
        return self._findings.values()

    def _add(self, findings: Iterable[Finding], run: JobRun | None = None) -> bool:
        """Keep the findings, and say whether any of them fails the test."""
        failing = [finding for finding in findings if not cautions.accepts(finding.code)]
        if run and any(finding.code not in self._findings for finding in failing):
            run.show_output()
        layout = node_disk.explain_misses(str(self._runner.home / "sandbox"), {}) if run else ""
        for finding in failing:
            if layout and layout.partition(":")[2] not in finding.details:
                finding = replace(finding, details=f"{finding.details}\n{layout}")
            self._findings.setdefault(finding.code, finding)
        return bool(failing)

    def _kill_at(self, moment: Moment, sigterm_steps: Sequence[int] = ()) -> bool:
        """Kill a new run at this moment, and resume it. Return False if the moment never came."""
        __tracebackhide__ = True
        killer = _Killer(self._folder, moment, self._usual_seconds)
        run = self._interrupt(killer, sigterm_steps, longest_stop(self._usual_seconds))
        if killer.has_killed:
            folders = self._runner.watched.values()
            folder = next((own for own in folders if is_below(moment.access.path, [own])), "")
            cut = Interruption.by_kill(run.trace, moment, folder, self._listing())
            self._resume(cut.after_sigterm(sigterm_steps[0]) if sigterm_steps else cut)
        return killer.has_killed

    def _resume_when_finished(self, finished: Path) -> None:
        """Resume on the whole run's folder, where the job must choose its newest checkpoint."""
        __tracebackhide__ = True
        self._put_back(finished)
        whole = self._whole.trace
        cut = Interruption.of(whole, "a kill after its last file operation", self._listing())
        if resumed := self._resume(cut):
            for folder in self._runner.watched.values():
                self._add(rules.passed_over(cut, whole, resumed, folder, self._may_hold_weights))

    def _try_signals(self, plans: list[list[int]], stages: Iterator[str]) -> None:
        __tracebackhide__ = True
        together: tuple[Trace, list[int]] | None = None
        for steps in plans:
            self._stage = next(stages)
            if rules.DISAGREE in self._findings:
                return
            if len(set(steps)) == 1:
                together = self._signal_at(steps), steps
            elif not (together and rules.only_exits(together[0])):
                self._signal_at(steps)
        if together:  # The grace period may end in the middle of the save that follows the signal.
            self._stage = "killing the job after SIGTERM"
            changes = rules.emergency_changes(together[0], self._whole.trace)
            for moment in rules.distinct_moments(changes):
                if not self._findings:
                    self._kill_at(moment, sigterm_steps=together[1])

    def _signal_at(self, steps: list[int]) -> Trace:
        """Send each rank of a new run SIGTERM at its step, and resume the job once it has ended."""
        __tracebackhide__ = True
        run = self._interrupt(Steering(Watch(self._folder)), steps)
        cut = Interruption.by_sigterm(run.trace, steps, self._listing())
        self._add(rules.disagreement(cut, run.result.verdict, run.report, run.cut_off), run)
        changes = rules.emergency_changes(run.trace, self._whole.trace)
        saved = {access.path for _, access in changes if self._may_hold_weights(access.path)}
        if not self._findings and (resumed := self._resume(cut)):
            self._add(rules.unread_save(self._survivals[-1], saved, resumed))
        return run.trace

    def _interrupt(self, steering: Steering, steps: Sequence[int], extra: float = 0.0) -> JobRun:
        __tracebackhide__ = True
        self._runner.clear()
        run = self._job, self._stage, self._size, PreemptionPlan(sigterm_steps=list(steps))
        return self._runner.run(*run, steering, may_stop=bool(steps), extra_seconds=extra)

    def _resume(self, cut: Interruption) -> Trace | None:
        """Start the job again on the folder as it is, unless an equal folder has been tried."""
        __tracebackhide__ = True
        state = " ".join(map(disks.digest_tree, self._runner.written_folders().values()))
        if state not in self._resumed:
            run = self._run_to_the_end(self._resume_size, "resumed")
            verdict = run.result.verdict
            if run.has_finished:
                is_sound = not self._add(self._other_end(run, cut), run)
            else:
                is_sound = False
                if self._add([rules.failed_resume(cut, run.trace, verdict, run.report)], run):
                    self._has_hung = any(c.outcome.origin == "timeout" for c in verdict.causes)
            self._resumed[state] = run.trace if is_sound else None
        if resumed := self._resumed[state]:
            survival = Survival(cut, self._steps_at_resume_size - steps_taken(resumed))
            self._add(rules.lost_progress(survival, self._survivals))
            self._survivals.append(survival)
        return resumed

    def _run_to_the_end(self, size: int, name: str, steering: Steering | None = None) -> JobRun:
        """The run's weights replace those of the last run with this name."""
        __tracebackhide__ = True
        (folder := self._runner.scratch / f"weights-{name}").mkdir(exist_ok=True)
        steering = steering or Steering(Watch(self._folder))
        return self._runner.run(self._job, self._stage, size, PreemptionPlan(str(folder)), steering)

    def _run_whole(self, size: int, steering: Steering | None = None) -> JobRun:
        __tracebackhide__ = True
        self._runner.clear()
        run = self._run_to_the_end(size, "whole" if steering else "again", steering)
        if not run.has_finished:
            run.show_output()
            raise AssertionError(
                f"the job fails at world size {size} without being interrupted:\n{run.report}"
            )
        return run

    @cached_property
    def _again(self) -> JobRun:
        """A whole run at the size at which the job is resumed. It shows what is fair to compare."""
        __tracebackhide__ = True
        in_use = self._runner.home.rename(self._runner.scratch / "in-use")
        run = self._run_whole(self._resume_size)
        self._put_back(in_use)
        return run

    @property
    def _steps_at_resume_size(self) -> int:
        return self._steps if self._resume_size == self._size else steps_taken(self._again.trace)

    def _put_back(self, home: Path) -> None:
        """Drop all that the job has written, and give it what an earlier run wrote."""
        __tracebackhide__ = True
        self._runner.clear()
        shutil.rmtree(self._runner.home)
        home.rename(self._runner.home)

    def _listing(self) -> list[str]:
        folders = self._runner.written_folders().items()
        return [
            f"{line}, {label}" if label else line
            for label, folder in folders
            for line in disks.listing(folder)
        ]

    def _may_hold_weights(self, path: str) -> bool:
        return _may_hold_weights(str(self._runner.locate(path)))

    def _other_end(self, resumed: JobRun, cut: Interruption) -> Iterator[Finding]:
        """Compare a resumed run that has finished with the whole run."""
        __tracebackhide__ = True
        taken, is_resized = steps_taken(resumed.trace), self._resume_size != self._size
        skipped = self._steps - cut.steps - taken
        details = [f"The resumed run took {taken} of the job's {self._steps} optimizer steps."]
        if self._steps_at_resume_size == self._steps and skipped > 0:
            text = f"leaves out {skipped} of its steps"
        elif (difference := self._weight_difference(resumed)) and self._weights_are_comparable:
            text, details = "ends with other weights", [*details, difference]
        else:
            found = result_differences(resumed.returned, self._whole.returned, self._rtol)
            steady = [f"{k} {v}" for k, v in found.items() if k not in self._unsteady_results]
            if not steady:
                return
            text, details = "ends with another result", [*details, steady[0]]
        remedy = rules.remedy_for_other_end(cut, self._survivals, is_resized=is_resized)
        yield cut.finding(rules.DIFFERS, f"started again, it {text}", remedy, *details)

    def _weight_difference(self, run: JobRun) -> str:
        (first, last), (_, ours) = _weights(self._whole.trace), _weights(run.trace)
        changed = (access.path for _, access in rules.accesses(run.trace) if changes_files(access))
        is_idle = not steps_taken(run.trace) and not any(map(self._may_hold_weights, changed))
        if is_idle and not weight_difference(ours, first, first, 0.0):
            return ""  # A job that finds itself done may return before it loads anything.
        return weight_difference(ours, last, first, self._rtol)

    @cached_property
    def _weights_are_comparable(self) -> bool:
        __tracebackhide__ = True
        text = self._weight_difference(self._again)
        if text and self._resume_size == self._size:
            finding = Finding(
                NOT_REPEATABLE,
                f"{CHECK} cannot judge the job, since two whole runs of it end with different "
                f"weights: {text}",
                remedy="seed every random generator at the start of the job, and use "
                "deterministic algorithms; or pass a larger rtol=",
            )
            self._add([finding])
        elif text:
            cautions.issue(
                f"{CHECK} did not compare weights, since a whole run ends with other ones at world "
                f"size {self._resume_size} than at {self._size}; keep the global batch the same"
            )
        return not text

    @cached_property
    def _unsteady_results(self) -> Collection[str]:
        """The labels of what differs even between whole runs, as a duration does."""
        __tracebackhide__ = True
        labels = list(result_differences(self._again.returned, self._whole.returned, self._rtol))
        if labels:
            shown = abbreviate_list(labels)
            cautions.remark(f"{CHECK} left out what also differs between whole runs: {shown}")
        return labels

    def _require_something_to_compare(self) -> None:
        __tracebackhide__ = True
        if not self._steps and all(value is None for value in self._whole.returned):
            cautions.cannot_compare(
                f"{CHECK} has nothing to compare: the job took no optimizer step, and returned "
                "nothing; train with a torch.optim.Optimizer, or return the weights"
            )
        if not self._steps:
            cautions.issue(
                f"{CHECK} compared only what the job returned, and not its weights or its "
                "progress, since it took no optimizer step"
            )

    def _require_resuming(self) -> None:
        __tracebackhide__ = True
        total, survivals = self._steps_at_resume_size, self._survivals
        written = {a.path for _, a in rules.accesses(self._whole.trace) if changes_files(a)}
        resumed = filter(None, self._resumed.values())
        read = {path for trace in resumed for path in rules.files_read(trace)}
        has_read = any(is_below(path, [self._folder, *written]) for path in read)
        if any(0 < kept < total for _, kept in survivals) or (not total and has_read):
            return
        midway = [cut.held for cut, _ in survivals if 0 < cut.steps < self._steps]
        if None in self._resumed.values():
            cautions.nothing_compared(
                f"{CHECK} never saw the job go on training from a checkpoint, and the test accepts "
                f"the starts that failed; take {rules.FAILS} out of accept= to see why they did"
            )
        elif any(midway) or not any(kept > 0 for _, kept in survivals):
            self._add([rules.never_resumes(midway, survivals)])
        else:
            cautions.issue(
                f"{CHECK} never saw the job go on training from a checkpoint, since it saves only "
                "as it ends; let it save more often"
            )


class _Killer(Steering):
    """Stops a thread at the moment, lets all others get as far as they can, and then kills.

    That is the worst that the others can do, such as marking a checkpoint whole which is not.
    """

    def __init__(self, folder: str, moment: Moment, usual_seconds: float) -> None:
        rank, access, halfway = moment
        super().__init__(Watch(folder, stops=[Stop(rank, access.site, access.occurrence, halfway)]))
        self._standstill, self.has_killed = Standstill(usual_seconds), False

    def see(self, rank: int, event: Event) -> None:
        self._standstill.see(rank, event)

    def act(self, ranks: Sequence[RankProcess], ledger: Ledger, finished: Collection[int]) -> None:
        is_waiting = self._standstill.stopped and not self.has_killed
        if is_waiting and self._standstill.is_reached(ledger, finished):
            self.has_killed = True
            kill_together({process.root_pid for process in ranks if process.root_pid})


def _weights(trace: Trace) -> tuple[Weights, Weights]:
    """Return the first weights and the last."""
    found = [[*rank.records_of(StoredWeights), StoredWeights([], [])][0] for rank in trace.ranks]
    return [weights.first for weights in found], [weights.last for weights in found]


def _may_hold_weights(path: str) -> bool:
    """Say whether this file is there, and is neither text nor a known kind of log."""
    if not Path(path).is_file() or any(part in Path(path).name for part in _BINARY_LOGS):
        return False
    with open(path, "rb") as file:
        return b"\0" in file.read(4096)  # Any binary format has one in its header.
