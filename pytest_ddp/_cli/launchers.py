"""Reading the command that would start a job on a cluster."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

_PYTHON = re.compile(r"python[\d.]*")
_VARIABLE = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
#: They change nothing that the audit could see.
_HARMLESS_FLAGS = ("-u", "-B", "-s", "-q")
_OTHER_LAUNCHERS = (
    "accelerate",
    "deepspeed",
    "mpirun",
    "mpiexec",
    "fabric",
    "sbatch",
    "bash",
    "sh",
)
#: A larger launch is scaled down to two nodes, or one, with half as many on each.
_MOST_RANKS = 8


class WrongCall(Exception):
    """The command line cannot be carried out. Its text says why, and what to do."""


@dataclass(frozen=True)
class Launch:
    """A script, and how its command starts it."""

    #: A file, or "-m" and a module; and then its arguments.
    argv: list[str]
    own_ranks: bool = False
    by_srun: bool = False
    #: 0 if the command does not say.
    nodes: int = 0
    ranks_per_node: int = 0
    environ: dict[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return (self.nodes or 1) * (self.ranks_per_node or (1 if self.nodes > 1 else 0))

    def scaled_down(self) -> "Launch":
        """Return a launch that one machine can make dozens of times."""
        if self.size <= _MOST_RANKS:
            return self
        per_node = min(self.ranks_per_node or 1, _MOST_RANKS // 2)
        return replace(self, nodes=min(self.nodes, 2), ranks_per_node=per_node)


def read_command(words: Sequence[str]) -> Launch:
    if not words:
        raise WrongCall("give it a script, as in: pytest-ddp audit train.py --lr 0.1")
    program, rest = Path(words[0]).name, list(words[1:])
    if program == "env" or _VARIABLE.fullmatch(words[0]):
        launch, (name, _, value) = read_command(rest), words[0].partition("=")
        # The audit chooses the GPUs, since it tries other numbers of ranks.
        is_kept = program != "env" and name != "CUDA_VISIBLE_DEVICES"
        return replace(launch, environ={name: value} | launch.environ) if is_kept else launch
    if program == "torchrun":
        return _of_torchrun(rest)
    if program == "srun":
        return _of_srun(rest)
    if _PYTHON.fullmatch(program):
        return _of_python(words[0], rest)
    if program in _OTHER_LAUNCHERS or program.endswith((".sh", ".sbatch", ".slurm")):
        raise WrongCall(
            f"the audit starts the ranks itself, and cannot follow {program}; give it the Python "
            "script with its arguments, alone or after torchrun, srun or python"
        )
    return Launch(list(words))


def _of_python(python: str, words: list[str]) -> Launch:
    folder = Path(python).absolute().parent
    if "/" in python and folder.resolve() != Path(sys.executable).parent.resolve():
        raise WrongCall(
            f"the audit runs a job with its own Python, {sys.executable}, and not with {python}; "
            f"install pytest-ddp there, and run {python} -m pytest_ddp audit"
        )
    while words[:1] and words[0] in _HARMLESS_FLAGS:
        words = words[1:]
    if words[:2] == ["-m", "torch.distributed.run"]:
        return _of_torchrun(words[2:])
    if words[:2] == ["-m", "torch.distributed.launch"]:
        rest = [word for word in words[2:] if word not in ("--use-env", "--use_env")]
        if rest == words[2:]:
            raise WrongCall(
                "torch.distributed.launch gives a script --local-rank, which the audit does not; "
                "let the script read LOCAL_RANK, and use torchrun or --use-env"
            )
        return _of_torchrun(rest)
    if not words or (words[0].startswith("-") and words[0] != "-m"):
        raise WrongCall(f"python must be followed by a script or by -m, got {shlex.join(words)!r}")
    return Launch(words, own_ranks=True)


def _of_torchrun(words: list[str]) -> Launch:
    from torch.distributed.run import get_args_parser

    parser = get_args_parser()
    parser.prog = "pytest-ddp audit torchrun"
    parser.usage = "%(prog)s [torchrun's options] script ..."
    given = parser.parse_args(words)
    if given.no_python:
        raise WrongCall("the audit follows Python scripts only; leave --no-python out")
    per_node = given.nproc_per_node
    per_node = "2" if per_node in ("auto", "gpu", "cpu", "xpu") else per_node
    return Launch(
        ["-m"] * given.module + [given.training_script, *given.training_script_args],
        nodes=_count("--nnodes", given.nnodes.partition(":")[0]),
        ranks_per_node=_count("--nproc-per-node", per_node),
    )


def _of_srun(words: list[str]) -> Launch:
    """srun has a hundred options, so the command is known by its first word."""
    names = (Path(word).name for word in words)
    starts = (
        n for n, w in enumerate(names) if w == "torchrun" or w[-3:] == ".py" or _PYTHON.fullmatch(w)
    )
    if (start := next(starts, None)) is None:
        raise WrongCall(f"srun must be followed by python, torchrun or a script, got {words!r}")
    inner = read_command(words[start:])
    if inner.nodes:
        return inner  # Each of srun's tasks is a torchrun, whose variables the script gets.
    parser = argparse.ArgumentParser("pytest-ddp audit srun", add_help=False, allow_abbrev=False)
    for flags in (("-N", "--nodes"), ("-n", "--ntasks"), ("--ntasks-per-node",)):
        parser.add_argument(*flags)
    given = parser.parse_known_args(words[:start])[0]
    nodes = _count("--nodes", (given.nodes or "1").partition("-")[0])
    per_node = -(-_count("--ntasks", given.ntasks or "1") // nodes)
    per_node = _count("--ntasks-per-node", given.ntasks_per_node or str(per_node))
    return replace(inner, own_ranks=False, by_srun=True, nodes=nodes, ranks_per_node=per_node)


def _count(flag: str, text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise WrongCall(f"{flag} must be a number from 1, got {text!r}")
    return int(text)
