"""Reading from the program's source which loops and conditions set two ranks' stacks apart."""

import ast
import linecache
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from pytest_ddp._common.stacks import Frame

#: A condition that singles a rank out. `local_rank != -1`, which asks for a launcher, does not.
_ON_THE_RANK = re.compile(
    r"rank\w*(\(\))?( ?(==|!=|>) ?\d|$)|is_(main|master|\w*zero)|(main|master)_process", re.I
)
#: One that only asks whether the job is distributed, and so holds on all ranks.
_ON_THE_JOB = re.compile(r"[\w.]*(distributed|initialized|available|world_size)(\(\))?( > 1)?")
_EXITS = ast.While, ast.Break, ast.Continue, ast.Return

Stack = tuple[Frame, ...]


class _Block(NamedTuple):
    """The lines of a loop, or those that run only on a condition."""

    lines: range
    #: Empty for a loop.
    condition: str = ""
    #: It is a loop that can skip an item, or end before its items do.
    has_exit: bool = False


def conditions_met(own: Stack, peer: Stack) -> list[str]:
    """Return the conditions that `own` had to meet to reach its call, and `peer` did not."""
    terms = (term for block in _blocks_apart(own, peer) for term in block.condition.split(" and "))
    return [term for term in terms if term and not _ON_THE_JOB.fullmatch(term)]


def rank_condition(own: Stack, peer: Stack) -> str | None:
    return next(filter(_ON_THE_RANK.search, conditions_met(own, peer)), None)


def loops_left(own: Stack, peer: Stack) -> list[_Block]:
    """Return the loops that `peer` is in, and `own` is not."""
    return [block for block in _blocks_apart(peer, own) if not block.condition]


def _blocks_apart(inside: Stack, outside: Stack) -> Iterator[_Block]:
    """Yield the blocks that hold a line of one stack, and no line of the other.

    torch's own code and the inside of a model are left out: they are not the training loop.
    """
    for frame in takewhile(lambda frame: frame.function != "forward", inside):
        if "/torch/" not in frame.path and frame not in outside:
            others = [other.line for other in outside if other.path == frame.path]
            linecache.checkcache(frame.path)
            for block in _blocks_in("".join(linecache.getlines(frame.path))):
                if frame.line in block.lines and not any(line in block.lines for line in others):
                    yield block


@lru_cache(maxsize=16)
def _blocks_in(source: str) -> list[_Block]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The ranks have shown them.
            return list(_blocks_under(ast.parse(source), 0, 0))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _blocks_under(node: ast.AST, function_end: int, loop_end: int) -> Iterator[_Block]:
    """An `if` that ends in `return` or `continue` also decides on the lines that it may skip."""
    end = (getattr(node, "end_lineno", None) or 0) + 1
    if isinstance(node, ast.FunctionDef):
        function_end = end
    elif isinstance(node, ast.For | ast.While):
        loop_end = end
        has_exit = any(isinstance(part, _EXITS) for part in ast.walk(node))
        yield _Block(range(node.lineno, end), has_exit=has_exit)
    elif isinstance(node, ast.If):
        ends = {ast.Return: function_end, ast.Continue: loop_end}
        last = next((line for kind, line in ends.items() if isinstance(node.body[-1], kind)), end)
        yield _Block(range(node.body[0].lineno, last), ast.unparse(node.test))
    elif isinstance(node, ast.ExceptHandler | ast.match_case):
        lines = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
        yield _Block(lines, "this branch is taken")
    elif isinstance(node, ast.Expr) and isinstance(choice := node.value, ast.BoolOp | ast.IfExp):
        test = choice.test if isinstance(choice, ast.IfExp) else choice.values[0]
        yield _Block(range(node.lineno, end), ast.unparse(test))
    for child in ast.iter_child_nodes(node):
        yield from _blocks_under(child, function_end, loop_end)
