"""The prediction that a drawn value makes about what torch will do with it."""

from dataclasses import dataclass
from typing import Literal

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
        """Tell whether `error` is the predicted exception."""
        if self.error is None:
            return False
        return isinstance(error, self.error) and self.message in str(error)


CORRECT = Outcome("correct")
