"""The `assert_resolves_rank` check."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral

from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.environment import without_launcher
from pytest_ddp._common.text import first_line, table
from pytest_ddp.strategies.launchers.catalog import LAUNCHERS, select
from pytest_ddp.strategies.launchers.environment import RankEnvironment, layouts, variants

#: Enough for uneven and cyclic layouts to tell a rank from every other number.
_MAX_WORLD_SIZE = 5
#: Ranks of two digits, for code that compares or slices text.
_LARGE = ((12,), (6, 6), (1,) * 12)
_RANK_WORDS = ("RANK", "PROCID", "LOCALID", "NODEID")


@dataclass(frozen=True)
class _Miss:
    launch: RankEnvironment
    #: What the function returned or raised in each process.
    answers: list[object]


def assert_resolves_rank(
    fn: Callable[[], object],
    launchers: str | Iterable[str] | None = None,
    *,
    max_nodes: int | None = None,
) -> None:
    """`fn()`, which reads `os.environ`, returns the global rank in every process of a launch.

    By default that is every launch whose variables determine the rank. Named `launchers` are
    tried on all their layouts. `fn` is called in this process, many times.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"assert_resolves_rank takes a function, got {fn!r}; pass it uncalled")
    if max_nodes is not None:
        require_count("max_nodes", max_nodes)
    names = select(launchers)
    groups = [list(_launches(name, max_nodes, only_determined=launchers is None)) for name in names]
    before = dict(os.environ)
    try:
        misses = [m for group in groups if (m := _first_miss(fn, group, without_launcher(before)))]
    finally:
        _become(before)
    if misses:
        raised = (answer for answer in misses[0].answers if isinstance(answer, BaseException))
        raise AssertionError(_report(fn, misses)) from next(raised, None)


def _launches(name: str, max_nodes: int | None, only_determined: bool) -> Iterator[RankEnvironment]:
    sizes = (*range(2, _MAX_WORLD_SIZE + 1), 1)
    small = [counts for size in sizes for n in range(size) for counts in layouts(size, n + 1)]
    for counts in (*small, *_LARGE):
        if max_nodes is None or len(counts) <= max_nodes:
            found = variants(name, counts)
            yield from (one for one in found if one.determines_rank or not only_determined)


def _first_miss(
    fn: Callable[[], object], launches: list[RankEnvironment], base: dict[str, str]
) -> _Miss | None:
    for launch in launches:
        answers = [_ask(fn, base | rank.env) for rank in launch.ranks]
        if not all(_is_rank(answer, rank) for rank, answer in enumerate(answers)):
            return _Miss(launch, answers)
    return None


def _is_rank(answer: object, rank: int) -> bool:
    return isinstance(answer, Integral) and not isinstance(answer, bool) and int(answer) == rank


def _ask(fn: Callable[[], object], environ: Mapping[str, str]) -> object:
    _become(environ)
    try:
        return fn()
    except (Exception, SystemExit) as error:
        return error


def _become(wanted: Mapping[str, str]) -> None:
    """Touch only what differs: other threads may be reading the rest."""
    current = dict(os.environ)
    for name in current.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - current.items())


def _report(fn: Callable[[], object], misses: list[_Miss]) -> str:
    first, others = misses[0], misses[1:]
    name, summary = getattr(fn, "__name__", repr(fn)), LAUNCHERS[first.launch.launcher].summary
    lines = [f"{name}() is not the global rank under {summary}: {first.launch!r}"]
    lines += ["", _processes(first), ""]
    if others:
        rows = [(repr(miss.launch), _briefly(miss.answers)) for miss in others]
        lines += [table(("Also wrong under", "Returned, in rank order"), rows), ""]
    return "\n".join([*lines, _remedy(misses)])


def _processes(miss: _Miss) -> str:
    rows = [
        (
            str(rank.rank),
            str(rank.node_rank),
            _show(answer),
            " ".join(f"{k}={v}" for k, v in rank.env.items() if k.endswith(_RANK_WORDS)) or "none",
        )
        for rank, answer in zip(miss.launch.ranks, miss.answers, strict=True)
    ]
    return table(("Rank", "Node", "Returned", "Rank variables"), rows)


def _show(answer: object) -> str:
    shown = f"raised {answer!r}" if isinstance(answer, BaseException) else repr(answer)
    return first_line(shown, 60)


def _briefly(answers: list[object]) -> str:
    return ", ".join(
        type(a).__name__ if isinstance(a, BaseException) else _show(a) for a in answers
    )


def _remedy(misses: list[_Miss]) -> str:
    first = misses[0]
    if not first.launch.determines_rank:
        return (
            "These variables do not determine the rank. Export RANK in each process, "
            "or ask the framework once it has set up its process group."
        )
    if first.answers == [str(rank) for rank in range(len(first.answers))]:
        return "It returns text, which never equals 0; convert it with int()."
    if first.answers == [rank.local_rank for rank in first.launch.ranks]:
        return "It returns the local rank, which is 0 once on every node. Read RANK first."
    if all(m.answers == [first.answers[0]] * len(m.answers) for m in misses) and any(
        miss.launch.launcher == "torchrun" for miss in misses
    ):
        return "It gave every process one answer. Read os.environ in the call, with no cache."
    return (
        "Ask the innermost launcher first: RANK; OMPI_COMM_WORLD_RANK, PMI_RANK or "
        "JSM_NAMESPACE_RANK; LOCAL_RANK; and only then SLURM_PROCID, which children inherit. "
        "Use launchers= to leave out those that you do not support."
    )
