"""The ledger: the state of all ranks' communication, kept up from their events.

Calls are forgotten as soon as they are paired, so its size does not grow with a run's length.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._common.stacks import Frame
from pytest_ddp._rules.agreement import CallMismatch, Entry, OpenCall, compare
from pytest_ddp._rules.pairing import GroupQueue, HeldRecvs, Mailbox, MessageTurns, Streams
from pytest_ddp._rules.skipped_work import PassCounts
from pytest_ddp.trace import codes, events
from pytest_ddp.trace.calls import Call, GroupId

#: A group, a receiver and a tag.
_Address = tuple[GroupId, int | None, int]


@dataclass
class RankRecord:
    """What one rank's journal has told so far."""

    request: int = 0
    #: Its training in that request.
    progress: PassCounts = PassCounts()  # noqa: RUF009
    latest_call: Call | None = None
    #: For each stack, after how many batches it last made a call from there.
    batches_at: dict[tuple[Frame, ...], int] = field(default_factory=dict)
    #: When it last ended a request.
    ended_at: int = 0
    #: By serial, the calls whose operator has not returned, which may yet be refused.
    begun: dict[int, Entry] = field(default_factory=dict)
    #: By serial, the calls that were made and have no match.
    unpaired: dict[int, Entry] = field(default_factory=dict)
    #: By thread, the waits that it is in, innermost last.
    waits: dict[int, list[events.WaitBegan]] = field(default_factory=dict)
    sample: events.ThreadsSampled | None = None
    #: How many samples it has written.
    sample_count: int = 0
    #: By stream, the calls that whatever is queued next has to wait for.
    streams: dict[int, list[Entry]] = field(default_factory=dict)
    turns: MessageTurns = field(default_factory=MessageTurns)
    #: The first misuse of each kind, for each line.
    misuses: dict[tuple[str, str], events.WorkMisused] = field(default_factory=dict)

    # The rest is of the current test alone.
    last: Entry | None = None
    #: The threads that have used each group, with their names.
    users: dict[GroupId, dict[int, str]] = field(default_factory=dict)


class Ledger:
    """Pairs each call with those of the other ranks, and notes what every thread waits for."""

    def __init__(self, world_size: int) -> None:
        self.ranks = [RankRecord() for _ in range(world_size)]
        #: False once the calls cannot be trusted to pair up.
        self.usable = True
        #: Whether a call has raised, after which Gloo's connections may be closed.
        self.saw_failure = False
        self._queues: dict[GroupId, GroupQueue] = {}
        self._mailboxes: dict[_Address, Mailbox] = {}
        self._held_recvs = HeldRecvs()
        #: The codes of the mismatches to pass over.
        self.accepted: Collection[str] = ()
        #: The first mismatch of each group, since all that follows it there is its consequence. But
        #: wrong strides leave the pairing intact, and are kept once for each place.
        self._mismatches: dict[GroupId | frozenset[str], CallMismatch] = {}
        self._handlers: dict[type, Callable[[int, RankRecord, Any], None]] = {
            events.RequestBegan: self._request_began,
            events.RequestEnded: self._request_ended,
            events.CallBegan: self._call_began,
            events.CallReturned: self._call_returned,
            events.CallRefused: self._call_refused,
            events.CallFailed: self._call_failed,
            events.CallExpired: self._call_expired,
            events.MessagePassed: self._message_passed,
            events.WorkMisused: self._work_misused,
            events.WaitBegan: self._wait_began,
            events.WaitEnded: self._wait_ended,
            events.StreamWaits: self._stream_waits,
            events.ForwardBegan: self._training_went_on,
            events.BackwardBegan: self._training_went_on,
            events.GradientsMissing: self._training_went_on,
            events.ScalerSkipped: self._training_went_on,
            events.ThreadsSampled: self._threads_sampled,
            events.RecordingStopped: self._recording_stopped,
        }

    def apply(self, rank: int, news: Iterable[events.Event]) -> None:
        """Take in the next events of one rank. Those that a `Watch` adds are passed over."""
        record, handlers = self.ranks[rank], self._handlers
        for event in news:
            if handler := handlers.get(type(event)):
                handler(rank, record, event)

    def note_death(self, rank: int) -> None:
        """Count the calls that a dead rank was in: Gloo can abort it inside the operator."""
        record = self.ranks[rank]
        for serial in list(record.begun):
            self._make(record, serial)

    def note_silence(self, rank: int) -> None:
        """Stand in for a sampler that has long had no turn, if that may be for a stuck stream.

        `torch.save`, and any pickling of a CUDA tensor, hold the GIL while they wait for the GPU.
        """
        record = self.ranks[rank]
        if held := [entry for entry in record.unpaired.values() if entry.holds_stream]:
            threads = record.sample.threads if record.sample else ()
            others = (thread for thread in threads if thread.thread != events.MAIN_THREAD)
            main = events.ThreadSample(events.MAIN_THREAD, "", "asleep")
            sample = events.ThreadsSampled(held[-1].time, (main, *others))
            self._threads_sampled(rank, record, sample)

    def begin_test(self) -> None:
        """Count calls from here. Those that are open, as a wider fixture's may be, stay so."""
        self._queues = {group: queue for group, queue in self._queues.items() if queue.heads}
        for queue in self._queues.values():
            queue.paired_count = 0
        for record in self.ranks:
            record.last = None
            record.users.clear()

    def mismatches(self) -> list[CallMismatch]:
        """Return the calls that differ, earliest first, also if some members have yet to arrive."""
        found = dict(self._mismatches)
        for queue in self._queues.values():
            self._keep(queue.mismatch(), found)
        standing = (mismatch for mismatch in found.values() if not _follows_a_failure(mismatch))
        return sorted(standing, key=lambda found: min(e.time for e in found.entries.values()))

    def doubtful_mismatch(self, aborted: Collection[int]) -> CallMismatch | None:
        """Return a recv from any source that fits no message, for when no more will be sent."""
        for (_, receiver, _), mailbox in self._mailboxes.items():
            found = mailbox.misfit(aborted=receiver in aborted)
            if found and found.code not in self.accepted and not _follows_a_failure(found):
                return found
        return None

    def open_calls(self) -> list[OpenCall]:
        """Return the calls that have no match, oldest first."""
        messages = (call for mailbox in self._mailboxes.values() for call in mailbox.open_calls())
        found = [*Streams(self._queues, self._held_recvs).open_calls(), *messages]
        return sorted(found, key=lambda call: call.entry.time)

    def misuses(self) -> list[tuple[int, events.WorkMisused]]:
        """Return the misuses of the `Work`s of sends and recvs, each with its rank."""
        records = enumerate(self.ranks)
        return [(rank, misuse) for rank, record in records for misuse in record.misuses.values()]

    def may_need(self, ranks: Collection[int]) -> bool:
        """Say whether a call needs one of these ranks, also one that has only just begun."""
        calls = self.open_calls()
        offered = {call.entry.call.group for call in calls if call.entry.rank in ranks}
        begun = {entry.call.group for record in self.ranks for entry in record.begun.values()}
        needed = [*(call.missing for call in calls), *(g.members for g in begun - offered)]
        return any(rank in ranks for members in needed for rank in members)

    def stream_cycle(self) -> dict[int, OpenCall]:
        """Return the calls that ranks have queued in orders which can never run."""
        return Streams(self._queues, self._held_recvs).cycle()

    def _request_began(self, rank: int, record: RankRecord, event: events.RequestBegan) -> None:
        record.request, record.sample, record.progress = event.request, None, PassCounts()
        record.batches_at = {}

    def _request_ended(self, rank: int, record: RankRecord, event: events.RequestEnded) -> None:
        record.ended_at = event.time
        # The sample that comes with a request's end leaves the main thread out. Any other is stale.
        if record.sample and any(t.thread == events.MAIN_THREAD for t in record.sample.threads):
            record.sample = None

    def _call_began(self, rank: int, record: RankRecord, event: events.CallBegan) -> None:
        entry = Entry(*event, rank, record.request, record.progress, record.latest_call)
        record.begun[event.serial], record.latest_call = entry, event.call
        record.batches_at[event.call.stack] = record.progress.batches

    def _call_returned(self, rank: int, record: RankRecord, event: events.CallReturned) -> None:
        self._make(record, event.serial)

    def _call_refused(self, rank: int, record: RankRecord, event: events.CallRefused) -> None:
        if record.begun.pop(event.serial, None) is None:  # It had been seen to block.
            self._call_failed(rank, record, events.CallFailed(event.time, event.serial, ""))

    def _call_failed(self, rank: int, record: RankRecord, event: events.CallFailed) -> None:
        self.saw_failure |= event.final
        if entry := record.unpaired.get(event.serial) or self._mismatched(rank, event.serial):
            entry.closed, entry.error = True, event.error
            if event.final and entry.failed_at is None:
                entry.failed_at = event.time
            # Gloo closes the group's connections, which ends the rank's other calls on it too.
            for other in record.unpaired.values() if event.final else ():
                other.closed |= other.call.group == entry.call.group

    def _call_expired(self, rank: int, record: RankRecord, event: events.CallExpired) -> None:
        if entry := record.unpaired.get(event.serial):
            entry.closed, entry.failed_at = True, entry.failed_at or event.time

    def _message_passed(self, rank: int, record: RankRecord, event: events.MessagePassed) -> None:
        if (entry := record.unpaired.get(event.serial)) and not entry.has_send:
            address = _address(entry)
            self._close_messages(address, self._mailboxes[address].complete(entry, event))

    def _work_misused(self, rank: int, record: RankRecord, event: events.WorkMisused) -> None:
        record.misuses.setdefault((event.how, event.label), event)

    def _wait_began(self, rank: int, record: RankRecord, event: events.WaitBegan) -> None:
        record.waits.setdefault(event.thread, []).append(event)
        if event.inside_call:
            self._make(record, event.serials[0])

    def _wait_ended(self, rank: int, record: RankRecord, event: events.WaitEnded) -> None:
        if waits := record.waits.pop(event.thread, [])[:-1]:
            record.waits[event.thread] = waits

    def _stream_waits(self, rank: int, record: RankRecord, event: events.StreamWaits) -> None:
        entry = record.unpaired.get(event.serial)
        if entry is not None and entry.call.kind != "send":  # NCCL may buffer a send.
            entry.holds_stream = True
            earlier = record.streams.get(event.stream, ())
            kept = [call for call in earlier if not call.paired and call not in entry.after]
            record.streams[event.stream] = [*kept, entry]

    def _training_went_on(self, rank: int, record: RankRecord, event: events.Event) -> None:
        record.progress = record.progress.after(event)

    def _threads_sampled(self, rank: int, record: RankRecord, event: events.ThreadsSampled) -> None:
        record.sample = event
        record.sample_count += 1
        for thread in event.threads:
            if thread.inside_call:
                self._make(record, thread.native_waits[0])

    def _recording_stopped(self, rank: int, record: RankRecord, event: events.Event) -> None:
        self.usable = False

    def _make(self, record: RankRecord, serial: int) -> None:
        """Take a call that has begun as made, and pair it if its partners are there."""
        entry = record.begun.pop(serial, None)
        if entry is None or not self.usable:
            return
        call, last = entry.call, record.last
        if last is None or last.call is not call or last.thread != entry.thread:
            record.users.setdefault(call.group, {})[entry.thread] = call.thread_name
        record.last = record.unpaired[serial] = entry
        if call.stream is not None:
            entry.after = tuple(e for e in record.streams.get(call.stream, ()) if not e.paired)
        if call.posted:
            record.turns.add(entry)
        if call.is_point_to_point:
            address = _address(entry)
            self._close_messages(address, self._mailboxes.setdefault(address, Mailbox()).add(entry))
        else:
            self._add_collective(entry)

    def _add_collective(self, entry: Entry) -> None:
        call = entry.call
        queue = self._queues.get(call.group)
        if queue is None:
            queue = self._queues[call.group] = GroupQueue(call.group)
        queue.by_rank[entry.rank].append(entry)
        if self._close_collectives(queue) and call.stream is not None:
            self._close_those_behind()

    def _close_those_behind(self) -> None:
        """Pair the collectives that stood on a stream behind a call which has just completed."""
        while any([self._close_collectives(queue) for queue in self._queues.values()]):  # noqa: C419
            pass

    def _close_collectives(self, queue: GroupQueue) -> bool:
        """Pair what can be paired, and say whether there was any."""
        count = queue.paired_count
        while entries := queue.take_pairing():
            self._keep(compare(entries, queue.paired_count), self._mismatches)
            self._close(entries)
        return queue.paired_count > count

    def _close_messages(self, address: _Address, pairs: list[tuple[Entry, Entry]]) -> None:
        for send, recv in pairs:
            self._keep(compare((send, recv)), self._mismatches)
            recv.has_send, recv.after = True, recv.after + send.after
            send.taken_by = recv if send.call.is_unbuffered else None
            self._close([send] if self._held_recvs.hold(recv) else [send, recv])
            if recv.paired and recv.call.stream is not None:
                self._close_those_behind()
        if self._mailboxes[address].is_empty:
            del self._mailboxes[address]

    def _keep(
        self, found: CallMismatch | None, kept: dict[GroupId | frozenset[str], CallMismatch]
    ) -> None:
        if found and found.code not in self.accepted and found.group not in kept:
            places = frozenset(call.place for call in found.calls.values())
            kept.setdefault(places if found.code == codes.NOT_CONTIGUOUS else found.group, found)

    def _close(self, entries: list[Entry]) -> None:
        """Forget these calls, and the recvs that stood behind them alone."""
        pending = entries.copy()
        while pending:
            entry = pending.pop()
            entry.paired, entry.after, entry.sends_ahead = True, (), ()
            del self.ranks[entry.rank].unpaired[entry.serial]
            if entry.holds_stream or entry.call.posted:
                pending += self._held_recvs.release(entry)

    def _mismatched(self, rank: int, serial: int) -> Entry | None:
        entries = (found.entries.get(rank) for found in self._mismatches.values())
        return next((entry for entry in entries if entry and entry.serial == serial), None)


def _address(entry: Entry) -> _Address:
    call = entry.call
    return call.group, call.peer if call.kind == "send" else entry.rank, entry.tag


def _follows_a_failure(mismatch: CallMismatch) -> bool:
    """Say whether one of the calls had failed for good before another was made: they never met."""
    entries = mismatch.entries.values()
    latest = max(entry.time for entry in entries)
    return any(entry.failed_at is not None and entry.failed_at < latest for entry in entries)
