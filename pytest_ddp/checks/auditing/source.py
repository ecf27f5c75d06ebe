"""What the source of a job tells: the options that it declares, and where it gives up on purpose.

All of it is only a lead. The audit tries each guess on the job, and goes by what it observes.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ddp._common.modules import parse_file
from pytest_ddp._common.stacks import is_users
from pytest_ddp._protocol.replies import RankOutcome

#: A job that only logs its job id has no use for srun.
_SLURM_RANKS = frozenset(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"))
_FRAME = re.compile(r'File "(.*)", line (\d+), in ')
#: How an error that is raised on purpose speaks of the launch; and how a script's condition does.
_OF_THE_LAUNCH = re.compile(
    r"world|divi[sd]|multiple of|\beven\b|power of|gpus|devices|nodes?\b|ranks|processes|nproc"
    r"|mesh|torchrun",
    re.IGNORECASE,
)
#: Neither a text that is formatted with %, nor a tensor's size() beside another's.
_TESTS_A_SIZE = re.compile(
    r"[\w)\]] % |size\w* (==|!=|<|>|in |not in )|size\(\) [=!<>]+ \d|device_count"
)
_TAKES_NO_VALUE = re.compile(r"store_(true|false|const)|\bcount\b|BooleanOptional")


class Option(NamedTuple):
    """An option that a script declares to argparse or to click."""

    flag: str
    #: None unless it is a literal.
    default: Any = None
    takes_value: bool = True
    #: Its help, its choices, and the words that the script compares it with.
    text: str = ""
    #: Its other flags.
    aliases: tuple[str, ...] = ()


class Source:
    """The project's files that a job has run."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(dict.fromkeys(paths))

    @cached_property
    def options(self) -> list[Option]:
        calls = (node for node in self._nodes() if isinstance(node, ast.Call))
        options = {option.flag: option for option in map(_declared_by, calls) if option}
        for flag, word in filter(None, map(_compared_in, self._nodes())):
            for name in {flag, flag.replace("_", "-")} & options.keys():
                options[name] = options[name]._replace(text=f"{options[name].text} {word!r}")
        return list(options.values())

    @cached_property
    def reads_slurm(self) -> bool:
        """A variable that is only a fallback is not read under torchrun, so no run shows it."""
        return any(isinstance(n, ast.Constant) and n.value in _SLURM_RANKS for n in self._nodes())

    def find(self, name: str) -> str:
        """Return the path of the one file that has this name, or else ""."""
        found = [path for path in self.paths if Path(path).name == name]
        return found[0] if len(found) == 1 else ""

    def _nodes(self) -> Iterator[ast.AST]:
        return (node for path in self.paths for node in ast.walk(_parsed(path)))


def is_refusal(outcome: RankOutcome) -> bool:
    """Say whether a rank has exited on purpose, or raised on purpose about how it is launched."""
    frames = _FRAME.findall(str(outcome.details))
    if outcome.origin in ("diagnosis", "timeout") or "died of" in outcome.summary:
        return False
    if not frames:
        return True
    path, line = frames[-1]
    statement = _raising_statement(path, int(line))
    if statement and is_users(path):
        return bool(_OF_THE_LAUNCH.search(statement) or _TESTS_A_SIZE.search(statement))
    return bool(statement and _OF_THE_LAUNCH.search(outcome.summary))


def _raising_statement(path: str, line: int) -> str:
    """Return the `raise` or the `assert` on this line, after the condition that it stands under."""
    for parent in ast.walk(_parsed(path)):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Raise | ast.Assert) and _holds(node, line):
                condition = ast.unparse(parent.test) if isinstance(parent, ast.If) else ""
                return f"{condition} {ast.unparse(node)}"
    return ""


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _parsed(path: str) -> ast.AST:
    return parse_file(path) or ast.Module([], [])


def _compared_in(node: ast.AST) -> tuple[str, str] | None:
    """Return the flag and the word of a comparison such as `args.resume == "latest"`."""
    match node:
        case ast.Compare(ast.Attribute(attr=name), _, [ast.Constant(str(word))]):
            return f"--{name}", word
    return None


def _declared_by(call: ast.Call) -> Option | None:
    if getattr(call.func, "attr", getattr(call.func, "id", "")) not in ("add_argument", "option"):
        return None
    words = [w for w in map(_literal, call.args) if isinstance(w, str) and w[:1] == "-"]
    # click declares a switch with its opposite as "--resume/--no-resume".
    flags = sorted((word.partition("/")[0].strip() for word in words), key=len, reverse=True)
    if not flags:
        return None
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    is_switch = (
        _literal(given.get("is_flag"))
        or any("/" in word for word in words)
        or ("action" in given and _TAKES_NO_VALUE.search(ast.unparse(given["action"])))
    )
    return Option(
        flags[0],
        _literal(given.get("default")),
        not is_switch,
        " ".join(ast.unparse(given[name]) for name in ("help", "choices") if name in given),
        tuple(flags[1:]),
    )


def _literal(node: ast.expr | None) -> Any:
    try:
        return node and ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
