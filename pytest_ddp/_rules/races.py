"""Finding the pairs of file accesses, by different ranks, whose order is left to chance.

One access comes before another if a chain of collectives or messages leads from its thread to the
other's. Each thread has a vector clock, which counts in the times of events (Lamport, "Time,
clocks, and the ordering of events in a distributed system", 1978). Where the trace leaves doubt, as
for async calls, no order is assumed: that costs a run of the test, and never hides a race.

An unordered pair is only a suspicion, since a lock, polling or an atomic rename may make either
order sound. Forcing the order settles it (Sen, "Race directed random testing of concurrent
programs", PLDI 2008).
"""

import heapq
import itertools
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

from pytest_ddp._rules.recording import sequence_of
from pytest_ddp.trace import RankTrace, Trace
from pytest_ddp.trace.calls import Call
from pytest_ddp.trace.events import MAIN_THREAD, CallBegan, Event, FileAccessed, OptimizerStepped

T = TypeVar("T")
_OBSERVING = ("look", "list", "read")
VERBS = {
    "look": "looks for", "list": "lists", "read": "reads", "create": "creates",
    "append": "opens", "write": "writes", "replace": "writes", "mkdir": "makes the folder",
    "rmdir": "removes the folder", "link": "makes the link", "delete": "deletes",
}  # fmt: skip
#: A rank, and one of its threads.
Actor = tuple[int, int]
#: For each actor, the time up to which all that it did is known to be over.
Clock = dict[Actor, int]

_FROM_ROOT, _TO_ROOT = ("broadcast", "scatter"), ("reduce", "gather")
#: These need not wait for the other members, and a send need not wait for its receiver.
_ORDER_NOTHING = ("init_process_group", "new_group", "send")


@dataclass(frozen=True, eq=False)
class Access:
    """A file access, with what is known to have come before it."""

    rank: int
    event: FileAccessed
    clock: Clock = field(default_factory=dict)

    @property
    def actor(self) -> Actor:
        return self.rank, self.event.thread

    def precedes(self, other: "Access") -> bool:
        """Say whether this access is over before the other begins, however fast each rank runs."""
        if self.actor == other.actor:
            return self.event.time < other.event.time
        return self.event.time <= other.clock.get(self.actor, 0)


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


def _may_change(event: FileAccessed) -> bool:
    """A call that has taken a folder as it is would make it, if it came first."""
    return changes_files(event) or (event.kind == "mkdir" and bool(event.ensures))


def _changes_names(event: FileAccessed) -> bool:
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


def unordered_pairs(trace: Trace) -> list[Pair]:
    """Return the pairs in the trace of one request, with those that a loop repeats folded."""
    by_rank = filter(None, (rank.events_of(FileAccessed) for rank in trace.ranks))
    has_changed_a_file = [any(map(changes_files, events)) for events in by_rank]
    if len(has_changed_a_file) < 2 or not any(has_changed_a_file):
        return []  # Most tests end here, and are spared the clocks.
    alike: defaultdict[Hashable, dict[tuple[Access, ...], None]] = defaultdict(dict)
    accesses = _with_clocks(trace)
    folders = _Folders(accesses)
    for changes, others, only_first in _conflicting_runs(accesses):
        for pair in itertools.islice(_unordered(changes, others), 1 if only_first else None):
            if folders.is_needless(*pair):
                continue
            sides = frozenset((a.rank, a.event.site, name_pattern(a.event.path)) for a in pair)
            alike[sides][tuple(sorted(pair, key=lambda access: access.event.time))] = None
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


class _Folders:
    """Tells which accesses cannot depend on another rank's making of a folder."""

    def __init__(self, accesses: Iterable[Access]) -> None:
        #: The times at which each thread has made sure of each folder, and at which each has gone.
        self._ensured: defaultdict[tuple[Actor, str], list[int]] = defaultdict(list)
        self._removed: defaultdict[str, list[int]] = defaultdict(list)
        for access in accesses:
            event = access.event
            if event.kind == "mkdir" or event.ensures:
                for folder in _with_parents(event.path):
                    self._ensured[access.actor, folder].append(event.time)
            elif event.kind in ("rmdir", "rename"):
                self._removed[event.source or event.path].append(event.time)

    def is_needless(self, change: Access, other: Access) -> bool:
        """Say whether the other thread has the folder in either order, since it makes it too."""
        made, folder, seen = change.event, change.event.path, other.event
        if made.kind == "mkdir" and made.existed:
            # It has changed nothing, but might have come before a look that has found no folder.
            return seen.kind != "look" or seen.existed or bool(seen.ensures)
        if made.kind != "mkdir" or other.event.kind in ("rmdir", "rename", "delete"):
            return False
        if other.event.kind == "mkdir" or other.event.ensures:
            # That would make the first call fail, if it insists on a new folder.
            if not made.ensures:
                return False
            if other.event.ensures and other.event.ensures in _with_parents(folder):
                return True
        own = self._ensured.get((other.actor, folder), [])
        if not (count := bisect_left(own, other.event.time)):
            return False
        removals = (time for name in _with_parents(folder) for time in self._removed.get(name, ()))
        end = max(made.time, other.event.time)
        return not any(own[count - 1] < time < end for time in removals)


def _with_parents(path: str) -> list[str]:
    return [path, *map(str, PurePosixPath(path).parents)]


def _conflicting_runs(
    accesses: Sequence[Access],
) -> Iterator[tuple[list[Access], list[Access], bool]]:
    """Yield one thread's changes to a name, with another rank's accesses that these bear on.

    The flag marks accesses inside a folder whose own name changes. The first of those stands for
    all.
    """
    changes: defaultdict[str, defaultdict[Hashable, list[Access]]]
    changes = defaultdict(lambda: defaultdict(list))
    for access in filter(lambda access: _may_change(access.event), accesses):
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
            own = run if relation == "is" else [a for a in run if _changes_names(a.event)]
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


def _with_clocks(trace: Trace) -> list[Access]:
    """Return the accesses of all ranks, in the order of their times."""
    clocks, accesses = _Clocks(), []
    by_rank = (zip(itertools.repeat(own.rank), _without_rereads(own)) for own in trace.ranks)
    for rank, event in heapq.merge(*by_rank, key=lambda pair: pair[1].time):
        if isinstance(event, CallBegan):
            clocks.enter_call(rank, event)
        elif isinstance(event, FileAccessed):
            accesses.append(Access(rank, event, clocks.at_access(rank, event)))
    return accesses


def _without_rereads(rank: RankTrace) -> Iterator[Event]:
    """Let the opening of a file stand for the reads of it that follow with nothing between."""

    def file_read(event: Event) -> object:
        if isinstance(event, FileAccessed) and event.kind == "read":
            return event.thread, event.path
        return id(event)

    acts = (e for e in rank.events if isinstance(e, CallBegan | FileAccessed | OptimizerStepped))
    return (next(events) for _, events in itertools.groupby(acts, file_read))


class _Clocks:
    """The clocks of all threads. A clock is replaced and never changed, so accesses share them."""

    def __init__(self) -> None:
        self._clocks: dict[Actor, Clock] = {}
        self._calls_made: Counter[Hashable] = Counter()
        #: For each set of calls that pair up, the clock with which each rank has entered it.
        self._entries: defaultdict[Hashable, dict[int, Clock]] = defaultdict(dict)
        #: The entries of a blocking call that the actor is in, and whose of them it waits for.
        self._waiting: dict[Actor, tuple[dict[int, Clock], Sequence[int]]] = {}
        #: The clock of each rank's main thread at each of its events, for threads that it starts.
        self._history: defaultdict[int, list[tuple[int, Clock]]] = defaultdict(list)

    def enter_call(self, rank: int, event: CallBegan) -> None:
        actor, call = (rank, event.thread), event.call
        clock = self._advance(actor, event.time)
        sequence = sequence_of(rank, event)
        self._calls_made[sequence, rank] += 1
        entries = self._entries[sequence, self._calls_made[sequence, rank]]
        entries[rank] = {**clock, actor: event.time}
        self._waiting[actor] = entries, _awaited_ranks(rank, call)

    def at_access(self, rank: int, event: FileAccessed) -> Clock:
        actor = rank, event.thread
        if actor not in self._clocks and event.thread_age is not None:
            history = self._history[rank]
            began = event.time - event.thread_age
            earlier = bisect_right(history, began, key=lambda entry: entry[0])
            inherited = history[earlier - 1][1] if earlier else {}
            self._clocks[actor] = {**inherited, (rank, MAIN_THREAD): began}
        return self._advance(actor, event.time)

    def _advance(self, actor: Actor, time: int) -> Clock:
        """A thread that acts again has left the blocking call that it was in."""
        clock = self._clocks.get(actor, {})
        entries, ranks = self._waiting.pop(actor, ({}, ()))
        if learned := [entries[rank] for rank in ranks if rank in entries]:
            clock = dict(clock)
            for other in learned:
                clock.update({who: at for who, at in other.items() if at > clock.get(who, 0)})
            if actor[1] == MAIN_THREAD:
                self._history[actor[0]].append((time, clock))
        self._clocks[actor] = clock
        return clock


def _awaited_ranks(rank: int, call: Call) -> Sequence[int]:
    """Return the ranks that must have made their calls before this one returns."""
    only_queues = call.stream is not None and call.kind != "barrier" and "_object" not in call.via
    if call.is_async or only_queues or call.kind in _ORDER_NOTHING:
        return ()
    if call.kind in (*_FROM_ROOT, "recv"):
        return () if call.peer is None else (call.peer,)
    return () if call.kind in _TO_ROOT and call.peer != rank else call.group.members
