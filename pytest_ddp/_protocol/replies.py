"""What a rank says to the controller. Its last word on each request is a `RankOutcome`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_ddp._protocol.encoding import Message

Phase = Literal["setup", "call", "teardown"]
#: "stopped" is a rank that was interrupted because the verdict no longer depended on it.
Status = Literal["passed", "failed", "skipped", "xfailed", "stopped"]
#: What an outcome stands for, where that is not an exception of the user's:
#:   crash      the process is gone
#:   timeout    it ran out of time
#:   diagnosis  a fault of the ranks together, whose text names the ranks itself
#:   exit       it called `pytest.exit`
#:   rejected   `assume` turned the example down
#:   expected   the `@example` failed as its `xfail` expects
Origin = Literal["", "crash", "timeout", "diagnosis", "exit", "rejected", "expected"]
#: What a `Notice` tells:
#:   compared   the check has compared ranks with each other
#:   idle       it had nothing to compare, for the reason in the text
#:   off        the feature has turned itself off
#:   unchecked  an `assert_*` function compared nothing, in a function or a script
#:   alone      the check had training to compare, but only one rank
#:   remark     how the check came to its verdict
#:   bug        the plugin has raised an error of its own
NoticeKind = Literal["compared", "idle", "off", "unchecked", "alone", "remark", "bug"]
#: What a rank says, after its own name, of a test that it cannot find.
NOT_COLLECTED = (
    "collected the tests again and did not find this one. Test ids must be the same in every "
    "process: give parameters that are random, or come from a set, fixed ids"
)


@dataclass(frozen=True)
class XfailMark(Message):
    """The xfail marker that applies to a test on this rank."""

    reason: str
    strict: bool
    #: Whether it expects certain exceptions only.
    selective: bool = False
    #: Whether it expects what `pytest.fail` raises.
    covers_pytest_fail: bool = True
    #: Whether it expects an AssertionError, for which a rule's finding stands.
    covers_assertion: bool = True


@dataclass(frozen=True)
class RankWarning(Message):
    """A warning that was issued in the rank."""

    text: str
    #: Module and name of its class, then of each base class.
    classes: list[list[str]]
    path: str
    line: int

    @classmethod
    def of_plugin(cls, text: str) -> "RankWarning":
        return cls(text, [["pytest", "PytestWarning"]], __file__, 1)


@dataclass(frozen=True)
class Notice(Message):
    """Something about a check or a feature, which the controller judges as the test ends."""

    kind: NoticeKind
    #: The marker argument that it is about, if any.
    setting: str
    text: str


@dataclass(frozen=True)
class Failing(Message):
    """The user's code has raised, and its outcome is being written, which may take long."""


@dataclass(frozen=True)
class RankOutcome(Message):
    """How one request ended on one rank. The controller writes it for a rank that cannot."""

    rank: int
    status: Status
    summary: str = ""
    path: str = ""
    line: int = 0
    #: Plain text, or pytest's serialized traceback.
    details: str | dict[str, Any] = ""
    exception_name: str = ""
    origin: Origin = ""
    hint: str = ""
    #: When it failed, in seconds since the epoch.
    at: float = 0.0
    #: The failure is a broken connection to another rank.
    peer_lost: bool = False
    #: There is no exception to show: the process is gone, was out of time, or was diagnosed.
    fatal: bool = False
    xfail: XfailMark | None = None
    #: The failure is one that `xfail` expects.
    expected: bool = False
    #: Equal on all ranks, and not None, if they can take another test.
    health: str | None = None
    #: Report sections other than output, as pairs of key and text.
    sections: list[list[str]] = field(default_factory=list)
    properties: list[list[Any]] = field(default_factory=list)
    suite_properties: list[list[str]] = field(default_factory=list)
    warnings: list[RankWarning] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    #: After the setup in a rank that collected for itself, a description of each parameter.
    parameters: dict[str, str] = field(default_factory=dict)
    #: For a diagnosis, the rank and the serial of each call that it is about.
    calls: list[list[int]] = field(default_factory=list)
    #: The request that it answers.
    request_id: int | None = None
    payload: bytes = b""


@dataclass(frozen=True)
class Subtest(Message):
    """A subtest has ended."""

    context: dict[str, Any]
    outcome: RankOutcome


@dataclass(frozen=True)
class PropertyReached(Message):
    """The test has called a `@given` function, and pauses there to run examples."""

    name: str
    #: For each `@example`, whether it is expected to fail.
    explicit: list[bool]
    settings: dict[str, Any]
    seed: int | str | None


@dataclass(frozen=True)
class ChoiceWanted(Message):
    """A rank needs its choice number `position` of the example."""

    position: int
    #: The spans since its last choice: a label opens one, and a bool (discard) closes one.
    spans: list[int]
    question: str


@dataclass(frozen=True)
class ExampleLine(Message):
    """A line of the example's description. It goes out at once, so that a crash loses none."""

    text: str


@dataclass(frozen=True)
class ExampleEnded(Message):
    """What the engine still has to learn at the end of an example."""

    position: int
    spans: list[int]
    targets: dict[str, float]
    events: dict[str, Any]
