"""A gradient scaler copies its overflow flag back before the async all-reduce of it has finished.

A rank may then miss another's overflow, and take a step that the other skips. The case uses Gloo on
the CPU, where a result can be kept back.
"""

import time

import pytest
import torch
import torch.distributed as dist

from pytest_ddp import GroupHandle, RankError, RegressionCase

pytestmark = [
    pytest.mark.ddp(backend="gloo", device="cpu"),
    pytest.mark.ddp_case(
        report="https://github.com/pytorch/pytorch/pull/115710", package="torch", affected=">=2.6"
    ),
]


def share_overflow(*, waits_first: bool) -> None:
    """Let rank 0 overflow, and check that this rank learns of it."""
    found_inf = torch.tensor(float(dist.get_rank() == 0))
    staged = found_inf.clone()
    future = dist.all_reduce(staged, async_op=True).get_future()
    time.sleep(0.2)  # As a rule, the copy from another device takes long enough.
    if waits_first:
        future.wait()
    found_inf.copy_(staged)
    future.wait()
    assert found_inf, "this rank has missed the overflow"


def test_the_copy_may_come_first(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match=r"(?s)missed the overflow.*wait\(\)"):
        ddp_group.using(explore=True).run(share_overflow, waits_first=False)


def test_remedy_is_to_wait_first(ddp_group: GroupHandle) -> None:
    ddp_group.using(explore=True).run(share_overflow, waits_first=True)
