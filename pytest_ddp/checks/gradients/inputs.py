"""The arguments of `assert_matches_single_process`, and which rows of the batch a rank gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._state import batches
from pytest_ddp.checks.gradients.model_under_test import Loss
from pytest_ddp.checks.support.peers import Peers

CHECK = "assert_matches_single_process"


@dataclass(frozen=True)
class BatchSplit:
    """The rows of each data-parallel rank, and which of those ranks this one is."""

    rows: list[range]
    own: int


@dataclass(frozen=True)
class TrialInputs:
    """The user's arguments, with a batch that all ranks share."""

    peers: Peers
    make_model: Callable[[], nn.Module]
    wrap: Callable[[Any], Any]
    loss: Loss
    reference_loss: Loss
    batch: Any
    steps: int
    ignore: tuple[str, ...]
    rtol: float | None
    data_group: dist.ProcessGroup | None

    def split(self, parallelism: Parallelism) -> BatchSplit:
        """Divide the batch between the data-parallel ranks. All ranks must call it."""
        __tracebackhide__ = True
        if self.data_group is not None:
            parts, own = self.data_group.size(), self.data_group.rank()
        else:
            # Not by the wrapper's own group: if that leaves ranks out, it is a fault to be found.
            teams = sorted(set(self.peers.gather(parallelism.model_ranks).values()))
            parts, own = len(teams), teams.index(parallelism.model_ranks)
        sizes = batches.row_counts(self.batch)
        if len(sizes) != 1 or sizes[0] < parts:
            raise ValueError(
                f"{CHECK}: batch must hold tensors of one size along dim 0, with a row for each of "
                f"the {parts} ranks; got the sizes {sizes}. Keep any other tensor out of batch, "
                "and let `loss` refer to it directly"
            )
        return BatchSplit(batches.split_rows(sizes[0], parts), own)

    def own_batch(self, split: BatchSplit) -> Any:
        """Return a new copy of this rank's rows."""
        rows = split.rows[split.own]
        return batches.copy_rows(self.batch, rows.start, rows.stop)

    def whole_batch(self) -> Any:
        """Return a new copy of all rows."""
        return batches.copy_rows(self.batch, 0, batches.row_counts(self.batch)[0])
