"""`wandb.init` is gated on a rank that is still its default, so each process starts a run."""

from argparse import Namespace

import pytest
import torch.distributed as dist
import wandb

from pytest_ddp import GroupHandle, RegressionCase, WandbServer

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/huggingface/pytorch-image-models/issues/1309",
    package="wandb",
    affected=">=0.22",
)


def main(*, rank_first: bool, group: str | None = None) -> None:
    """Start a run where `args.rank` is 0. Unless `rank_first`, the rank is set only afterwards."""
    args = Namespace(rank=dist.get_rank() if rank_first else 0)
    run = wandb.init(group=group) if args.rank == 0 else None
    args.rank = dist.get_rank()
    if run is not None:
        run.log({"rank": args.rank})
        run.finish()


def test_each_process_starts_a_run(
    ddp_case: RegressionCase, ddp_group: GroupHandle, wandb_server: WandbServer
) -> None:
    ddp_group.run(main, rank_first=False)
    with ddp_case.reproduces(AssertionError, match=f"found {ddp_group.world_size}"):
        wandb_server.assert_single_run()


def test_remedy_is_to_gate_or_to_group(ddp_group: GroupHandle, wandb_server: WandbServer) -> None:
    ddp_group.run(main, rank_first=True)
    assert wandb_server.assert_single_run().rank == 0
    wandb_server.reset()
    ddp_group.run(main, rank_first=False, group="job")
    assert [run.group for run in wandb_server.runs] == ["job"] * ddp_group.world_size
