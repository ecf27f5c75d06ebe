"""Predicting what torch's usual calls for saving and loading do with a `SavedCheckpoint`."""

from itertools import pairwise

from torch.distributed.checkpoint import CheckpointException

from pytest_ddp.strategies.outcome import CORRECT, Outcome
from pytest_ddp.strategies.saved.fields import SavedFields

#: What each wrapper puts before the keys of a state dict. The activation wrapper has a prefix too,
#: but removes it again in a state dict hook.
_PREFIXES = {"ddp": "module.", "compile": "_orig_mod.", "activation": ""}
_USE_HELPERS = "use get_state_dict and set_state_dict from torch.distributed.checkpoint.state_dict"
_ONE_SHARD = "torch.save of a sharded model's state_dict() writes rank 0's shard alone"
_GATHER_FIRST = "save with torch.distributed.checkpoint, or gather with full_state_dict=True"


def predict(saved: SavedFields) -> Outcome:
    """Return the outcome of the load. The first rule that applies decides."""
    written = _keys(saved.wrappers, saved.block_wrappers, saved.helpers)
    wanted = _keys(saved.load_wrappers, saved.load_block_wrappers, saved.helpers)
    one_shard = saved.sharded and saved.format == "torch.save" and not saved.helpers
    if one_shard and saved.world_size != saved.load_world_size and set(written) & set(wanted):
        return Outcome("error", _ONE_SHARD, _GATHER_FIRST, RuntimeError, "While copying")
    if written != wanted and not _found_under_raw_keys(saved, written, wanted):
        return _keys_differ(saved, written[0], wanted[0])
    if one_shard and saved.world_size > 1:
        return Outcome("silently wrong", _ONE_SHARD, _GATHER_FIRST)
    if saved.format == "dcp" and saved.optimizer and not saved.helpers:
        cause = "dcp.load fills only the keys that it is given, and a new optimizer has no state"
        return Outcome("silently wrong", cause, _USE_HELPERS)
    return CORRECT


def _keys(wrappers: tuple[str, ...], block_wrappers: tuple[str, ...], helpers: bool) -> list[str]:
    """Return the state dict's keys for the block's weight and for the head's."""
    outer, inner = _prefix(wrappers, helpers), _prefix(block_wrappers, helpers)
    return [f"{outer}block.{inner}weight", f"{outer}head.weight"]


def _prefix(wrappers: tuple[str, ...], helpers: bool) -> str:
    """Return what these wrappers, listed from the innermost outwards, put before a key."""
    if helpers:
        # get_state_dict strips every prefix, except that of a wrapper directly inside an
        # activation wrapper.
        wrappers = tuple(inner for inner, outer in pairwise(wrappers) if outer == "activation")
    return "".join(_PREFIXES[name] for name in reversed(wrappers))


def _found_under_raw_keys(saved: SavedFields, written: list[str], wanted: list[str]) -> bool:
    """Tell whether the keys load although they differ from those that the helpers expect.

    With `strict=False`, set_model_state_dict also takes keys that have the model's own prefixes.
    """
    if not saved.helpers or saved.strict or saved.optimizer or saved.format == "dcp":
        return False
    raw = _keys(saved.load_wrappers, saved.load_block_wrappers, helpers=False)
    return set(written) <= {*wanted, *raw}


def _keys_differ(saved: SavedFields, written: str, wanted: str) -> Outcome:
    """Return the outcome of a load that finds the key `written` where it needs `wanted`."""
    cause = f"the checkpoint has {written!r} where the model has {wanted!r}"
    other_way = "apply the activation wrapper first" if saved.helpers else _USE_HELPERS
    remedy = f"save and load the unwrapped model, or {other_way}"
    if not saved.strict:
        return Outcome("silently wrong", cause, remedy)
    if saved.format == "dcp":
        return Outcome("error", cause, remedy, CheckpointException, "Missing key in checkpoint")
    # The helpers complain of a missing key or of an unexpected one.
    message = " key" if saved.helpers else "Missing key(s) in state_dict"
    return Outcome("error", cause, remedy, RuntimeError, message)
