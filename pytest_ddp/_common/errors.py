"""The error that `ddp_group` raises for its ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankFailure:
    """How one rank failed."""

    message: str
    #: The traceback or, after a crash or a timeout, the stack.
    traceback: str = ""
    #: None if the rank raised nothing, or what it raised cannot be pickled.
    exception: BaseException | None = None
    #: The cause and the remedy, if the regression suite knows this error.
    hint: str = ""

    def __str__(self) -> str:
        return self.message


class RankError(Exception):
    """Code that `ddp_group` ran failed on at least one rank.

    `rank` is the rank of the first cause. `failures` has every rank that failed for a reason
    of its own; a rank that only lost its peer is not there.
    """

    def __init__(self, message: str, rank: int, failures: dict[int, RankFailure]) -> None:
        super().__init__(message, rank, failures)
        self.rank = rank
        self.failures = failures

    def __str__(self) -> str:
        return str(self.args[0])


class RankTraceback(Exception):
    """Carries a rank's traceback as text, in the chain of an exception."""


class ReplicasDiffer(AssertionError):
    """What `check_sync` raises, on the rank that ends last. Its text names ranks and a line."""
