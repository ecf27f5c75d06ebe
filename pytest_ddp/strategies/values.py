"""What drawn values share: their predictions, their reprs, and keywords that fix their fields.

Every pytest run loads this module, so it imports neither torch nor Hypothesis at the top.
"""

from dataclasses import dataclass, fields
from typing import Any, Literal

from pytest_ddp._common.arguments import require_choice

OutcomeKind = Literal["correct", "error", "silently wrong"]


@dataclass(frozen=True)
class Outcome:
    """What torch does with a value, why, and what to do about it."""

    kind: OutcomeKind
    cause: str = ""
    remedy: str = ""
    #: If the kind is "error": the exception's type, and a piece of its text.
    error: type[BaseException] | None = None
    message: str = ""

    def __str__(self) -> str:
        what = self.error.__name__ if self.error else self.kind
        return f"{what}: {self.cause}; {self.remedy}" if self.cause else what

    def matches(self, error: BaseException) -> bool:
        """Return whether `error` is the predicted exception."""
        if self.error is None:
            return False
        return isinstance(error, self.error) and self.message in str(error)


CORRECT = Outcome("correct")


class PrintsAsCall:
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


def strategies_for_fields(cls: type, fixed: dict[str, Any]) -> dict[str, Any]:
    """Return a strategy for each keyword, which gives a field of `cls` a value or a strategy.

    Bad names and values raise now, and not at the first draw.
    """
    from hypothesis import strategies as st

    for name in fixed:
        require_choice(f"a field of {cls.__name__}", name, [field.name for field in fields(cls)])
    values = {k: value for k, value in fixed.items() if not isinstance(value, st.SearchStrategy)}
    # The constructor validates the values, and turns lists into tuples.
    validated = cls(**values)
    return fixed | {name: st.just(getattr(validated, name)) for name in values}
