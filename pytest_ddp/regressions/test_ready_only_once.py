"""DDP marks a variable ready twice, on a checkpointed backbone with several crops.

Each reentrant checkpoint runs a backward pass of its own, so a block that saw several crops
tells DDP several times that its gradients are ready.
"""

from dataclasses import replace

import pytest
from hypothesis import example, given, settings

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.strategies import CheckpointLayout, checkpoint_layouts

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/Lightning-AI/pytorch-lightning/issues/14533",
    package="torch",
    affected="2.13",
)

ERROR = "Expected to mark a variable ready only once"
#: In the report's SwAV, two large crops and six small ones pass the backbone before one backward.
REPORTED = CheckpointLayout(reentrant=True, crops=2 + 6)
affected = checkpoint_layouts(reentrant=True).filter(lambda one: one.expected.message == ERROR)
seeded = settings(max_examples=8, derandomize=True, database=None, deadline=None)


@seeded
@given(layout=affected)
@example(layout=REPORTED)
def test_a_variable_is_marked_ready_twice(
    ddp: RankContext, ddp_case: RegressionCase, layout: CheckpointLayout
) -> None:
    with ddp_case.reproduces(RuntimeError, match=ERROR):
        layout.train(ddp.device)


@seeded
@given(layout=affected)
@example(layout=REPORTED)
def test_remedies_give_the_gradients_of_one_process(
    ddp: RankContext, layout: CheckpointLayout
) -> None:
    replace(layout, checkpointed=False).train(ddp.device)
    replace(layout, reentrant=False).train(ddp.device)
    # static_graph cannot start under no_sync.
    replace(layout, static_graph=True, no_sync="later").train(ddp.device)
