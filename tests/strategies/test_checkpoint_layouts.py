"""`checkpoint_layouts` against real DDP."""

import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from pytest_ddp.strategies import CheckpointLayout, checkpoint_layouts

REENTRANT = CheckpointLayout(reentrant=True)
LEAF_INPUT = replace(REENTRANT, frozen_stem=True, input_requires_grad=True)
#: For each rule of the prediction, a layout that it applies to and a similar one that it does not.
EDGES = [
    (CheckpointLayout(static_graph=True, no_sync="first"), "error"),
    (CheckpointLayout(static_graph=True, no_sync="later"), "correct"),
    (replace(REENTRANT, crops=2), "error"),
    (replace(REENTRANT, crops=2, frozen_block=True), "correct"),
    (replace(REENTRANT, crops=2, static_graph=True), "correct"),
    (replace(REENTRANT, shared="in one checkpoint", nested=True), "correct"),
    (replace(REENTRANT, shared="in two checkpoints"), "error"),
    (replace(REENTRANT, find_unused_parameters=True), "error"),
    (replace(REENTRANT, frozen_stem=True), "error"),
    (replace(REENTRANT, frozen_stem=True, static_graph=True), "silently wrong"),
    (replace(REENTRANT, frozen_stem=True, shared="outside"), "silently wrong"),
    (replace(LEAF_INPUT, shared="in two checkpoints"), "silently wrong"),
    (replace(LEAF_INPUT, shared="outside"), "error"),
    (replace(LEAF_INPUT, shared="outside", crops=2, find_unused_parameters=True), "silently wrong"),
]


def observe(layout, device="cpu"):
    try:
        layout.train(device)
    except AssertionError:
        return "silently wrong"
    except RuntimeError as error:
        return error
    return "correct"


def observe_on_ranks(group, layout):
    def on_rank():
        return observe(layout, "cuda" if torch.distributed.get_backend() == "nccl" else "cpu")

    return group.run(on_rank)


def assert_as_predicted(layout, seen):
    expected = layout.expected
    assert expected.matches(seen) if isinstance(seen, Exception) else seen == expected.kind


@pytest.mark.ddp(world_size=[2, 3, 4])
def test_each_rule_at_its_edge(ddp):
    for layout, kind in EDGES:
        assert layout.expected.kind == kind, layout
        assert_as_predicted(layout, observe(layout, ddp.device))


@settings(max_examples=50)
@given(checkpoint_layouts(reentrant=True) | checkpoint_layouts())
def test_predictions_hold(ddp_group, layout):
    for seen in observe_on_ranks(ddp_group, layout):
        assert_as_predicted(layout, seen)


def test_find_rediscovers_the_report(ddp_group):
    results = {}

    def reported(layout):
        if layout not in results:
            results[layout] = "ready only once" in str(observe_on_ranks(ddp_group, layout)[0])
        return results[layout]

    # Sharing and find_unused_parameters raise the same error, and the reporter had neither.
    layouts = checkpoint_layouts(shared="no", find_unused_parameters=False)
    quick = settings(phases=[Phase.generate, Phase.shrink], max_examples=500)
    assert find(layouts, reported, settings=quick) == CheckpointLayout(reentrant=True, crops=2)


def test_users_can_train_with_their_own_wrapper_and_checkpoint(ddp):
    layout = replace(REENTRANT, crops=2)
    layout.train(ddp.device, wrap=partial(DistributedDataParallel, static_graph=True))
    layout.train(ddp.device, checkpoint=partial(checkpoint, use_reentrant=False))
    with pytest.raises(AssertionError, match=r"rank 0, the gradient of stem.weight at step 1 diff"):
        layout.train(ddp.device, wrap=lambda model: model)


@given(checkpoint_layouts(crops=st.integers(4, 5), nested=True))
def test_values_keep_fixed_fields_and_survive_repr_and_pickle(layout):
    assert (layout.crops, layout.nested) in [(4, True), (5, True)]
    assert {eval(repr(layout)), pickle.loads(pickle.dumps(layout))} == {layout}


def test_building_a_model_leaves_the_seed_alone():
    before = torch.get_rng_state()
    CheckpointLayout().model()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: CheckpointLayout(crops=0), ValueError, "crops must be"),
        (lambda: CheckpointLayout(no_sync=True), ValueError, "no_sync must be one of 'never'"),
        (lambda: checkpoint_layouts(use_reentrant=True), ValueError, "got 'use_reentrant'"),
        (lambda: checkpoint_layouts(nested=1), ValueError, "nested must be one of False, True"),
        (lambda: CheckpointLayout().train(), RuntimeError, "needs a process group"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
