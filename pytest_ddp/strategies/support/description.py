"""The base class that makes a drawn value print as the call that creates it."""

from dataclasses import fields
from typing import Any


class Description:
    """A base for dataclasses with `repr=False`, which then print as the shortest equivalent call.

    So a failing example can be pasted into `@example`.
    """

    def __repr__(self) -> str:
        arguments = []
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if not field.kw_only:
                arguments.append(repr(value))
            elif value != field.default:
                arguments.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Hypothesis's pretty-printer would otherwise list every field of a dataclass.
        printer.text(repr(self))
