"""The ways in which a job was cut short, and which of two came earlier."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ddp._common.text import group_ranks, name_ranks
from pytest_ddp._rules.moments import Moment
from pytest_ddp._rules.races import changes_files, describe_access
from pytest_ddp.checks.support.jobs import JobRun
from pytest_ddp.trace.events import FileAccessed, OptimizerStepped


@dataclass(frozen=True)
class Interruption:
    """One run that was cut short, as far as its report and the judging of progress need it."""

    #: It completes "the job does not survive".
    description: str
    #: The most optimizer steps that a rank had ended.
    steps: int
    #: How many changes to files each rank had completed from each site.
    changes: Counter[tuple[int, str]]
    #: For a kill, the moment as the whole run had it.
    moment: Moment | None = None
    is_by_sigterm: bool = False
    #: The kill has left a file half-made.
    is_halfway: bool = False

    def comes_before(self, other: "Interruption") -> bool:
        """Say whether the job had done nothing by this one that it had not done by the other."""
        ours, theirs = self.moment, other.moment
        if (
            ours
            and theirs
            and (ours.rank, ours.access.thread) == (theirs.rank, theirs.access.thread)
        ):
            return (ours.access.time, ours.halfway) < (theirs.access.time, theirs.halfway)
        if self.is_by_sigterm and not other.is_by_sigterm:
            return False  # The handler may have saved at a step at which no other run does.
        half = Counter([(ours.rank, ours.access.site)] if ours and ours.halfway else [])
        return self.steps <= other.steps and self.changes + half <= other.changes


def by_kill(run: JobRun, moment: Moment, access: FileAccessed, folder: Path) -> Interruption:
    when = "just before"
    if moment.halfway:
        when = "halfway, as" if access.kind == "write" else "just after"
    text = f"a kill {when} {describe_access(moment.rank, access, str(folder))}"
    return Interruption(text, run.steps, _changes(run), moment, is_halfway=moment.halfway)


def after_sigterm(kill: Interruption, step: int) -> Interruption:
    """Return a kill that came in the grace period, whose moment the whole run does not have."""
    text = f"SIGTERM as step {step} ends, and then {kill.description}"
    return replace(kill, description=text, moment=None)


def by_kill_at_the_end(whole: JobRun) -> Interruption:
    return Interruption("a kill after its last file operation", whole.steps, _changes(whole))


def by_sigterm(run: JobRun, steps: list[int]) -> Interruption:
    ranks_by_step = sorted(group_ranks(dict(enumerate(steps))).items())
    parts = [f"to {name_ranks(ranks)} as step {step} ends" for step, ranks in ranks_by_step]
    text = f"SIGTERM {', and '.join(parts)}"
    return Interruption(text, run.steps, _changes(run), is_by_sigterm=True)


def sigterm_plans(whole: JobRun, world_size: int) -> Iterator[list[int]]:
    """Yield the step at which each rank gets the signal: all at once, or one rank a step early."""
    events = (event for _, event in whole.steering.events())
    handled = {e.number for e in events if isinstance(e, OptimizerStepped) and e.handles_sigterm}
    steps = sorted(handled - {whole.steps}) or sorted(handled)
    # Two in a row from the middle, so that one at least is as a rule no step with a save.
    middle = steps[len(steps) // 2 - 1 : len(steps) // 2 + 1]
    for step in sorted({*steps[:1], *middle, *steps[-1:]}):
        yield [step] * world_size
        for early in dict.fromkeys((0, world_size - 1)) if world_size > 1 else ():
            yield [step + (rank != early) for rank in range(world_size)]


def _changes(run: JobRun) -> Counter[tuple[int, str]]:
    done = ((r, one) for r, one in run.steering.accesses() if changes_files(one) and not one.stops)
    return Counter((rank, one.site) for rank, one in done)
