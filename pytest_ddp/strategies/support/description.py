"""What the values of all strategies share."""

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
