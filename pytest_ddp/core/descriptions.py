"""What the values of all strategies share: a short repr, and checks of their arguments."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any, Literal

Kind = Literal["correct", "error", "silently wrong"]


class Description:
    """Base of a dataclass with `repr=False`. It prints as the shortest call that makes it."""

    def __repr__(self) -> str:
        arguments = [
            f"{field.name}={value!r}" if field.kw_only else repr(value)
            for field in fields(self)  # type: ignore[arg-type]
            for value in [getattr(self, field.name)]
            if not (field.kw_only and value == field.default)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Hypothesis would otherwise print every field of a dataclass.
        printer.text(repr(self))


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_flags(owner: object, *names: str) -> None:
    for name in names:
        require_choice(name, getattr(owner, name), (False, True))
