"""Judging calls by the strides of their tensors, and saying what is wrong with those."""

from collections.abc import Mapping

from pytest_ddp._common.text import group_ranks, name_ranks
from pytest_ddp.trace.calls import OWN_PART, Call, View

#: The values of `Mismatch.aspect` that this module finds.
NOT_CONTIGUOUS, MEMORY_FORMAT = "contiguity", "memory format"
ASPECTS = (NOT_CONTIGUOUS, MEMORY_FORMAT)
_FLAWS = {
    "gaps": "is a view whose elements are not side by side in memory",
    "overlap": "is expanded, so its elements share memory",
    "permuted": "is transposed or permuted",
}
_ON_NCCL = {"refused": "NCCL refuses it", "unsupported": "NCCL does not honour its strides"}
_MOST_LISTED = 3


def fault_in(calls: Mapping[int, Call]) -> str | None:
    """Return the aspect in which the tensors of these paired calls are at fault, if any."""
    if _flawed(calls):
        return NOT_CONTIGUOUS
    return MEMORY_FORMAT if _in_other_orders(calls) else None


def ranks_at_fault(calls: Mapping[int, Call]) -> list[int]:
    """Of two ranks whose memory formats differ, the one that is not contiguous comes first."""
    pair = sorted(_in_other_orders(calls), key=lambda found: not found[1].order)
    return list(_flawed(calls)) or [rank for rank, _ in pair]


def describe(calls: Mapping[int, Call], name: str) -> str:
    """Return the headline for calls that have a fault. `name` is what to call them."""
    if flawed := _flawed(calls):
        sides = group_ranks({rank: _shown(view) for rank, view in flawed.items()})
        listed = [f"{view} on {name_ranks(ranks)}" for view, ranks in sides.items()]
        return f"{name} got a tensor that is not contiguous: {', '.join(listed[:_MOST_LISTED])}"
    listed = [f"{_shown(view)} on rank {rank}" for rank, view in _in_other_orders(calls)]
    return f"the tensors of {name} differ in their memory format: {', '.join(listed)}"


def cause_and_remedy(calls: Mapping[int, Call]) -> tuple[str, str]:
    view = next(iter(_flawed(calls).values()), None)
    if view is None:
        return (
            "the backend pairs elements by their place in memory, so it mixes them up",
            "make these tensors contiguous on every rank, or channels_last on every rank",
        )
    on_gloo = "Gloo silently uses the wrong elements, and " if view.wrong_on_gloo else "on GPUs, "
    return (
        f"the {view.role} {_FLAWS[view.flaw]}; {on_gloo}{_ON_NCCL[view.on_nccl]}",
        "pass `tensor.contiguous()`"
        if view.role == "input"
        else "pass `buffer = tensor.contiguous()`, and read the result from that buffer or copy it "
        "back with `tensor.copy_(buffer)`",
    )


def _flawed(calls: Mapping[int, Call]) -> dict[int, View]:
    """Return the first tensor of each rank that is at fault by itself."""
    found = {rank: [view for view in call.views if view.flaw] for rank, call in calls.items()}
    return {rank: views[0] for rank, views in found.items() if views}


def _in_other_orders(calls: Mapping[int, Call]) -> list[tuple[int, View]]:
    """Return two tensors, with their ranks, that meet in memory and differ in order; or none."""
    first: dict[int, tuple[int, View]] = {}
    for rank, call in calls.items():
        for view in call.views:
            part = call.group.members.index(rank) if view.part == OWN_PART else view.part
            if first.setdefault(part, (rank, view))[1].order != view.order:
                return [first[part], (rank, view)]
    return []


def _shown(view: View) -> str:
    role = "" if view.role == "tensor" else f"{view.role} "
    return f"{role}{view.dtype}{list(view.dims)} with strides {view.strides}"
