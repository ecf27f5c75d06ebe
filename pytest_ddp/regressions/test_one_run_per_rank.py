"""Lightning's WandbLogger starts a run in several processes of one job.

Lightning takes its rank from the environment as it is imported, and corrects it only in
`Trainer()`. A logger that is used before then starts a run in each process that took itself for
rank 0. In the report, a batch script had handed SLURM_PROCID=0 to every process.

The launches have 2 or 3 ranks, whatever `--ddp-world-size` says.
"""

import os
import sys
from importlib import import_module
from typing import Any, Literal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import wandb
from hypothesis import HealthCheck, example, given, settings
from torch import nn

from pytest_ddp import GroupHandle, RegressionCase, WandbServer
from pytest_ddp.regressions.old_releases import lightning_1
from pytest_ddp.strategies import RankEnvironment, rank_environments

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.filterwarnings("ignore:::.*lightning"),
    pytest.mark.ddp_case(
        report="https://github.com/Lightning-AI/pytorch-lightning/pull/11406",
        package="pytorch-lightning",
        affected="1.5.8",
        fixed="1.6",
        releases=[lightning_1("1.5.8"), lightning_1("1.6.3")],
    ),
]
seeded = settings(
    max_examples=1,  # Each trains four times, and imports Lightning for each.
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

FirstUse = Literal["before Trainer()", "after Trainer()", "in fit"]


def import_lightning() -> Any:
    """Import Lightning afresh, so that it reads the rank again for each training in a process."""
    for name in [name for name in sys.modules if "lightning" in name.partition(".")[0]]:
        del sys.modules[name]
    import pytorch_lightning

    return pytorch_lightning


def small_model(lightning: Any) -> Any:
    class Model(lightning.LightningModule):  # type: ignore[misc]
        """The smallest model that Lightning will train."""

        def __init__(self) -> None:
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch: torch.Tensor, index: int) -> Any:
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Model()


def open_mpi() -> Any:
    """Return a Lightning cluster environment that takes the ranks from Open MPI's variables."""
    environments: Any = import_module("pytorch_lightning.plugins.environments")

    class OpenMPI(environments.LightningEnvironment):  # type: ignore[misc]
        """Tells Lightning the ranks that Open MPI has given."""

        creates_processes_externally = True

        def global_rank(self) -> int:
            return int(os.environ["OMPI_COMM_WORLD_RANK"])

        def local_rank(self) -> int:
            return int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])

    return OpenMPI()


def new_trainer(lightning: Any, logger: Any, launch: RankEnvironment) -> Any:
    return lightning.Trainer(
        logger=logger,
        accelerator="gpu" if dist.get_backend() == "nccl" else "cpu",
        strategy="ddp",
        devices=launch.ranks_per_node[0],
        num_nodes=len(launch.ranks_per_node),
        plugins=[open_mpi()] if launch.launcher == "openmpi" else None,
        max_steps=1,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def fit_as_launched(launch: RankEnvironment, first_use: FirstUse, *, export_rank: bool) -> None:
    """Train with the launch's variables in place of torchrun's, which this rank was started with.

    Ranks that were started with `env=launch` would each load all of Lightning's dependencies again.
    """
    torchruns = RankEnvironment("torchrun").ranks[0].env.keys() - {"MASTER_ADDR", "MASTER_PORT"}
    others = {name: value for name, value in os.environ.items() if name not in torchruns}
    with mock.patch.dict(os.environ, others | launch.ranks[dist.get_rank()].env, clear=True):
        fit(launch, first_use, export_rank=export_rank)


def fit(launch: RankEnvironment, first_use: FirstUse, *, export_rank: bool) -> None:
    """Train for one step on this rank, and use the logger first at the point `first_use`.

    `export_rank` applies the remedy of setting RANK before Lightning is imported.
    """
    me = launch.ranks[dist.get_rank()]
    if export_rank:
        os.environ["RANK"] = str(me.rank)
    lightning = import_lightning()
    if launch.launcher == "spawn":  # What a spawned worker's function sets for itself.
        os.environ["RANK"] = str(me.rank)
    if launch.launcher == "spawn" or launch.before_launch:
        os.environ["LOCAL_RANK"] = str(me.local_rank)
    model = small_model(lightning)
    logger = lightning.loggers.WandbLogger(save_dir=os.environ["WANDB_DIR"])
    if first_use == "before Trainer()":
        logger.watch(model)
    trainer = new_trainer(lightning, logger, launch)
    if first_use == "after Trainer()":
        logger.watch(model)
    trainer.fit(model, torch.utils.data.DataLoader([torch.ones(2)] * 6))  # type: ignore[arg-type]
    assert (trainer.global_rank, trainer.world_size) == (me.rank, launch.world_size)
    wandb.finish()


class Job:
    """Trains under a given launch, and sees which ranks started a W&B run."""

    def __init__(self, case: RegressionCase, group: GroupHandle, server: WandbServer) -> None:
        self.case, self.group, self.server = case, group, server

    def replay_and_remedy(self, launch: RankEnvironment, misled: list[int]) -> None:
        """Replay the bug under `launch`, and then check each remedy.

        `misled` lists the ranks that start a run where the bug is present.
        """
        makers = self.ranks_with_a_run(launch, "before Trainer()")
        with self.case.reproduces(AssertionError, match=f"one W&B run, found {len(misled)}") as bug:
            self.server.assert_single_run()
        assert makers == ([0] if bug.error is None else misled)
        assert self.ranks_with_a_run(launch, "before Trainer()", export_rank=True) == [0]
        assert self.ranks_with_a_run(launch, "after Trainer()") == [0]
        assert self.ranks_with_a_run(launch, "in fit") == [0]

    def ranks_with_a_run(
        self, launch: RankEnvironment, first_use: FirstUse, *, export_rank: bool = False
    ) -> list[int | None]:
        """Train once, and return the ranks that started a run. Only rank 0 may log the loss."""
        self.server.reset()
        if torch.cuda.device_count() >= launch.world_size:  # Each node must see its own GPUs.
            group, train = self.group.using(env=launch, backend="nccl"), fit
        else:
            group = self.group.using(world_size=launch.world_size, backend="gloo")
            train = fit_as_launched
        group.run(train, launch, first_use, export_rank=export_rank)
        runs = sorted(self.server.runs, key=lambda run: run.rank or 0)
        assert [run.rank for run in runs if "loss" in run.summary] == [0]
        return [run.rank for run in runs]


@pytest.fixture
def job(ddp_case: RegressionCase, ddp_group: GroupHandle, wandb_server: WandbServer) -> Job:
    return Job(ddp_case, ddp_group, wandb_server)


def still_open(name: str) -> pytest.MarkDecorator:
    """Mark a test as a case of its own, for a variant of the bug that no release has fixed."""
    return pytest.mark.ddp_case(name=name, affected="2.6", fixed=None, releases=[])


@seeded
@given(launch=rank_environments("sbatch-lightning", min_world_size=3))
@example(launch=RankEnvironment("sbatch-lightning", 2, before_launch=True))
def test_a_batch_script_is_task_0_in_every_process(job: Job, launch: RankEnvironment) -> None:
    job.replay_and_remedy(launch, [process.rank for process in launch.ranks])


@still_open("one_run_per_node")
@seeded
@given(launch=rank_environments("lightning", min_nodes=3, min_world_size=3))
@example(launch=RankEnvironment("lightning", [1, 1], before_launch=True))
def test_local_rank_passes_for_the_global_one(job: Job, launch: RankEnvironment) -> None:
    job.replay_and_remedy(launch, [p.rank for p in launch.ranks if p.local_rank == 0])


@still_open("one_run_per_mpi_rank")
@seeded
@given(launch=rank_environments("openmpi", min_world_size=3, max_nodes=1))
@example(launch=RankEnvironment("openmpi", 2))
def test_open_mpis_variables_are_not_read(job: Job, launch: RankEnvironment) -> None:
    job.replay_and_remedy(launch, [process.rank for process in launch.ranks])


@still_open("one_run_per_late_rank")
@seeded
@given(launch=rank_environments("spawn", min_world_size=3))
@example(launch=RankEnvironment("spawn", 2))
def test_rank_is_set_after_the_import(job: Job, launch: RankEnvironment) -> None:
    job.replay_and_remedy(launch, [process.rank for process in launch.ranks])
