"""Lightning stops rank 0 in the step in which its SIGTERM comes, and the others wait for it.

Its fix for the report has rank 0 broadcast the news, and the others then call a barrier that rank 0
never calls. That ends only with an error, which Lightning swallows, once rank 0 has exited.
"""

import signal
from typing import Any

import pytest
import torch
import torch.distributed as dist

from pytest_ddp import Fault, GroupHandle, RankError, RegressionCase

pytestmark = [
    pytest.mark.ddp(world_size=2, inject=Fault("SIGTERM", step=1, rank=0)),
    pytest.mark.filterwarnings("ignore:::.*lightning"),
    pytest.mark.ddp_case(
        report="https://github.com/Lightning-AI/pytorch-lightning/pull/20825",
        package="pytorch-lightning",
        affected="2.6",
    ),
]


def fit(*, agree: bool) -> int:
    """Train until SIGTERM, and return the number of steps taken."""
    import pytorch_lightning as lightning

    signals: list[int] = []

    class Model(lightning.LightningModule):  # type: ignore[misc]
        """With `agree`, it takes the handling of SIGTERM over from Lightning."""

        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch: torch.Tensor) -> Any:
            return self.layer(batch).square().mean()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_train_start(self) -> None:
            if agree:
                signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))

        def on_train_batch_end(self, *_: object) -> None:
            if agree and self.trainer.strategy.reduce_boolean_decision(bool(signals), all=False):
                self.trainer.should_stop = True

    trainer = lightning.Trainer(
        accelerator="gpu" if dist.get_backend() == "nccl" else "cpu",
        strategy="ddp",
        devices=2,
        max_steps=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(Model(), torch.utils.data.DataLoader([torch.ones(2)] * 8))  # type: ignore[arg-type]
    except SystemExit:
        print("Lightning has stopped this rank.")
    return int(trainer.global_step)


# The remedy comes first, since the replay ends the ranks that have imported Lightning.
def test_remedy_is_to_agree_in_each_step(ddp_group: GroupHandle) -> None:
    assert ddp_group.run(fit, agree=True) == [1, 1]


def test_the_others_wait_for_rank_0(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="barrier"):
        ddp_group.run(fit, agree=False)
