"""The `checkpoint_layouts` strategy draws a `CheckpointLayout`."""

from typing import Any

from hypothesis import strategies as st

from pytest_ddp.strategies.layouts.fields import FIELD_CHOICES
from pytest_ddp.strategies.layouts.layout import CheckpointLayout
from pytest_ddp.strategies.support.fixed_fields import strategies_for_fields


def checkpoint_layouts(**fixed: Any) -> st.SearchStrategy[CheckpointLayout]:
    """Draw layouts, which shrink to one non-reentrant checkpoint under plain DDP.

    A keyword fixes that field of `CheckpointLayout` to a value, or draws it from a strategy.
    """
    chosen = strategies_for_fields(CheckpointLayout, fixed)
    drawn = {name: st.sampled_from(choices) for name, choices in FIELD_CHOICES.items()}
    drawn["crops"] = st.sampled_from([1, 1, 1, 2, 3, 8])
    # Changing one of these from its default hides most other faults, so it is done less often.
    for name in ("checkpointed", "frozen_block", "static_graph", "find_unused_parameters"):
        usual, unusual = FIELD_CHOICES[name]
        drawn[name] = st.sampled_from([usual, usual, usual, unusual])
    return st.builds(CheckpointLayout, **drawn | chosen)
