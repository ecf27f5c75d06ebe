"""Running a job once, and collecting all that was observed of it."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_ddp._common.environment import WANDB_ROOT
from pytest_ddp._common.unpatched import os
from pytest_ddp._pytest.handle import GroupHandle, driver_and_settings
from pytest_ddp._pytest.output import Progress
from pytest_ddp._wandb.handle import WandbRun, WandbServer
from pytest_ddp.checks.support.jobs import Job, JobRunner
from pytest_ddp.checks.training import messages
from pytest_ddp.checks.training.in_rank import rank_file
from pytest_ddp.checks.training.messages import RankTraining, StoredPiece, TrainingPlan

CHECK = "assert_same_training"


@dataclass(frozen=True)
class ObservedRun:
    """One whole run of a job."""

    #: Where a value comes from, as in "at world size 2".
    label: str
    world_size: int
    #: For each rank that has stepped an optimizer, in their order: its record, and its file.
    ranks: list[RankTraining]
    files: list[Path]
    returned: list[Any]
    #: The W&B runs that it has made or added to, each with only the rows that it has logged.
    wandb_runs: list[WandbRun]

    @property
    def steps(self) -> int:
        return max((rank.steps for rank in self.ranks), default=0)

    def parameters(self) -> list[list[StoredPiece]]:
        """In the first run, return each parameter's pieces, with one of each set of replicas."""
        found: dict[str, dict[str, StoredPiece]] = {}
        for piece in (piece for rank in self.ranks for piece in rank.pieces):
            found.setdefault(piece.identity, {}).setdefault(f"{piece.offsets} {piece.shape}", piece)
        distinct: dict[frozenset[str], list[StoredPiece]] = {}
        for pieces in found.values():
            distinct.setdefault(
                frozenset(one.digest for one in pieces.values()), [*pieces.values()]
            )
        return list(distinct.values())


class Runs:
    """Makes the runs of one check. The job's folder has one path in all, since it may log that."""

    def __init__(self, group: GroupHandle, scratch: Path, plan: TrainingPlan) -> None:
        self._group, self._scratch, self._plan = group, scratch, plan
        item = driver_and_settings(group)[0].item
        self._root, self._progress = item.config.rootpath, Progress(item)
        url = os.environ.get(WANDB_ROOT)
        self._server = WandbServer(url) if url else None
        self._count = 0

    def runner_for(self, job: Job) -> JobRunner:
        __tracebackhide__ = True
        return JobRunner(CHECK, self._group, job, self._scratch / "run")

    def run(
        self, runner: JobRunner, size: int, label: str, first: ObservedRun | None
    ) -> ObservedRun:
        """Run a job, which follows the `first` run unless it is that itself."""
        __tracebackhide__ = True
        self._count += 1
        runner.clear()
        (folder := self._scratch / f"run-{self._count}").mkdir()
        baseline = None if first is None else first.parameters()
        messages.write(folder / "plan", replace(self._plan, folder=str(folder), baseline=baseline))
        before = self._wandb_runs()
        self._progress.begin_run(f"running the job {label}")
        run = runner.run(None, size, training_plan=str(folder / "plan"))
        print(run.output, end="", file=sys.stderr)
        if not run.has_finished:
            raise AssertionError(f"the job fails {label}:\n{run.describe_failure(self._root)}")
        files = folder.glob(rank_file(folder, "*").name)
        found = [(one, file) for file in files for one in messages.read(file, RankTraining)]
        found = sorted((pair for pair in found if pair[0].steps), key=lambda pair: pair[0].rank)
        logged = _logged_since(before, self._wandb_runs())
        ranks, paths = [rank for rank, _ in found], [path for _, path in found]
        return ObservedRun(label, size, ranks, paths, run.returned, logged)

    def _wandb_runs(self) -> list[WandbRun]:
        return self._server.runs if self._server else []


def _logged_since(before: list[WandbRun], now: list[WandbRun]) -> list[WandbRun]:
    known = {(run.project, run.id): run.history for run in before}
    found = []
    for run in now:
        earlier = known.get((run.project, run.id))
        if earlier is None or run.history[: len(earlier)] != earlier:
            found.append(run)
        elif run.history != earlier:
            found.append(replace(run, history=run.history[len(earlier) :]))
    return sorted(found, key=lambda run: run.rank or 0)
