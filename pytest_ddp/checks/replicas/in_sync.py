"""`assert_in_sync` checks that the ranks hold the same model, optimizer or tensors right now."""

from collections.abc import Iterable

import torch.distributed as dist

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import require_tolerance
from pytest_ddp._common.text import name_ranks
from pytest_ddp._state.object_contents import Unreadable
from pytest_ddp._state.state_entries import EntryKind, state_entries, without_ignored
from pytest_ddp.checks.replicas.comparison import RankComparison, RankDifference
from pytest_ddp.checks.support import world_size
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.peers import Peers

_CHECK = "assert_in_sync"
_BUFFERS_DIFFER = LikelyCause(
    "each rank updates its own buffers in its forward pass",
    "that is normal for BatchNorm, so pass buffers=False or use SyncBatchNorm; for another "
    "buffer, all_reduce the values that update it",
)
_VALUES_DIFFER = LikelyCause(
    "each rank computed its own value",
    "all_reduce or broadcast it, or derive it only from what all ranks share",
)
_PARAMETERS_DIFFER = LikelyCause(
    "the replicas started apart, took a step on gradients that were not reduced, or were "
    "changed on some ranks only",
    "load, initialise and step on every rank alike, and let every backward pass reduce",
)
_SETTINGS_REMEDY = (
    "give the optimizer the same settings on every rank; if a scheduler follows a metric, "
    "all_reduce that metric first"
)
_STATE_REMEDY = (
    "step the optimizer, and load its state, on every rank; if ranks take different numbers of "
    "steps, broadcast its state afterwards"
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
    these and other objects, which are compared by their attributes. `ignore` takes patterns of
    names, such as "head.*". Correct replicas are bitwise equal in every dtype, so there is no
    tolerance unless `rtol` or `atol` gives one.
    """
    __tracebackhide__ = True
    peers = Peers.of(_CHECK, group)
    require_tolerance(f"{_CHECK}: rtol", rtol)
    require_tolerance(f"{_CHECK}: atol", atol)
    kinds: list[EntryKind] = ["parameter", "optimizer state", "optimizer setting", "value"]
    if gradients:
        kinds.append("gradient")
    if buffers:
        kinds.append("buffer")
    entries = without_ignored(
        state_entries(obj, kinds, replicated_only=True, by_value=True), ignore
    )
    for entry in entries:
        if isinstance(entry.value, Unreadable):
            raise TypeError(
                f"{_CHECK} cannot compare {entry.name or 'this'} by value: it is "
                f"{entry.value.reason}; name it in ignore=, or pass the parts that should be equal"
            )
    if [entry.name for entry in entries] == ["__class__"]:  # An object with nothing in it.
        entries = []
    comparison = RankComparison(peers, entries, rtol or 0.0, atol or 0.0)
    if comparison.is_empty:
        cautions.cannot_compare(
            f"{_CHECK} found nothing to compare in this {type(obj).__name__}; pass a module "
            "with parameters (or buffers=True), an optimizer or tensors, and check `ignore`"
        )
    if difference := comparison.first_difference():
        raise failure(
            f"ranks are out of sync: {difference}",
            _likely_cause(difference, comparison),
            _describe_all_ranks(difference),
            comparison.describe_extent(difference.kind),
        )
    if not comparison.has_values:
        world_size.nothing_compared(
            f"{_CHECK} compared nothing, since every value is None or a tensor without data",
            "compare gradients after backward and before zero_grad, a lazy module after its first "
            "forward pass, and a module on the meta device once it has weights",
        )
    elif not comparison.has_replicas:
        reason = "there is only one rank" if peers.size == 1 else "each rank holds another shard"
        world_size.nothing_compared(
            f"{_CHECK} compared nothing, since {reason}",
            "pass something that has replicas, and a group= of the ranks that hold them",
        )


def _likely_cause(difference: RankDifference, comparison: RankComparison) -> LikelyCause:
    __tracebackhide__ = True
    if difference.kind == "buffer":
        return difference.evident_cause or _BUFFERS_DIFFER
    if difference.kind == "value":
        return difference.evident_cause or _VALUES_DIFFER
    if difference.kind == "gradient":
        return comparison.explain_gradients(difference)
    if difference.kind == "parameter" and difference.structural:
        return difference.evident_cause or _PARAMETERS_DIFFER
    # A parameter or the optimizer differs. Look for a difference in what goes into an update.
    if gradient := comparison.first_difference("gradient"):
        return comparison.explain_gradients(gradient)
    if setting := comparison.first_difference("optimizer setting"):
        return LikelyCause(str(setting), _SETTINGS_REMEDY)
    if state := comparison.first_difference("optimizer state"):
        return LikelyCause(f"the optimizers have different histories: {state}", _STATE_REMEDY)
    return difference.evident_cause or _PARAMETERS_DIFFER


def _describe_all_ranks(difference: RankDifference) -> str:
    """Say which ranks hold each value, if there are more values than the headline's two."""
    if len(difference.ranks_by_value) <= 2:
        return ""
    listed = " | ".join(map(name_ranks, difference.ranks_by_value))
    return f"The ranks, grouped by their value: {listed}."
