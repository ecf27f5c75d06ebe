"""Everything that the controller, the keeper and the ranks say to each other.

A message is JSON. One field named `payload` may hold bytes, which travel beside it.
"""

from dataclasses import dataclass, field
from json import JSONDecoder, JSONEncoder
from typing import Any, ClassVar, Literal

Phase = Literal["setup", "call", "teardown"]
#: "stopped" is a rank that was interrupted because the verdict no longer depended on it.
Status = Literal["passed", "failed", "skipped", "xfailed", "stopped"]


class Message:
    kinds: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.kinds[cls.__name__] = cls


# Controller and keeper.


@dataclass(frozen=True)
class Start(Message):
    """Start a child with the descriptors sent along; without `argv`, by a plain fork."""

    token: str
    argv: list[str] | None
    environ: dict[str, str]
    cwd: str
    fd_count: int


@dataclass(frozen=True)
class Signal(Message):
    token: str
    number: int
    #: Send it only if the child is still there after this many seconds.
    after: float = 0.0


@dataclass(frozen=True)
class ForkServerReady(Message):
    #: Why forked ranks would not work; empty if they do.
    fork_problem: str = ""


@dataclass(frozen=True)
class Started(Message):
    token: str
    pid: int


@dataclass(frozen=True)
class Exited(Message):
    token: str
    code: int


# Between the processes of a launcher. `Start`, `Signal` and `Exited` cross as well.


@dataclass(frozen=True)
class Hello(Message):
    """An agent's first words, once it has collected."""

    token: str
    rank: int
    node: str
    #: A digest of each test file, and the tests in it.
    tests: dict[str, list[str]]
    errors: list[str]
    gpus: list[str]
    nccl: list[int]
    #: Its ranks' arguments for pytest, if they have to collect again.
    args: list[str] | None
    basetemp: str | None
    #: On its loopback; connections to it reach the current test's `wandb_server`.
    relay_port: int
    #: The one by which it reached the controller.
    interface: str = ""


@dataclass(frozen=True)
class Welcome(Message):
    #: A file that an agent sees only if the file system is shared.
    probe: str


@dataclass(frozen=True)
class Ready(Message):
    sees_probe: bool


@dataclass(frozen=True)
class Beat(Message):
    """Says that the sender is alive."""


@dataclass(frozen=True)
class Carry(Message):
    """Bytes for the socket or file of this name at the other end. With none, it has closed."""

    name: str
    payload: bytes = b""


@dataclass(frozen=True)
class Forward(Message):
    """From now on, an agent's `Dial` leads to this port on the controller's loopback."""

    port: int


@dataclass(frozen=True)
class Dial(Message):
    name: str


@dataclass(frozen=True)
class Finish(Message):
    code: int


# Controller to rank.


@dataclass(frozen=True)
class Recollect(Message):
    """What a new interpreter needs to collect the controller's tests."""

    args: list[str]
    #: The test files worth importing, as `file_key` names them.
    files: list[str]
    workerinput: dict[str, Any] | None


@dataclass(frozen=True)
class Join(Message):
    rank: int
    local_rank: int
    world_size: int
    backend: str
    device: str
    init: bool
    check_collectives: bool
    launcher: dict[str, str]
    #: A file's path, or a host and a port.
    store: str | list[Any]
    #: Where `wandb_server` is on this machine, if that is not the controller's.
    relay_port: int
    basetemp: str | None
    coverage: dict[str, Any] | None
    recollect: Recollect | None


@dataclass(frozen=True)
class Setup(Message):
    test: str
    #: Empty if the ranks share no file system.
    shared_tmp: str
    wandb_url: str = ""


@dataclass(frozen=True)
class Call(Message):
    check_sync: bool = False


@dataclass(frozen=True)
class Teardown(Message):
    """Tear down all but the outermost `keep` nodes (session, folders, module, class)."""

    keep: int
    next_test: str | None = None


@dataclass(frozen=True)
class Execute(Message):
    """Call a pickled function, in the surroundings of the test that drives the ranks."""

    test: str
    environ: dict[str, str]
    cwd: str
    sys_path: list[str]
    check_sync: bool
    payload: bytes = b""


@dataclass(frozen=True)
class Exit(Message):
    pass


@dataclass(frozen=True)
class Interrupt(Message):
    """Cut the connections to all peers, and interrupt request number `step` if it still runs."""

    step: int


# Rank to controller.


@dataclass(frozen=True)
class XfailMark(Message):
    reason: str
    strict: bool
    #: Whether it expects certain exceptions only.
    selective: bool = False


@dataclass(frozen=True)
class RankWarning(Message):
    text: str
    #: Module and name of its class, then of each base class.
    classes: list[list[str]]
    path: str
    line: int


@dataclass(frozen=True)
class Failing(Message):
    """The step raised, and its outcome is being written."""


@dataclass(frozen=True)
class Outcome(Message):
    """How one step ended on one rank. The controller writes it for a rank that cannot."""

    rank: int
    status: Status
    summary: str = ""
    path: str = ""
    line: int = 0
    #: Plain text, or pytest's serialized traceback.
    details: str | dict[str, Any] = ""
    exception_name: str = ""
    hint: str = ""
    at: float = 0.0
    #: The failure is a broken connection to another rank.
    peer_lost: bool = False
    #: The process is gone, or was out of time.
    fatal: bool = False
    xfail: XfailMark | None = None
    #: The failure is one that `xfail` expects.
    expected: bool = False
    #: Equal on all ranks, and not None, if the group can take another test.
    health: str | None = None
    #: Report sections other than output, as pairs of key and text.
    sections: list[list[str]] = field(default_factory=list)
    properties: list[list[Any]] = field(default_factory=list)
    warnings: list[RankWarning] = field(default_factory=list)
    payload: bytes = b""


@dataclass(frozen=True)
class Subtest(Message):
    context: dict[str, Any]
    outcome: Outcome


# Hypothesis in lockstep. A rank that reaches a property pauses its test and runs examples.


@dataclass(frozen=True)
class Property(Message):
    """Sent before the outcome of a step that ended at a `@given` function."""

    name: str
    #: For each `@example`, whether it is expected to fail.
    explicit: list[bool]
    settings: dict[str, Any]
    seed: int | str | None


@dataclass(frozen=True)
class Example(Message):
    """Run the `@example` of this number, or else one whose choices the controller makes."""

    explicit: int | None = None


@dataclass(frozen=True)
class Draw(Message):
    """A rank needs its choice number `position`."""

    position: int
    #: The spans since its last choice: a label opens one, and a bool (discard) closes one.
    spans: list[int]
    question: str


@dataclass(frozen=True)
class Choices(Message):
    """From that position on, each question's checksum and answer. Empty if the example is over."""

    made: list[list[Any]]


@dataclass(frozen=True)
class Remark(Message):
    """A line of the example's description. It goes out at once, so that a crash loses none."""

    text: str


@dataclass(frozen=True)
class Drawn(Message):
    """What is left to say at the end of an example."""

    position: int
    spans: list[int]
    targets: dict[str, float]
    events: dict[str, Any]


@dataclass(frozen=True)
class Leave(Message):
    """Destroy the process groups, whose connections were cut. Fails if the test still holds one."""


@dataclass(frozen=True)
class Rejoin(Message):
    pass


@dataclass(frozen=True)
class Resume(Message):
    """Go on with the test after its property; with `abandon`, only unwind it."""

    abandon: bool = False


def _flatten(value: object) -> object:
    if not isinstance(value, Message):
        return str(value)
    fields = {**vars(value), "__message__": type(value).__name__}
    fields.pop("payload", None)
    return fields


def _revive(fields: dict[str, Any]) -> object:
    kind = fields.pop("__message__", None)
    return fields if kind is None else Message.kinds[kind](**fields)


# Bound once, since a test may have patched the json module while its phases are reported.
_encode = JSONEncoder(default=_flatten, separators=(",", ":"), skipkeys=True).encode
_decode = JSONDecoder(object_hook=_revive).decode


def encode(message: Message) -> tuple[bytes, bytes]:
    return _encode(message).encode(), getattr(message, "payload", b"")


def decode(header: bytes, payload: bytes = b"") -> Message:
    message: Message = _decode(header.decode())
    if payload:
        object.__setattr__(message, "payload", payload)
    return message
