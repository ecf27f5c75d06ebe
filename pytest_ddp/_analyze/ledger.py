"""Pairing the ranks' calls as their journals arrive. Only unpaired calls are kept."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_ddp._analyze.agreement import disagreement
from pytest_ddp._observe.events import Call, GroupId

#: In place of a serial number: the rank waits for one of its calls, but cannot tell which.
ANY = -1


class Entry(NamedTuple):
    rank: int
    #: Counts the rank's calls, from 1.
    serial: int
    #: The controller's step in which it was made.
    step: int
    call: Call


@dataclass(frozen=True)
class Unpaired:
    entry: Entry
    #: The ranks that have not made the matching call; for a recv from any source, one would do.
    missing: frozenset[int]
    #: Its number among the test's collectives on its group; 0 for send and recv.
    position: int = 0

    @property
    def needs_all(self) -> bool:
        call = self.entry.call
        return not (call.kind == "recv" and call.peer is None)


@dataclass(frozen=True)
class Mismatch:
    calls: dict[int, Call]
    aspect: str
    position: int = 0


@dataclass
class RankRecord:
    definitions: dict[bytes, Call] = field(default_factory=dict)
    serial: int = 0
    #: This test's latest call.
    last: Call | None = None
    #: The call that it was about to make when it last wrote.
    intent: Call | None = None
    waits_for: int | None = None
    has_threads: bool = False


class _Mailbox:
    """The sends to one rank, and its recvs, for one group and tag."""

    def __init__(self) -> None:
        self.sends: defaultdict[int | None, deque[Entry]] = defaultdict(deque)
        self.recvs: defaultdict[int | None, deque[Entry]] = defaultdict(deque)
        #: After a recv from any source, nobody knows who got what: only the counts must agree.
        self.pooled = False

    def add(self, entry: Entry) -> dict[int, Call] | None:
        """Returns the pair of calls that `entry` completes, if they can be compared."""
        call = entry.call
        if call.peer is None and not self.pooled:
            self.pooled = True
            for side in (self.sends, self.recvs):
                merged = deque(waiting for queue in side.values() for waiting in queue)
                side.clear()
                side[None] = merged
        source = None if self.pooled else entry.rank if call.kind == "send" else call.peer
        sends, recvs = self.sends[source], self.recvs[source]
        (sends if call.kind == "send" else recvs).append(entry)
        pair = None
        while sends and recvs:
            pair = {e.rank: e.call for e in (sends.popleft(), recvs.popleft())}
        return None if self.pooled else pair


class Ledger:
    def __init__(self, world_size: int) -> None:
        self.ranks = [RankRecord() for _ in range(world_size)]
        self.step = 0
        #: False once the records cannot be trusted to pair up.
        self.usable = True
        self._mismatch: Mismatch | None = None
        self._queues: dict[GroupId, dict[int, deque[Entry]]] = {}
        self._paired: defaultdict[GroupId, int] = defaultdict(int)
        self._mailboxes: defaultdict[tuple[object, ...], _Mailbox] = defaultdict(_Mailbox)

    def begin_step(self, step: int) -> None:
        self.step = step
        for record in self.ranks:
            record.waits_for, record.has_threads = None, False

    def begin_test(self) -> None:
        """Count from here. Nothing may be unpaired."""
        self._queues.clear()
        self._paired.clear()
        self._mailboxes.clear()
        for record in self.ranks:
            record.last = None

    def start_afresh(self) -> None:
        self.begin_test()
        self.usable, self._mismatch = True, None

    def read(self, rank: int, lines: bytes) -> None:
        record = self.ranks[rank]
        for line in lines.splitlines():
            code, rest = line[:1], line[1:]
            if code.isdigit():
                self.add(rank, record.definitions[line])
            elif code == b"?":
                record.intent = record.definitions[rest]
            elif code == b"D":
                number, _, text = rest.partition(b" ")
                record.definitions[number] = Call.from_json(text)
            elif code in b"WR":
                record.waits_for = None if code == b"R" else ANY if rest == b"*" else int(rest)
            elif code == b"T":
                record.has_threads = True
            elif code == b"X":
                self.usable = False

    def note_death(self, rank: int) -> None:
        """Gloo can abort a rank before it has confirmed the call that was to blame."""
        if (intent := self.ranks[rank].intent) is not None:
            self.add(rank, intent)

    def add(self, rank: int, call: Call) -> None:
        record = self.ranks[rank]
        record.serial += 1
        record.last, record.intent, record.waits_for = call, None, None
        if self._mismatch is not None or not self.usable:
            return
        entry = Entry(rank, record.serial, self.step, call)
        if not call.is_point_to_point:
            self._add_collective(entry)
            return
        receiver = call.peer if call.kind == "send" else rank
        if pair := self._mailboxes[call.group, receiver, call.tag].add(entry):
            self._mismatch = _compare(pair)

    def mismatch(self) -> Mismatch | None:
        """The first calls that differ, also if some members have yet to arrive."""
        if self._mismatch is not None:
            return self._mismatch
        for group, queues in self._queues.items():
            heads = {rank: queue[0].call for rank, queue in queues.items() if queue}
            if len(heads) > 1 and (found := _compare(heads, self._paired[group] + 1)):
                return found
        return None

    def unpaired(self) -> Iterator[Unpaired]:
        for group, queues in self._queues.items():
            for queue in queues.values():
                for index, entry in enumerate(queue):
                    missing = frozenset(r for r, other in queues.items() if len(other) <= index)
                    yield Unpaired(entry, missing, self._paired[group] + index + 1)
        for mailbox in self._mailboxes.values():
            for queue in (*mailbox.sends.values(), *mailbox.recvs.values()):
                for entry in queue:
                    call = entry.call
                    partners = call.group.members if call.peer is None else [call.peer]
                    yield Unpaired(entry, frozenset(partners) - {entry.rank} or frozenset(partners))

    def _add_collective(self, entry: Entry) -> None:
        group = entry.call.group
        if group not in self._queues:
            self._queues[group] = {member: deque() for member in group.members}
        queues = self._queues[group]
        queues[entry.rank].append(entry)
        if all(queues.values()):
            self._paired[group] += 1
            calls = {rank: queue.popleft().call for rank, queue in queues.items()}
            self._mismatch = _compare(calls, self._paired[group])


def _compare(calls: dict[int, Call], position: int = 0) -> Mismatch | None:
    aspect = disagreement(calls)
    return None if aspect is None else Mismatch(calls, aspect, position)
