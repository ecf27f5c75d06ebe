"""`Job`, which says how to start a user's training, and the checks of its arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from pathlib import Path

from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.unpatched import os
from pytest_ddp._pytest.placeholders import CHECKPOINT
from pytest_ddp._run.script_spec import Script


@dataclass(frozen=True)
class Job:
    """A whole training job, for `ddp_group.record` and for the checks that run one many times."""

    #: A function that each rank calls with a folder, or a script and its arguments. In those,
    #: "{folder}" stands for the folder, "{world_size}" for the number of ranks, and
    #: "{8/world_size}" for one rank's share of 8.
    command: Callable[[Path], object] | Sequence[object]
    _: KW_ONLY
    #: A script's working folder, and the variables that it gets besides the test's.
    cwd: str | PathLike[str] | None = None
    environ: Mapping[str, object] | None = None
    #: End the job after this optimizer step, counted from its first start.
    steps: int | None = None
    #: A pattern for the files or the folders that a script saves, such as "runs/step-*.pt".
    checkpoint: str | PathLike[str] | None = None
    #: The arguments that only a restart gets, once the pattern matches. In them, "{checkpoint}"
    #: stands for the newest match.
    resume: Sequence[object] | None = None
    #: Start the script once, and follow it into the ranks that it starts.
    own_ranks: bool = False

    def __post_init__(self) -> None:
        __tracebackhide__ = True
        if not isinstance(self.own_ranks, bool):
            raise TypeError(f"own_ranks must be True or False, got {self.own_ranks!r}")
        if self.steps is not None:
            require_count("steps", self.steps)
        for name, example in ("cwd", "'src'"), ("checkpoint", "'runs/step-*.pt'"):
            value = getattr(self, name)
            if not isinstance(value, str | PathLike | None) or (name, value) == ("checkpoint", ""):
                raise TypeError(f"{name} must be a path, such as {example}, got {value!r}")
        if not isinstance(self.environ, Mapping | None):
            raise TypeError(f"environ must map names to values, got {self.environ!r}")
        if not (self.resume is None or is_argument_list(self.resume)):
            raise TypeError(
                "resume must be a list of arguments, such as ['--resume', '{checkpoint}'], got "
                f"{self.resume!r}"
            )
        for name in ("cwd", "environ", "checkpoint", "resume", "own_ranks"):
            if callable(self.command) and getattr(self, name):
                raise ValueError(
                    f"Job takes {name}= for a script, got {self.command!r}; give it a list with a "
                    "script and its arguments, or leave that out"
                )
        self._check_placeholders()

    def _check_placeholders(self) -> None:
        __tracebackhide__ = True
        arguments = self.command if isinstance(self.command, Sequence) else ()
        for text in filter(
            CHECKPOINT.search, map(str, [*arguments, *(self.environ or {}).values()])
        ):
            raise ValueError(
                f"a job's first start has no checkpoint to put in {text!r}; move that to resume="
            )
        if not self.checkpoint and any(map(CHECKPOINT.search, map(str, self.resume or ()))):
            raise ValueError(
                f"resume={self.resume!r} needs a pattern by which to find the checkpoint; add, for "
                "example, checkpoint='runs/step-*.pt'"
            )


#: A command alone also serves as a job.
AnyJob = Job | Callable[[Path], object] | Sequence[object]


def is_argument_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def named_script(caller: str, job: Job) -> Script:
    """Check the arguments of `run_script`, or a job's list, and return the script they name."""
    __tracebackhide__ = True
    assert not callable(job.command)
    path, *args = map(str, job.command)
    folder = os.path.abspath(os.curdir if job.cwd is None else job.cwd)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"{caller} found no folder at cwd={folder!r}")
    target = path if path == "-m" else os.path.normpath(os.path.join(folder, path))
    if path != "-m" and not os.path.isfile(target):
        raise FileNotFoundError(
            f"{caller} found no script at {path!r}; a relative path starts from {folder!r}"
        )
    if path == "-m" and not (args and all(map(str.isidentifier, args[0].split(".")))):
        raise ValueError(
            f"{caller} takes a module's name after '-m', got {tuple(args[:1])!r}; write, for "
            "example, '-m', 'package.train'"
        )
    environ = {name: str(value) for name, value in (job.environ or {}).items()}
    return Script([target, *args], environ, folder, job.own_ranks, typed_path=path)
