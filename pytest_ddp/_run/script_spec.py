"""A script, how it is to be run, and how each of its processes has ended."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._config.settings import DEFAULT_TIMEOUT, Settings
from pytest_ddp._process.client import RankProcess
from pytest_ddp._process.script_sources import ScriptSources
from pytest_ddp._protocol.debugging import DebuggerOptions
from pytest_ddp._protocol.jobs import JobPlan
from pytest_ddp._protocol.verdict import Verdict
from pytest_ddp._run.steering import Steering
from pytest_ddp._run.supervisor import Onlookers

#: Under `--pdb`, it is told of the first failure while the processes are still there.
OnFailure = Callable[[Sequence[RankProcess], Verdict], None]


@dataclass(frozen=True)
class ScriptResult:
    """How one process of `ddp_group.run_script` ended."""

    rank: int
    #: Negative for a signal: -15 if it was terminated because another process failed.
    returncode: int
    stdout: str
    stderr: str
    #: With `max_restarts`, how this rank ended in each earlier attempt. The oldest is first.
    earlier: tuple["ScriptResult", ...] = ()

    @property
    def restarts(self) -> int:
        """How many times the ranks were started again."""
        return len(self.earlier)


@dataclass(frozen=True)
class Script:
    """A script as a user names it."""

    #: A file or `-m` and a module, and then the script's arguments.
    argv: list[str]
    #: The variables to add, and the working folder.
    environ: Mapping[str, str]
    cwd: str
    #: It is started once, and starts its ranks itself. Such a script is for `own_ranks.run`.
    own_ranks: bool = False
    #: The file as the user wrote it, for `sys.argv[0]`, where `argv` has its whole path.
    typed_path: str = ""
    #: What torchrun tells it of its restarts. `restarts.run` makes them.
    max_restarts: int = 0
    restart_count: int = 0


@dataclass(frozen=True)
class RunSpec:
    """How to run a script, and who looks on."""

    #: The world size, the checks and rules, the faults to inject and the sandbox.
    settings: Settings
    seconds: float = DEFAULT_TIMEOUT
    #: The GPUs that the caller has leased; with none, the script runs on the CPU.
    gpus: Sequence[str] = ()
    #: The variables that it inherits. By default this process's, less the user's W&B account.
    environ: Mapping[str, str] | None = None
    steering: Steering | None = None
    #: What a check of a whole job asks of the ranks.
    plan: JobPlan | None = None
    #: Servers that are kept between runs, so that later ones start sooner.
    sources: ScriptSources | None = None
    may_fork: bool = False
    #: The name under which coverage is measured, and coverage's settings.
    name: str = ""
    coverage: dict[str, Any] | None = None
    onlookers: Onlookers = field(default_factory=Onlookers)
    debugger: DebuggerOptions = field(default_factory=DebuggerOptions)
    on_failure: OnFailure | None = None
    #: What a timer of the caller's raises in the wait. That counts as running out of time.
    alarms: tuple[type[BaseException], ...] = ()
