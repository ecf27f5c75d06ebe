"""Keywords that narrow a strategy by fixing fields of its values."""

from dataclasses import fields
from typing import Any

from hypothesis import strategies as st

from pytest_ddp._common.arguments import require_choice


def as_strategies(kind: type, fixed: dict[str, Any]) -> dict[str, st.SearchStrategy[Any]]:
    """A strategy for each keyword. Bad names and values raise now, and not at the first draw."""
    for name in fixed:
        require_choice(f"a field of {kind.__name__}", name, [field.name for field in fields(kind)])
    plain = {name: one for name, one in fixed.items() if not isinstance(one, st.SearchStrategy)}
    checked = kind(**plain)
    return fixed | {name: st.just(getattr(checked, name)) for name in plain}
