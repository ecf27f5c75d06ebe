"""`assert_resolves_rank` checks a function that reads the global rank from the environment.

No process is started. The function is called here, once for each process of each launch, with
`os.environ` set to what that process would have.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import NamedTuple

from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.environment import replace_environ, without_launcher
from pytest_ddp._common.text import first_line, table
from pytest_ddp.strategies.launch_variables import LAUNCHERS, all_placements, select_launchers
from pytest_ddp.strategies.launchers import RankEnvironment, launch_variants
from pytest_ddp.trace.finding import Finding, LikelyCause, raise_unless_accepted

#: Every placement of up to this many ranks is tried. That is enough for the uneven and cyclic ones
#: to tell the global rank from every other number in the environment.
_MAX_WORLD_SIZE = 5
#: These have ranks of two digits, to catch code that compares or slices the text of a variable.
_LARGE_PLACEMENTS = ((12,), (6, 6), (1,) * 12)
#: The report shows the variables whose names end in one of these.
_RANK_SUFFIXES = ("RANK", "PROCID", "LOCALID", "NODEID")


class _Counterexample(NamedTuple):
    """A launch in which the function did not return the global rank in every process."""

    launch: RankEnvironment
    #: What the function returned or raised in each process.
    answers: list[object]


def assert_resolves_rank(
    fn: Callable[[], object],
    launchers: str | Iterable[str] | None = None,
    *,
    max_nodes: int | None = None,
) -> None:
    """Fail unless `fn()`, which reads `os.environ`, returns the global rank in every process.

    By default it tries every launch whose variables determine the rank. Launchers that are named in
    `launchers` are tried on all placements of ranks. `fn` is called in this process, many times.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"assert_resolves_rank takes a function, got {fn!r}; pass it uncalled")
    if max_nodes is not None:
        require_count("max_nodes", max_nodes)
    counterexamples = []
    original = dict(os.environ)
    try:
        for name in select_launchers(launchers):
            launches = _launches(name, max_nodes, only_determined=launchers is None)
            if found := _first_counterexample(fn, launches, without_launcher(original)):
                counterexamples.append(found)
    finally:
        replace_environ(original)
    if counterexamples:
        errors = (a for a in counterexamples[0].answers if isinstance(a, BaseException))
        finding = _report(getattr(fn, "__name__", repr(fn)), counterexamples)
        raise_unless_accepted([finding], from_error=next(errors, None))


def _launches(name: str, max_nodes: int | None, only_determined: bool) -> Iterator[RankEnvironment]:
    """Yield the launches to try for one launcher, those that make the clearest report first."""
    small = [
        placement
        for world_size in (*range(2, _MAX_WORLD_SIZE + 1), 1)
        for nodes in range(1, world_size + 1)
        for placement in all_placements(world_size, nodes)
    ]
    for placement in (*small, *_LARGE_PLACEMENTS):
        if max_nodes is None or len(placement) <= max_nodes:
            for launch in launch_variants(name, placement):
                if launch.determines_rank or not only_determined:
                    yield launch


def _first_counterexample(
    fn: Callable[[], object], launches: Iterable[RankEnvironment], base_environ: dict[str, str]
) -> _Counterexample | None:
    for launch in launches:
        answers = [_call_with_environ(fn, base_environ | process.env) for process in launch.ranks]
        if not all(_is_rank(answer, rank) for rank, answer in enumerate(answers)):
            return _Counterexample(launch, answers)
    return None


def _call_with_environ(fn: Callable[[], object], environ: Mapping[str, str]) -> object:
    """Return what `fn()` returns, or the exception that it raises."""
    replace_environ(environ)
    try:
        return fn()
    except (Exception, SystemExit) as error:
        return error


def _is_rank(answer: object, rank: int) -> bool:
    return isinstance(answer, Integral) and not isinstance(answer, bool) and int(answer) == rank


def _report(name: str, counterexamples: list[_Counterexample]) -> Finding:
    """Show the first counterexample in full, and each other one in a line."""
    (launch, answers), *others = counterexamples
    processes = [
        (str(process.rank), str(process.node_rank), _show(answer), _rank_variables(process.env))
        for process, answer in zip(launch.ranks, answers, strict=True)
    ]
    tables = [table(("Rank", "Node", "Returned", "Rank variables"), processes)]
    if others:
        rows = [(repr(other.launch), _list_answers(other.answers)) for other in others]
        tables.append(table(("Also wrong under", "Returned, in rank order"), rows))
    summary = LAUNCHERS[launch.launcher].summary
    message = f"{name}() is not the global rank under {summary}: {launch!r}"
    details = "\n" + "\n\n".join(tables) + "\n"
    return _likely_cause(counterexamples).finding("wrong-rank", message, details)


def _rank_variables(environ: Mapping[str, str]) -> str:
    shown = [f"{name}={value}" for name, value in environ.items() if name.endswith(_RANK_SUFFIXES)]
    return " ".join(shown) or "none"


def _show(answer: object) -> str:
    shown = f"raised {answer!r}" if isinstance(answer, BaseException) else repr(answer)
    return first_line(shown, 60)


def _list_answers(answers: list[object]) -> str:
    return ", ".join(
        type(a).__name__ if isinstance(a, BaseException) else _show(a) for a in answers
    )


def _likely_cause(counterexamples: list[_Counterexample]) -> LikelyCause:
    """Recognise the usual mistakes from the wrong answers."""
    launch, answers = counterexamples[0]
    if not launch.determines_rank:
        return LikelyCause(
            "these variables do not determine the rank",
            "export RANK in each process, or ask the framework once it has made its process group",
        )
    if answers == [str(rank) for rank in range(len(answers))]:
        text = "the variable is not converted. It returns text, which never equals 0"
        return LikelyCause(text, "convert it with int()")
    if answers == [process.local_rank for process in launch.ranks]:
        text = "it ignores the node. It returns the local rank, which starts at 0 on every node"
        return LikelyCause(text, "read RANK first")
    is_constant = all(answer == answers[0] for wrong in counterexamples for answer in wrong.answers)
    # A function that only lacks support for some launchers would still be right under torchrun.
    if is_constant and any(wrong.launch.launcher == "torchrun" for wrong in counterexamples):
        text = "it gave every process the same answer"
        return LikelyCause(text, "read os.environ in each call, with no cache")
    return LikelyCause(
        "it does not read this launcher's variable, or reads an outer launcher's first",
        "ask the innermost launcher first: RANK; OMPI_COMM_WORLD_RANK, PMI_RANK or "
        "JSM_NAMESPACE_RANK; LOCAL_RANK; and only then SLURM_PROCID, which children inherit. "
        "Use launchers= to leave out those that you do not support",
    )
