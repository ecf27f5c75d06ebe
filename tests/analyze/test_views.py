"""Tensors whose strides a backend would not honour are diagnosed, and no others."""

import pytest
import torch
from harness import described_tests, expect_as_described

from pytest_ddp._probe.sites import views_of
from pytest_ddp._rules import agreement, remedies
from pytest_ddp.trace.calls import Call, GroupId

DESCRIBED = described_tests("views")
PLAIN = torch.empty(4, 4, 2, 2)
GAPS = torch.empty(4, 4, 2, 2, 2)[..., 0]
EXPANDED = PLAIN[:1].expand_as(PLAIN)
TURNED = PLAIN.transpose(0, 1)
LAST = PLAIN.to(memory_format=torch.channels_last)
VIEW, ORDER = agreement.CONTIGUITY, agreement.MEMORY_FORMAT


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("views").run("--ddp-timeout=100", "--ddp-strict")


@pytest.mark.parametrize("name", DESCRIBED)
def test_on_ranks(run, name):
    expect_as_described(run, name, DESCRIBED[name])


def fault(operator, *ranks, backend="gloo", direct=True):
    """Each rank has its operator's first arguments: the output, and then any input."""
    group, calls = GroupId("default", 1, tuple(range(len(ranks)))), {}
    for rank, tensors in enumerate(ranks):
        views = views_of(operator, dict(enumerate(tensors)), backend, len(ranks), direct=direct)
        calls[rank] = Call(operator, group, views=views)
    for view in agreement.flawed_views(calls).values():
        assert "contiguous" in remedies.for_view(view).remedy
    return agreement.stride_fault(calls)


@pytest.mark.parametrize(
    ("operator", "tensors", "in_own_code", "in_a_library"),
    [
        ("allreduce_", [GAPS], VIEW, VIEW),
        ("allreduce_", [EXPANDED], VIEW, VIEW),
        ("allreduce_", [TURNED], VIEW, None),
        ("allreduce_coalesced_", [[PLAIN, TURNED]], None, None),
        ("allreduce_coalesced_", [[PLAIN, GAPS]], VIEW, None),
        ("allgather_", [[GAPS, TURNED], LAST], None, None),
        ("_allgather_base_", [TURNED, PLAIN], VIEW, None),
        ("gather_", [[PLAIN, PLAIN], TURNED], VIEW, None),
        ("gather_", [[TURNED, TURNED], TURNED], None, None),
        ("scatter_", [PLAIN, [PLAIN, GAPS]], VIEW, VIEW),
        ("scatter_", [PLAIN, [PLAIN, LAST]], ORDER, ORDER),
        ("scatter_", [TURNED, [TURNED, TURNED]], None, None),
        ("reduce_scatter_", [PLAIN, [GAPS, EXPANDED]], None, None),
        ("reduce_scatter_", [PLAIN, [TURNED, TURNED]], ORDER, ORDER),
        ("_reduce_scatter_base_", [PLAIN[:2], LAST], None, None),
        ("alltoall_base_", [LAST[:1], LAST], None, None),
        ("alltoall_base_", [PLAIN, LAST], ORDER, ORDER),
    ],
)
def test_ranks_with_like_tensors(operator, tensors, in_own_code, in_a_library):
    assert fault(operator, tensors, tensors) == in_own_code
    assert fault(operator, tensors, tensors, direct=False) == in_a_library


def test_ranks_whose_orders_differ():
    assert fault("_reduce_scatter_base_", [PLAIN, PLAIN], [PLAIN, LAST]) == ORDER
    assert fault("allgather_", [[PLAIN] * 2, PLAIN], [[PLAIN] * 2, LAST]) is None
    assert fault("scatter_", [PLAIN, [PLAIN, LAST]], [LAST, []]) is None
    assert fault("broadcast_", [PLAIN], [PLAIN.flatten()]) is None


def test_what_only_gloo_gets_wrong_needs_gloo_and_a_peer():
    tensors = [PLAIN, [TURNED, TURNED]]
    assert fault("reduce_scatter_", tensors, tensors, backend="nccl") is None
    assert fault("reduce_scatter_", tensors) is None
    assert fault("allreduce_", [GAPS], direct=False) is None
