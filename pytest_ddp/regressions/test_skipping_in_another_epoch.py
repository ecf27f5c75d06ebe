"""After a resume in a later epoch, accelerate skips batches of the first epoch's order."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.checks import assert_resumes
from pytest_ddp.regressions.training import samples, small_model

pytestmark = [
    pytest.mark.ddp(world_size=2, fresh=True),
    pytest.mark.ddp_case(
        report="https://github.com/huggingface/accelerate/issues/2016",
        package="accelerate",
        affected=">=1,<2",
    ),
]


class Run:
    """A training with two batches in each epoch, which saves its weights and its count of steps."""

    def __init__(self, *, set_epoch: bool) -> None:
        from accelerate import Accelerator, DataLoaderConfiguration

        settings = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
        self._accelerator, self._set_epoch = Accelerator(dataloader_config=settings), set_epoch
        loader = DataLoader(TensorDataset(samples(8)), 2, shuffle=True)
        self.model, self._loader = self._accelerator.prepare(small_model(), loader)
        self.done, self._batches = 0, self._batches_left()

    def step(self, number: int) -> None:
        self.model.zero_grad()
        self.model(*next(self._batches)).square().mean().backward()
        torch.optim.SGD(self.model.parameters(), lr=0.1).step()
        self.done += 1

    def save(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            torch.save((self.model.state_dict(), self.done), folder / "last.pt")

    def load(self, folder: Path) -> None:
        weights, self.done = torch.load(folder / "last.pt")
        self.model.load_state_dict(weights)

    def _batches_left(self) -> Iterator[list[torch.Tensor]]:
        epoch, skipped = divmod(self.done, len(self._loader))
        if self._set_epoch:
            self._loader.set_epoch(epoch)
        if skipped:
            yield from self._accelerator.skip_first_batches(self._loader, skipped)
        while True:
            yield from self._loader


def check_resuming(*, set_epoch: bool) -> None:
    assert_resumes(
        partial(Run, set_epoch=set_epoch), Run.step, Run.save, Run.load, before=3, after=1
    )


def test_the_resumed_run_has_other_batches(ddp: RankContext, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="differs"):
        check_resuming(set_epoch=False)


def test_remedy_is_to_set_the_epoch_first(ddp: RankContext) -> None:
    check_resuming(set_epoch=True)
