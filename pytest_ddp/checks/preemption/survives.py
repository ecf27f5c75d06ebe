"""Killing a job at each moment of its saves, and starting it again."""

import itertools
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ddp._common import cautions, disks
from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._pytest.handle import GroupHandle, driver_and_settings
from pytest_ddp._pytest.output import Progress
from pytest_ddp._rules.moments import Moment, distinct_moments
from pytest_ddp._rules.races import changes_files
from pytest_ddp._rules.standstill import longest_stop
from pytest_ddp._run.steering import Steering
from pytest_ddp.checks.preemption import interruptions, saves, verdicts
from pytest_ddp.checks.preemption.endings import Weights
from pytest_ddp.checks.preemption.interruptions import Interruption
from pytest_ddp.checks.preemption.killing import Killer
from pytest_ddp.checks.preemption.verdicts import CHECK, Ending, Problem, Reference
from pytest_ddp.checks.support.jobs import (
    FOLDER,
    Job,
    JobRun,
    JobRunner,
    require_group,
    scratch_folder,
)
from pytest_ddp.trace.events import CallBegan, FileAccessed, OptimizerStepped, SignalHandled

#: The default tolerances. On another number of ranks, sums are rounded in another order.
_RTOL, _RESIZED_RTOL = 1e-5, 1e-3
_AGREE = (
    "let the handler only set a flag; all_reduce the flag once in each step, and let all ranks "
    "save and stop at the step at which they see it"
)


def assert_survives_preemption(
    ddp_group: GroupHandle,
    job: Job,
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
    require_group(CHECK, ddp_group)
    size = resume_size = ddp_group.world_size
    if resume_world_size is not None:
        require_count(f"{CHECK}: resume_world_size", resume_world_size)
        resume_size = ddp_group.using(world_size=resume_world_size).world_size
    if rtol is None:
        rtol = _RTOL if resume_size == size else _RESIZED_RTOL
    if isinstance(rtol, bool) or not isinstance(rtol, int | float) or not 0 <= rtol < 1:
        raise ValueError(f"{CHECK}: rtol must be a number from 0 to below 1, got {rtol!r}")
    if not driver_and_settings(ddp_group)[1].check_collectives:
        raise ValueError(f"{CHECK} cannot observe a job with check_collectives=False; turn it on")
    if isinstance(job, list | tuple) and job and not any(FOLDER in str(one) for one in job):
        raise ValueError(
            f"{CHECK} must tell the script its folder, but no argument in {list(job)!r} has "
            f"'{FOLDER}'; write, for example, ['train.py', '--out', '{FOLDER}']"
        )
    with scratch_folder(ddp_group) as scratch:
        _Trial(ddp_group, job, scratch, resume_size, rtol).run()


@dataclass(frozen=True)
class _Survived:
    """An interruption after which the job has ended well."""

    cut: Interruption
    held: list[str]
    #: The steps that the resumed run did not have to take.
    kept: int


class _Trial:
    """All the runs of one job. Its folder has one path throughout, since a job may store that."""

    def __init__(
        self, group: GroupHandle, job: Job, scratch: Path, resume_size: int, rtol: float
    ) -> None:
        __tracebackhide__ = True
        self._scratch, self._home = scratch, scratch / "run"
        self._size, self._resume_size = group.world_size, resume_size
        self._runner = JobRunner(CHECK, group, job, self._home)
        self._folder = self._runner.folder
        item = driver_and_settings(group)[0].item
        self._root, self._progress = item.config.rootpath, Progress(item)
        self._watch = Watch(folder=str(self._folder), counts_steps=True)
        self._numbers = itertools.count()
        self._stage = "running the job whole"
        self._survived: list[_Survived] = []
        #: The resumed run for each state of the folder so far, by its digest.
        self._resumed: dict[str, JobRun] = {}
        self._reference = Reference(self._run_whole, self._size, resume_size, rtol)

    def run(self) -> None:
        __tracebackhide__ = True
        whole = self._reference.ending.run
        self._require_something_to_compare(whole)
        self._home.rename(finished := self._scratch / "finished")
        moments = distinct_moments(whole.steering.accesses())
        plans = list(interruptions.sigterm_plans(whole, self._size))
        total, missed = len(moments) + len(plans) + 1, 0
        for number, moment in enumerate(moments, 1):
            self._stage = f"interruption {number} of {total}"
            missed += not self._kill_at(moment)
        self._stage = f"interruption {len(moments) + 1} of {total}"
        self._resume_when_finished(finished)
        self._try_signals(plans, first_number=len(moments) + 2)
        self._require_resuming(whole)
        if missed:
            (cautions.issue if missed < len(moments) else cautions.nothing_compared)(
                f"{CHECK} could not kill the job at {missed} of {len(moments)} moments, which did "
                "not come up again; save by steps, and not by the clock"
            )

    def _resume_when_finished(self, finished: Path) -> None:
        """Resume on the whole run's folder, where the job must choose its newest checkpoint."""
        __tracebackhide__ = True
        whole = self._reference.ending.run
        self._new_folder(source=finished)
        cut, held = interruptions.by_kill_at_the_end(whole), disks.listing(self._folder)
        if paths := saves.newer_checkpoint(whole, self._resume(cut)):
            raise verdicts.failure(cut, held, verdicts.passed_over(*paths, self._folder))

    def _try_signals(self, plans: list[list[int]], first_number: int) -> None:
        __tracebackhide__ = True
        together: tuple[JobRun, list[int]] | None = None
        for number, steps in enumerate(plans, first_number):
            self._stage = f"interruption {number} of {first_number + len(plans) - 1}"
            if len(set(steps)) == 1:
                together = self._signal_at(steps), steps
            elif not (together and _only_exits(together[0])):
                self._signal_at(steps)
        if together:  # The grace period may end in the middle of the save that follows the signal.
            self._stage = "killing the job after SIGTERM"
            changes = saves.emergency_changes(together[0], self._reference.ending.run)
            for moment in distinct_moments(changes):
                self._kill_at(moment, sigterm_steps=together[1])

    def _run_whole(self, size: int) -> Ending:
        """Run the job from its start. A folder that is in use is put back afterwards."""
        __tracebackhide__ = True
        in_use = self._home.exists() and self._home.rename(self._scratch / "in-use")
        self._new_folder()
        run, ending = self._run_to_the_end(size)
        if ending is None:
            print(run.output, end="", file=sys.stderr)
            raise AssertionError(
                f"the job fails at world size {size} without being interrupted:\n"
                + run.describe_failure(self._root)
            )
        if in_use:
            self._new_folder(source=in_use)
        return ending

    def _run_to_the_end(self, size: int) -> tuple[JobRun, Ending | None]:
        __tracebackhide__ = True
        (weights := self._scratch / f"weights-{next(self._numbers)}").mkdir()
        self._progress.begin_run(self._stage)
        watch = replace(self._watch, weights_folder=str(weights))
        run = self._runner.run(Steering(watch), size)
        try:
            if not run.has_finished:
                return run, None
            return run, Ending(run, *(Weights.load(weights, m, size) for m in ("first", "last")))
        finally:
            shutil.rmtree(weights)  # A file stays readable for as long as it is mapped.

    def _kill_at(self, moment: Moment, sigterm_steps: Sequence[int] = ()) -> bool:
        """Kill a new run at this moment, and resume it. Return False if the moment never came."""
        __tracebackhide__ = True
        usual = self._reference.ending.run.steering.longest_request
        killer = Killer(replace(self._watch, sigterm_steps=list(sigterm_steps)), moment, usual)
        self._new_folder()
        self._progress.begin_run(self._stage, longest_stop(usual))
        run = self._runner.run(
            killer, self._size, may_stop=bool(sigterm_steps), extra_seconds=longest_stop(usual)
        )
        if killer.killed_at is not None:
            cut = interruptions.by_kill(run, moment, killer.killed_at, self._folder)
            self._resume(
                interruptions.after_sigterm(cut, sigterm_steps[0]) if sigterm_steps else cut
            )
        return killer.killed_at is not None

    def _signal_at(self, steps: list[int]) -> JobRun:
        """Send each rank of a new run SIGTERM at its step, and resume the job once it has ended."""
        __tracebackhide__ = True
        self._new_folder()
        self._progress.begin_run(self._stage)
        watch = replace(self._watch, sigterm_steps=steps)
        run = self._runner.run(Steering(watch), self._size, may_stop=True)
        cut = interruptions.by_sigterm(run, steps)
        if problem := self._disagreement(run):
            print(run.output, end="", file=sys.stderr)
            raise verdicts.failure(cut, disks.listing(self._folder), problem)
        changes = saves.emergency_changes(run, self._reference.ending.run)
        saved = {one.path for _, one in changes if saves.may_hold_weights(one.path)}
        resumed = self._resume(cut)
        if (
            saved
            and saved.isdisjoint(saves.files_read(resumed))
            and self._survived[-1].kept < cut.steps
        ):
            problem = Problem(
                f"it saves {Path(min(saved)).name}, and started again it never reads that, but "
                "goes on from an earlier step",
                "let the handler save the checkpoint that the job loads when it starts",
            )
            raise verdicts.failure(cut, self._survived[-1].held, problem)
        return run

    def _disagreement(self, run: JobRun) -> Problem | None:
        origins = {cause.outcome.origin for cause in run.result.verdict.causes}
        if "diagnosis" in origins:
            details = verdicts.headline_and_table(run.describe_failure(self._root))
            return Problem("its ranks then disagree", _AGREE, details)
        if "timeout" in origins:
            return Problem("it then does not end", _AGREE, run.describe_failure(self._root))
        if run.cut_off:
            details = (
                f"One rank stopped while {name_ranks(run.cut_off)} went on to a collective, and "
                "lost the connection. On NCCL that is a hang."
            )
            return Problem("its ranks then disagree on when to stop", _AGREE, details)
        return None

    def _resume(self, cut: Interruption) -> JobRun:
        """Start the job again on the folder as it is, unless an equal folder has been tried."""
        __tracebackhide__ = True
        held, state = disks.listing(self._folder), disks.digest_tree(self._folder)
        if state not in self._resumed:
            run, ending = self._run_to_the_end(self._resume_size)
            can_resume = any(one.kept > 0 for one in self._survived)
            if problem := (
                self._reference.problem_with(ending, cut, can_resume)
                if ending
                else verdicts.failed_resume(run, cut, self._root)
            ):
                print(run.output, end="", file=sys.stderr)
                raise verdicts.failure(cut, held, problem)
            self._resumed[state] = replace(run, returned=[], output="")
        resumed = self._resumed[state]
        self._note(_Survived(cut, held, self._reference.steps_at_resume_size - resumed.steps))
        return resumed

    def _note(self, new: _Survived) -> None:
        """Keep an interruption, and fail if it shows that a later one keeps less."""
        __tracebackhide__ = True
        for old in self._survived:
            for earlier, later in ((old, new), (new, old)):
                if earlier.kept > later.kept and earlier.cut.comes_before(later.cut):
                    problem = verdicts.lost_progress(earlier.cut, earlier.kept, later.kept)
                    raise verdicts.failure(later.cut, later.held, problem)
        self._survived.append(new)

    def _new_folder(self, source: Path | None = None) -> None:
        """Drop all that the job has written, and give it what it wrote in `source`, if any."""
        __tracebackhide__ = True
        self._runner.clear()
        if source is not None:
            shutil.rmtree(self._home)
            source.rename(self._home)

    def _require_something_to_compare(self, whole: JobRun) -> None:
        __tracebackhide__ = True
        if not whole.steps and all(value is None for value in whole.returned):
            cautions.cannot_compare(
                f"{CHECK} has nothing to compare: the job took no optimizer step, and returned "
                "nothing.\nRemedy: train with a torch.optim.Optimizer, or return the weights."
            )
        if not whole.steps:
            cautions.issue(
                f"{CHECK} compared only what the job returned, and not its weights or its "
                "progress, since it took no optimizer step"
            )

    def _require_resuming(self, whole: JobRun) -> None:
        __tracebackhide__ = True
        total = self._reference.steps_at_resume_size
        has_read = any(map(saves.files_read, self._resumed.values()))
        if any(0 < one.kept < total for one in self._survived) or (not total and has_read):
            return
        midway = [one.held for one in self._survived if 0 < one.cut.steps < whole.steps]
        if not any(midway) and any(one.kept > 0 for one in self._survived):
            cautions.issue(
                f"{CHECK} never saw the job go on training from a checkpoint, since it saves only "
                "as it ends; let it save more often"
            )
            return
        reason = "it wrote nothing there"
        if held := max(midway if any(midway) else (one.held for one in self._survived), key=len):
            reason = f"although that held {abbreviate_list(held)}, it began at its first step again"
        raise AssertionError(
            f"the job never resumes from its folder: {reason}\nRemedy: save checkpoints in the "
            "folder that the job is given, and load the latest when it starts."
        )


def _only_exits(run: JobRun) -> bool:
    """Say whether the handler has raised at once, and nothing was saved: that is as a kill is."""
    for rank in run.steering.traces[0].ranks:
        last_first = reversed(rank.events)
        for event in itertools.takewhile(lambda e: not isinstance(e, OptimizerStepped), last_first):
            if isinstance(event, CallBegan):
                return False
            if isinstance(event, FileAccessed) and changes_files(event):
                return False
    return not any(isinstance(event, SignalHandled) for _, event in run.steering.events())
