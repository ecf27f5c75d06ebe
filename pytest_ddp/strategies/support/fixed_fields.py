"""Handling the keywords that narrow a strategy, as in `checkpoint_layouts(reentrant=True)`."""

from dataclasses import fields
from typing import Any

from hypothesis import strategies as st

from pytest_ddp._common.arguments import require_choice


def strategies_for_fields(cls: type, fixed: dict[str, Any]) -> dict[str, st.SearchStrategy[Any]]:
    """Return a strategy for each keyword, which gives a field of `cls` a value or a strategy.

    Bad names and values raise now, and not at the first draw.
    """
    for name in fixed:
        require_choice(f"a field of {cls.__name__}", name, [field.name for field in fields(cls)])
    values = {name: one for name, one in fixed.items() if not isinstance(one, st.SearchStrategy)}
    # The constructor validates the values, and turns lists into tuples.
    validated = cls(**values)
    return fixed | {name: st.just(getattr(validated, name)) for name in values}
