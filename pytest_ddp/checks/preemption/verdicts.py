"""Judging a resumed run against the whole run, and wording what went wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_ddp._common import cautions
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._rules.races import changes_files
from pytest_ddp.checks.preemption import saves
from pytest_ddp.checks.preemption.endings import Weights, result_differences, weight_difference
from pytest_ddp.checks.preemption.interruptions import Interruption
from pytest_ddp.checks.support.jobs import JobRun

CHECK = "assert_survives_preemption"
_MOST_FILES = 20
_ATOMIC_SAVE = (
    "write each checkpoint under another name and os.replace() it when all of it, from all ranks, "
    "is there; delete the one before only after that, and resume from whole ones alone"
)
_SAVE_ALL = (
    "save and restore all state together: the model, the optimizer, the scheduler, the position in "
    "the data and the random generators"
)
_STOP_BETWEEN_STEPS = (
    "the job resumes well after a kill, so look at what it does after SIGTERM: let the handler "
    "only set a flag, save between two steps, and do not mark a job that stops early as done"
)
_GLOBAL_POSITION = (
    "; for another world size, keep the position in the data as a count of global steps or samples"
)


@dataclass(frozen=True)
class Ending:
    """A run that has finished, with the weights that it began and ended with."""

    run: JobRun
    first: Weights
    last: Weights


@dataclass(frozen=True)
class Problem:
    """What went wrong after an interruption."""

    text: str
    remedy: str
    details: str = ""


class Reference:
    """The whole run. Further whole runs are made only to learn what may fairly be compared."""

    def __init__(
        self, run_whole: Callable[[int], Ending], size: int, resume_size: int, rtol: float
    ) -> None:
        __tracebackhide__ = True
        self._run_whole, self._size, self._resume_size = run_whole, size, resume_size
        self._rtol = rtol
        self.ending = run_whole(size)
        self.steps = self.ending.run.steps

    @cached_property
    def _again(self) -> Ending:
        """A whole run at the size at which the job is resumed."""
        return self._run_whole(self._resume_size)

    @property
    def steps_at_resume_size(self) -> int:
        """The steps of a whole run on as many ranks as the job is resumed on."""
        return self.steps if self._resume_size == self._size else self._again.run.steps

    def problem_with(self, resumed: Ending, cut: Interruption, can_resume: bool) -> Problem | None:
        """Compare a resumed run that has finished.

        `can_resume` says that the job has gone on well from another checkpoint. Then a whole one
        holds all that it needs, and the fault is in what the interruption has left.
        """
        __tracebackhide__ = True
        taken, is_resized = resumed.run.steps, self._resume_size != self._size
        remedy = _SAVE_ALL + _GLOBAL_POSITION * is_resized
        if can_resume and cut.is_by_sigterm:
            remedy = _STOP_BETWEEN_STEPS
        elif can_resume:
            remedy = f"if the kill came in the middle of a save, {_ATOMIC_SAVE}; else {remedy}"
        elif cut.moment is not None:
            remedy += f"; and if the kill came in the middle of a save, {_ATOMIC_SAVE}"
        counts = f"The resumed run took {taken} of the job's {self.steps} optimizer steps."
        if self.steps_at_resume_size == self.steps and cut.steps + taken < self.steps:
            skipped = self.steps - cut.steps - taken
            return Problem(f"started again, it leaves out {skipped} of its steps", remedy, counts)
        if (text := self._weight_difference(resumed)) and self._weights_are_comparable:
            return Problem("started again, it ends with other weights", remedy, f"{counts}\n{text}")
        if differences := self._result_differences(resumed):
            label, text = next(iter(differences.items()))
            details = f"{counts}\n{label} {text}"
            return Problem("started again, it ends with another result", remedy, details)
        return None

    def _weight_difference(self, other: Ending) -> str:
        whole = self.ending
        changed = (one.path for _, one in other.run.steering.accesses() if changes_files(one))
        is_idle = not other.run.steps and not any(map(saves.may_hold_weights, changed))
        if is_idle and not weight_difference(other.last, whole.first, whole.first, 0.0):
            return ""  # A job that finds itself done may return before it loads anything.
        return weight_difference(other.last, whole.last, whole.first, self._rtol)

    @cached_property
    def _weights_are_comparable(self) -> bool:
        __tracebackhide__ = True
        text = self._weight_difference(self._again)
        if text and self._resume_size == self._size:
            raise AssertionError(
                f"{CHECK} cannot judge the job, since two whole runs of it end with different "
                f"weights: {text}\nRemedy: seed every random generator at the start of the job, "
                "and use deterministic algorithms; or pass a larger rtol=."
            )
        if text:
            cautions.issue(
                f"{CHECK} did not compare weights, since a whole run ends with other ones at world "
                f"size {self._resume_size} than at {self._size}; keep the global batch the same"
            )
        return not text

    def _result_differences(self, resumed: Ending) -> dict[str, str]:
        __tracebackhide__ = True
        found = result_differences(resumed.run.returned, self.ending.run.returned, self._rtol)
        return {label: text for label, text in found.items() if label not in self._unsteady_results}

    @cached_property
    def _unsteady_results(self) -> set[str]:
        """The labels of what differs even between whole runs, as a duration does."""
        __tracebackhide__ = True
        labels = result_differences(self._again.run.returned, self.ending.run.returned, self._rtol)
        if labels:
            cautions.remark(
                f"{CHECK} left out what also differs between whole runs: "
                + abbreviate_list(list(labels))
            )
        return set(labels)


def failed_resume(run: JobRun, cut: Interruption, root: Path) -> Problem:
    """Choose the remedy by how the run has failed, and whether it had got back to training."""
    origins = {cause.outcome.origin for cause in run.result.verdict.causes}
    remedy, details = _ATOMIC_SAVE, run.describe_failure(root)
    if _meets_a_leftover(run):
        remedy = "let a save replace, or first remove, what an interrupted save has left"
    elif "timeout" in origins:
        remedy = "if it waits for a file, such as the killed run's lock, remove that first"
    elif "diagnosis" in origins:
        remedy = f"all ranks must resume from one step: {_ATOMIC_SAVE}"
        details = headline_and_table(details)
    elif run.steps and cut.is_halfway:
        remedy = "write this file under another name and os.replace() it, or skip a torn last line"
    elif run.steps:
        remedy = _SAVE_ALL
    return Problem("started again, it fails", remedy, details)


def headline_and_table(diagnosis: str) -> str:
    """Leave out a diagnosis's own remedies, which know nothing of the interruption."""
    return "\n\n".join(diagnosis.split("\n\n")[:2])


def passed_over(old: str, newest: str, folder: Path) -> Problem:
    old, newest = (str(Path(path).relative_to(folder)) for path in (old, newest))
    return Problem(
        f"started again, it goes on from {old}, although {newest} was saved later",
        "choose the newest checkpoint by the number in its name; as text, 9 sorts after 12",
    )


def _meets_a_leftover(run: JobRun) -> bool:
    summaries = (cause.outcome.summary for cause in run.result.verdict.causes)
    return any("FileExistsError" in text or "Directory not empty" in text for text in summaries)


def lost_progress(earlier: Interruption, had: int, has: int) -> Problem:
    return Problem(
        "it loses work that it had saved",
        _ATOMIC_SAVE,
        f"Started again, it goes on from step {has}. After {earlier.description}, which comes "
        f"earlier, it went on from step {had}.",
    )


def failure(cut: Interruption, held: Sequence[str], problem: Problem) -> AssertionError:
    """Build the check's error. `held` lists the folder as the interruption left it."""
    files = [f"  {line}" for line in held[:_MOST_FILES]]
    if len(held) > _MOST_FILES:
        files.append(f"  and {len(held) - _MOST_FILES} more")
    lines = [
        f"the job does not survive {cut.description}: {problem.text}",
        f"It had ended {cut.steps} optimizer {'step' if cut.steps == 1 else 'steps'}, and its "
        + ("folder held:" if files else "folder was empty."),
        *files,
        problem.details,
        f"Remedy: {problem.remedy}.",
    ]
    return AssertionError("\n".join(filter(None, lines)))
