"""Asking a rank's probe to record more than collectives, and to force an order on the ranks.

An `Order` is one such schedule. It has a code, by which a user names it to `--ddp-replay-order`.
"""

import re
from dataclasses import dataclass, field

from pytest_ddp._protocol.encoding import Message

_STOP = r"(\d+)\.([0-9a-f]{8})\.(\d+)"


@dataclass(frozen=True)
class Stop(Message):
    """A file access at which a rank's thread stops, until the controller says `GoOn`."""

    rank: int
    #: As in `FileAccessed`.
    site: str
    occurrence: int
    #: Stop in the middle of the access, and not before it.
    halfway: bool = False


@dataclass(frozen=True)
class Watch(Message):
    """It comes with a request, and holds until the next. File accesses are always recorded."""

    #: If given, only the accesses below it are.
    folder: str = ""
    #: The views that keep each file as it was, before the ranks change it.
    originals: list[str] = field(default_factory=list)
    #: Those of one rank are all of one thread.
    stops: list[Stop] = field(default_factory=list)
    #: The site of the async calls whose results are kept back until they are waited for.
    late_site: str = ""
    #: Optimizer steps are recorded.
    counts_steps: bool = False
    #: With a `folder`, accesses below these are recorded too, but for those below the exceptions.
    more_folders: list[str] = field(default_factory=list)
    exceptions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GoOn(Message):
    """Let the thread go on that has stopped during this request."""

    request_id: int


@dataclass(frozen=True)
class FileOrder:
    """Two ranks stop at their accesses. The first goes on as far as it can, and then the second."""

    first: Stop
    second: Stop

    @property
    def code(self) -> str:
        return "-".join(
            f"{stop.rank}.{stop.site}.{stop.occurrence}" for stop in (self.first, self.second)
        )

    def reversed(self) -> "FileOrder":
        return FileOrder(self.second, self.first)


@dataclass(frozen=True)
class LateResult:
    """The results of the async calls from one site come only when they are waited for."""

    site: str

    @property
    def code(self) -> str:
        return f"late-{self.site}"


@dataclass(frozen=True)
class SeparateInterpreters:
    """Each rank imports for itself. With `same_seed`, all still share one hash seed."""

    same_seed: bool = False

    @property
    def code(self) -> str:
        return "separate" if self.same_seed else "hash"


Order = FileOrder | LateResult | SeparateInterpreters


def parse_order(code: str) -> Order | None:
    """Return the order with this code, or None if it is no code."""
    code = code.strip().lower()
    if code in ("hash", "separate"):
        return SeparateInterpreters(same_seed=code == "separate")
    if found := re.fullmatch(r"late-([0-9a-f]{8})", code):
        return LateResult(found[1])
    if (found := re.fullmatch(f"{_STOP}-{_STOP}", code)) and found[1] != found[4]:
        return FileOrder(*(Stop(int(found[n]), found[n + 1], int(found[n + 2])) for n in (1, 4)))
    return None
