"""Whether the ranks hold the same model, optimizer or tensors."""

from collections.abc import Iterable

import torch.distributed as dist

from pytest_ddp._common.arguments import require_tolerance
from pytest_ddp.checks.replicas.comparison import Comparison, Difference, disagreeing
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.name_patterns import without_ignored
from pytest_ddp.checks.support.peers import Peers
from pytest_ddp.checks.support.state_entries import (
    EntryKind,
    state_entries,
)

_BUFFERS = LikelyCause(
    "each rank updates its own buffers; DDP copies rank 0's only at the start of a forward",
    "that is normal for BatchNorm: leave buffers out, or use SyncBatchNorm; otherwise reduce "
    "what goes into the buffer",
)
_VALUES = LikelyCause(
    "each rank computed its own",
    "all_reduce or broadcast it, or derive it only from what all ranks share",
)
_PARAMETERS = LikelyCause(
    "the replicas started apart, took a step on gradients that were not reduced, or were "
    "changed on some ranks only",
    "wrap the model in DDP and call the wrapper; load, initialise and step on every rank alike",
)
_SETTINGS = "give the optimizer the same settings everywhere, and a scheduler a reduced metric"
_STATE = (
    "step, and load the optimizer's state, on every rank; uneven inputs under join() also leave "
    "it different"
)


def assert_in_sync(
    obj: object,
    *,
    gradients: bool = True,
    buffers: bool = False,
    ignore: str | Iterable[str] = (),
    rtol: float = 0.0,
    atol: float = 0.0,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Fail unless `obj` is equal on all ranks. Every rank must call it.

    `obj` is a module, an optimizer, a tensor, anything with a `state_dict()`, or any nesting of
    these and plain values. `ignore` takes patterns of names, such as "head.*". Replicas are equal
    to the bit in every dtype, so there is no tolerance unless `rtol` or `atol` gives one.
    """
    __tracebackhide__ = True
    peers = Peers.of("assert_in_sync", group)
    require_tolerance("assert_in_sync: rtol", rtol)
    require_tolerance("assert_in_sync: atol", atol)
    kinds: list[EntryKind] = ["parameter", "optimizer state", "optimizer setting", "value"]
    kinds += ["gradient"] if gradients else []
    kinds += ["buffer"] if buffers else []
    leaves = without_ignored(state_entries(obj, kinds, replicated_only=True), ignore)
    if len(leaves) == 1 and leaves[0].value is obj and repr(obj) == object.__repr__(obj):
        leaves = []  # An object that shows nothing of itself would equal any other.
    comparison = Comparison(peers, leaves, rtol, atol)
    if comparison.is_empty:
        raise ValueError(
            f"assert_in_sync found nothing to compare in this {type(obj).__name__}; pass a module "
            "with parameters (or buffers=True), an optimizer or tensors, and check `ignore`"
        )
    if difference := comparison.first():
        cause = _cause(difference, comparison)
        details = disagreeing(difference), comparison.tally(difference.kind)
        raise failure(f"ranks are out of sync: {difference}", cause, *details)


def _cause(difference: Difference, comparison: Comparison) -> LikelyCause:
    __tracebackhide__ = True
    if difference.kind == "buffer":
        return difference.symptom or _BUFFERS
    if difference.kind == "value":
        return difference.symptom or _VALUES
    if difference.kind == "gradient":
        return difference.symptom or comparison.unreduced()
    if difference.kind == "parameter" and difference.structural:
        return difference.symptom or _PARAMETERS
    if gradient := comparison.first("gradient"):
        return gradient.symptom or comparison.unreduced()
    if setting := comparison.first("optimizer setting"):
        return LikelyCause(str(setting), _SETTINGS)
    if state := comparison.first("optimizer state"):
        return LikelyCause(f"the optimizers have different histories: {state}", _STATE)
    return difference.symptom or _PARAMETERS
