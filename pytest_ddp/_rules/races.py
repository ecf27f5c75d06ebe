"""Finding the pairs of file accesses, by different ranks, whose order is left to chance.

Such a pair is a suspicion and no more, since a lock, polling or an atomic rename may make either
order sound. Forcing the order settles it (Sen, "Race directed random testing of concurrent
programs", PLDI 2008).
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

from pytest_ddp._rules.ordering import Access
from pytest_ddp.trace.events import FileAccessed

T = TypeVar("T")
_OBSERVING = ("look", "list", "read")
VERBS = {
    "look": "looks for", "list": "lists", "read": "reads", "create": "creates",
    "append": "opens", "write": "writes", "replace": "writes", "mkdir": "makes the folder",
    "rmdir": "removes the folder", "link": "makes the link", "delete": "deletes",
}  # fmt: skip


class Pair(NamedTuple):
    """Two accesses that no collective orders, of which one changes what the other acts on."""

    earlier: Access
    later: Access
    #: 0 for the first such pair from these two lines, and more for a repeat by any ranks.
    repeat: int = 0


def describe_access(rank: int, event: FileAccessed, folder: str = "") -> str:
    """Word an access, as in `rank 1 reads best.pt (train.py:8)`. Paths start from `folder`."""

    def short(path: str) -> str:
        return path.removeprefix(f"{folder}/") if folder else PurePosixPath(path).name

    verb = f"renames {short(event.source)} to" if event.kind == "rename" else VERBS[event.kind]
    return f"rank {rank} {verb} {short(event.path)} ({event.place})"


def changes_files(event: FileAccessed) -> bool:
    """Say whether the access changed anything, as far as could be told just before it."""
    if event.kind in ("mkdir", "link"):
        return not event.existed
    if event.kind in ("delete", "rmdir"):
        return event.existed
    return event.kind not in _OBSERVING


def changes_names(event: FileAccessed) -> bool:
    """Say whether it made a name in a folder appear, disappear or stand for another file."""
    return changes_files(event) and not (
        event.existed and event.kind in ("create", "append", "write")
    )


def name_pattern(path: str) -> str:
    """Return a file's name without its numbers, which is the same for each save of a loop."""
    return re.sub(r"\d+", "#", PurePosixPath(path).name)


def folded(repeats: Sequence[T]) -> list[T]:
    """Keep the first, the second, which may meet what the first has left, and the last."""
    return [*repeats[:2], *repeats[2:][-1:]]


def unordered_pairs(accesses: Sequence[Access]) -> list[Pair]:
    """Return the pairs among one step's accesses, with those that a loop repeats folded."""
    alike: defaultdict[Hashable, dict[tuple[Access, ...], None]] = defaultdict(dict)
    for changes, others, only_first in _conflicting_runs(accesses):
        for pair in itertools.islice(_unordered(changes, others), 1 if only_first else None):
            sides = frozenset((a.rank, a.event.site, name_pattern(a.event.path)) for a in pair)
            alike[sides][tuple(sorted(pair, key=lambda one: one.event.time))] = None
    kept = (
        pair
        for pairs in alike.values()
        for pair in folded(sorted(pairs, key=lambda pair: pair[1].event.time))
    )
    counts: defaultdict[Hashable, Iterator[int]] = defaultdict(itertools.count)
    return [
        Pair(earlier, later, next(counts[frozenset((earlier.event.site, later.event.site))]))
        for earlier, later in sorted(kept, key=lambda pair: pair[1].event.time)
    ]


def _conflicting_runs(
    accesses: Sequence[Access],
) -> Iterator[tuple[list[Access], list[Access], bool]]:
    """Yield one thread's changes to a name, with another rank's accesses that these bear on.

    The flag marks accesses inside a folder whose own name changes. The first of those stands for
    all.
    """
    changes: defaultdict[str, defaultdict[Hashable, list[Access]]]
    changes = defaultdict(lambda: defaultdict(list))
    for access in filter(lambda one: changes_files(one.event), accesses):
        for name in filter(None, (access.event.path, access.event.source)):
            changes[name][access.actor, access.event.site].append(access)
    users: defaultdict[tuple[str, str], defaultdict[Hashable, list[Access]]]
    users = defaultdict(lambda: defaultdict(list))
    for access in accesses:
        for relation, name in dict.fromkeys(_relations(access.event)):
            if relation == "lists" or name in changes:
                site = "" if relation == "inside" else access.event.site
                users[relation, name][access.actor, site].append(access)
    for name, runs in changes.items():
        relations = ("is", name), ("inside", name), ("lists", str(PurePosixPath(name).parent))
        for (relation, used), run in itertools.product(relations, runs.values()):
            own = run if relation == "is" else [a for a in run if changes_names(a.event)]
            for others in users.get((relation, used), {}).values() if own else ():
                if others[0].rank != own[0].rank:
                    yield own, others, relation == "inside"


def _relations(event: FileAccessed) -> Iterator[tuple[str, str]]:
    """Yield each name that the access depends on, after the way in which it does."""
    for name in filter(None, (event.path, event.source, event.alias)):
        yield "is", name
        yield from (("inside", str(folder)) for folder in PurePosixPath(name).parents)
    if event.kind in ("list", "rmdir"):
        yield "lists", event.path


def _unordered(
    changes: Iterable[Access], others: Sequence[Access]
) -> Iterator[tuple[Access, Access]]:
    """Pair each change with the first of another thread's accesses that may come on either side.

    The last of them is paired too, unless it is that thread's polling for the change.
    """
    first = last = 0
    for change in changes:
        while first < len(others) and others[first].precedes(change):
            first += 1
        while last < len(others) and not change.precedes(others[last]):
            last += 1
        if first < last:
            yield change, others[first]
        if first < last - 1 and others[last - 1].event.kind not in ("look", "list"):
            yield change, others[last - 1]
