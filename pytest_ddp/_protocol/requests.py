"""What the controller says to a rank.

A rank answers each `Request` with one `RankOutcome` that bears the request's id.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._protocol.debugging import DebuggerOptions
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.jobs import JobPlan, JobStart
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._protocol.watch import Watch


@dataclass(frozen=True)
class Request(Message):
    """Base of the messages that a rank must answer."""

    #: Counts the requests of a group of ranks, from 0 for its `Join`. All ranks get the same.
    id: int = field(default=0, kw_only=True)
    watch: Watch | None = field(default=None, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class RunUsersCode(Request):
    """Base of the requests that begin the user's code. `Settings.instruct` fills its fields in."""

    #: As `Settings.checks` gives them. For a check of a whole job, "job" has its plan.
    checks: Mapping[str, Sequence[str | JobPlan]] = field(default_factory=dict)
    #: The kind, the step and the rank of each fault to inject.
    faults: list[list[Any]] = field(default_factory=list)
    accept: list[str] = field(default_factory=list)
    seed: str = "rank"
    job: JobStart | None = None


@dataclass(frozen=True)
class CollectionStart(Message):
    """How things stood for the controller's collection, if that has read a launcher's variable."""

    #: The variables that it changed, perhaps by what it read, with their earlier values.
    variables: dict[str, str | None]
    seeds: dict[str, Any]
    #: What it found, as `tests_by_function` lists it.
    tests: dict[str, list[str]]
    #: It has asked for GPUs, and found real or virtual ones.
    has_seen_gpus: bool


@dataclass(frozen=True)
class Recollect(Message):
    """What a new interpreter needs to collect the controller's tests."""

    args: list[str]
    #: The test files worth importing, as `file_key` names them.
    files: list[str]
    workerinput: dict[str, Any] | None
    #: Values for `config.option` that the arguments do not decide.
    options: dict[str, Any]
    start: CollectionStart | None = None


@dataclass(frozen=True)
class Join(Request):
    """Become this rank, and connect to the others."""

    rank: int
    local_rank: int
    world_size: int
    backend: str
    device: str
    init: bool
    check_collectives: bool
    #: The variables that a launcher would have set.
    variables: dict[str, str]
    #: Where the ranks meet: a file's path, or a Unix socket's path and the name of a store.
    store: str | list[Any]
    #: Where `wandb_server` is on this machine, if that is not the controller's.
    relay_port: int
    basetemp: str | None
    coverage: dict[str, Any] | None
    recollect: Recollect | None
    debugger: DebuggerOptions
    sandbox: Sandbox | None = None
    #: For a test that may reach the user's W&B account, what gives the rank their variables back.
    wandb_variables: dict[str, str | None] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Setup(RunUsersCode):
    """Set up the fixtures of the test that `item_key` names so."""

    test: str
    #: Empty if the ranks share no file system.
    shared_tmp: str
    wandb_url: str = ""


@dataclass(frozen=True)
class RunBody(RunUsersCode):
    """Run the body of the test that was set up."""


@dataclass(frozen=True)
class Teardown(Request):
    """Tear down all but the outermost `keep` nodes (session, folders, module, class)."""

    keep: int
    next_test: str | None = None


@dataclass(frozen=True)
class RunFunction(RunUsersCode):
    """Call a pickled function, in the surroundings of the test that drives the ranks."""

    test: str
    environ: dict[str, str]
    cwd: str
    sys_path: list[str]
    payload: bytes = b""


@dataclass(frozen=True)
class RunScript(RunUsersCode):
    """The only request to a script's process. Its answer comes as the process begins to exit."""

    test: str
    #: A file or `-m` and a module, and then the script's arguments.
    argv: list[str]
    world_size: int
    check_collectives: bool
    coverage: dict[str, Any] | None
    debugger: DebuggerOptions
    sandbox: Sandbox | None
    #: The file through which the script's processes find each other.
    store: str
    rank: int
    #: If the script starts its own ranks, the folder by which they reach the controller.
    desk: str = ""
    #: It is to say which libraries it has imported, for the sake of later launches.
    records_imports: bool = False
    #: `sys.argv[0]`, if the user wrote the file's path otherwise than `argv` has it.
    typed_path: str = ""

    @property
    def strays_file(self) -> str:
        """A process makes it if the script starts ranks of its own, and was not meant to."""
        return f"{self.store}-strays"


@dataclass(frozen=True)
class RunExample(Request):
    """At a property, run the `@example` of this number, or else one that the controller draws."""

    explicit: int | None = None


@dataclass(frozen=True)
class Disconnect(Request):
    """At a property, destroy the process groups. It fails if the test still holds one."""


@dataclass(frozen=True)
class Reconnect(Request):
    """After a `Disconnect`, make the default group anew."""


@dataclass(frozen=True)
class Resume(Request):
    """Go on with the test after its property; with `abandon`, only unwind it."""

    abandon: bool = False


@dataclass(frozen=True)
class Exit(Request):
    """End the process."""

    #: The rank's tests were sound, so it looks for errors that they left behind, and answers.
    is_judged: bool = False
    #: The seconds that it then waits for threads and processes. A second `Exit` hurries it.
    patience: float = 0.0


@dataclass(frozen=True)
class Interrupt(Message):
    """Cut the connections to all peers, and stop working on this request if it is not answered."""

    request_id: int


@dataclass(frozen=True)
class AbortQueues(Message):
    """Abort any NCCL communicators, whose calls wait on a peer's memory and not on a socket."""

    request_id: int
    #: If there are any, the rank may go on with the communicators that need none of these ranks.
    gone: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Choices(Message):
    """The answer to a `ChoiceWanted`."""

    #: From the asked position on, each question's checksum and answer. Empty at the end.
    made: list[list[Any]]
