"""The `saved_checkpoints` strategy draws a `SavedCheckpoint`."""

from typing import Any, get_args

from hypothesis import assume
from hypothesis import strategies as st

from pytest_ddp.strategies.saved.checkpoint import SavedCheckpoint
from pytest_ddp.strategies.saved.fields import WRAPPER_FIELDS, Format
from pytest_ddp.strategies.saved.training import WRAPPERS
from pytest_ddp.strategies.support.fixed_fields import strategies_for_fields


def saved_checkpoints(**fixed: Any) -> st.SearchStrategy[SavedCheckpoint]:
    """Draw checkpoints, which shrink to `torch.save` of a bare model on two ranks.

    A keyword fixes that field of `SavedCheckpoint` to a value, or draws it from a strategy.
    """
    return _checkpoints(strategies_for_fields(SavedCheckpoint, fixed))


@st.composite
def _checkpoints(draw: st.DrawFn, fixed: dict[str, st.SearchStrategy[Any]]) -> SavedCheckpoint:
    values = {name: draw(strategy) for name, strategy in fixed.items()}

    def draw_unless_fixed(name: str, strategy: st.SearchStrategy[Any]) -> None:
        if name not in values:
            values[name] = draw(strategy)

    draw_unless_fixed("format", st.sampled_from(get_args(Format)))
    has_ddp = any("ddp" in values.get(name, ()) for name in WRAPPER_FIELDS)
    assume(not (has_ddp and values.get("sharded")))
    draw_unless_fixed("sharded", st.sampled_from([False] if has_ddp else [False, False, True]))
    for name in ("helpers", "optimizer"):
        draw_unless_fixed(name, st.booleans())
    draw_unless_fixed("strict", st.sampled_from([True, False]))
    for name in ("world_size", "load_world_size"):
        draw_unless_fixed(name, st.sampled_from([2, 1, 3]))
    allowed = [name for name in WRAPPERS if name != "ddp" or not values["sharded"]]
    nestings = st.lists(st.sampled_from(allowed), unique=True)
    for name in ("wrappers", "block_wrappers"):
        draw_unless_fixed(name, nestings)
        # Wrappers drawn independently would nearly always differ, and hide every other fault.
        for_load = nestings if draw(st.booleans()) else st.just(values[name])
        draw_unless_fixed(f"load_{name}", for_load)
    return SavedCheckpoint(**values)
