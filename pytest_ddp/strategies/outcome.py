"""What a drawn value says will happen."""

from dataclasses import dataclass

from pytest_ddp.strategies.support.description import Kind


@dataclass(frozen=True)
class Outcome:
    """What torch does with a value, why, and what to do about it."""

    kind: Kind
    cause: str = ""
    remedy: str = ""
    #: If the kind is "error": the exception's type, and a piece of its text.
    error: type[BaseException] | None = None
    message: str = ""

    def __str__(self) -> str:
        what = self.error.__name__ if self.error else self.kind
        return f"{what}: {self.cause}; {self.remedy}" if self.cause else what

    def matches(self, error: BaseException) -> bool:
        """Whether `error` is the predicted one."""
        return isinstance(error, self.error or ()) and self.message in str(error)


CORRECT = Outcome("correct")
