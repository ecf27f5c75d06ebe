"""Faults that a test has asked for."""

from dataclasses import dataclass

ROUTES = ("graphql", "file_stream", "upload")


@dataclass
class Fault:
    route: str
    #: How many more requests it hits; None for all.
    times: int | None
    rank: int | None = None
    #: The name of a GraphQL operation.
    operation: str | None = None
    status: int | None = None
    delay: float = 0.0
    disconnect: bool = False
    #: Carry the request out, and lose only the reply.
    after: bool = False

    @property
    def blocks(self) -> bool:
        return self.status is not None or (self.disconnect and not self.after)

    def hits(self, route: str, rank: int | None, operation: str) -> bool:
        return (
            self.times != 0
            and self.route == route
            and self.rank in (None, rank)
            and self.operation in (None, operation)
        )


def take(faults: list[Fault], route: str, rank: int | None, operation: str) -> Fault | None:
    """The oldest fault that applies, counted as used once."""
    fault = next((f for f in faults if f.hits(route, rank, operation)), None)
    if fault is not None and fault.times is not None:
        fault.times -= 1
    return fault
