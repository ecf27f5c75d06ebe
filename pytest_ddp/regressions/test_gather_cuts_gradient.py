"""A plain `all_gather` passes no gradient back, so a contrastive loss gets a wrong gradient."""

from collections.abc import Callable

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn import functional

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.checks import assert_matches_single_process
from pytest_ddp.regressions.training import small_model

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*all_gather.* is deprecated"),
    pytest.mark.ddp_case(
        report="https://github.com/huggingface/accelerate/issues/1154",
        package="torch",
        affected=">=2.6",
    ),
]


def plain_gather(own: Tensor) -> list[Tensor]:
    """Gather every rank's tensor with `dist.all_gather`, which autograd does not follow."""
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    parts[dist.get_rank()] = own  # The usual patch: the other ranks' losses still cannot reach it.
    return parts


def check(ddp: RankContext, gather: Callable[[Tensor], list[Tensor]]) -> None:
    """Compare the gradients of a contrastive loss that uses `gather` with those of one process."""

    def contrastive_loss(model: nn.Module, views: Tensor) -> Tensor:
        queries, keys = model(views).unbind(1)
        matches = torch.arange(len(keys), device=keys.device) + dist.get_rank() * len(keys)
        return nn.functional.cross_entropy(
            queries @ torch.cat(gather(keys.contiguous())).T, matches
        )

    views = torch.randn(3 * ddp.world_size, 2, 4, device=ddp.device)
    assert_matches_single_process(small_model, contrastive_loss, views)


def test_gradients_are_not_one_processs(ddp: RankContext, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="a collective in it passes no gradient back"):
        check(ddp, plain_gather)


def test_remedy_is_a_differentiable_gather(ddp: RankContext) -> None:
    check(ddp, lambda own: list(functional.all_gather(own)))
