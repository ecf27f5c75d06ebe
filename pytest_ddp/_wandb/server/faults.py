"""A test injects faults through `WandbServer`; this module matches them to requests."""

from dataclasses import dataclass

ROUTES = ("graphql", "file_stream", "upload")


@dataclass
class Fault:
    """A rule that makes some requests fail, wait, or lose their connection."""

    route: str
    #: How many more requests the fault hits; None for all of them.
    times: int | None
    #: If set, only the requests of this rank are hit.
    rank: int | None = None
    #: If set, only the GraphQL operation of this name is hit.
    operation: str | None = None
    status: int | None = None
    delay: float = 0.0
    disconnect: bool = False
    #: With `disconnect`, the request is carried out and only its reply is lost.
    after: bool = False

    @property
    def blocks_request(self) -> bool:
        """Whether a request that this fault hits is kept from taking effect."""
        return self.status is not None or (self.disconnect and not self.after)

    def hits(self, route: str, rank: int | None, operation: str) -> bool:
        return (
            self.times != 0
            and self.route == route
            and self.rank in (None, rank)
            and self.operation in (None, operation)
        )


def take_matching(
    faults: list[Fault], route: str, rank: int | None, operation: str
) -> Fault | None:
    """Return the oldest fault that hits a request, and count it as used once."""
    fault = next((f for f in faults if f.hits(route, rank, operation)), None)
    if fault is not None and fault.times is not None:
        fault.times -= 1
    return fault
