"""Asking a rank's observer to record more than its collectives, and to step in."""

from dataclasses import dataclass, field

from pytest_ddp._protocol.encoding import Message


@dataclass(frozen=True)
class Stop(Message):
    """A file access at which a rank's thread stops, until the controller says `GoOn`."""

    rank: int
    #: As in `FileAccessed`.
    site: str
    occurrence: int
    #: Stop in the middle of the access, and not before it. The thread cannot go on from there.
    halfway: bool = False


@dataclass(frozen=True)
class Watch(Message):
    """It comes with a request, and holds for that step. File accesses are always recorded."""

    #: If given, only the accesses below it are.
    folder: str = ""
    #: The views that keep each file as it was, before the ranks change it.
    originals: list[str] = field(default_factory=list)
    #: At most one for each rank.
    stops: list[Stop] = field(default_factory=list)
    #: The site of the async calls whose results are kept back until they are waited for.
    late_site: str = ""
    #: Optimizer steps are recorded. The next two fields need that.
    counts_steps: bool = False
    #: If given, each rank leaves its weights in this folder.
    weights_folder: str = ""
    #: For each rank, the optimizer step at whose end it gets SIGTERM.
    sigterm_steps: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class GoOn(Message):
    """Let the thread go on that has stopped during this request."""

    request_id: int
