"""The analysis on generated programs, run by a simulator with Gloo's blocking rules."""

import itertools
from dataclasses import replace
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import WORLD, Ranks

from pytest_ddp._rules.agreement import CallMismatch
from pytest_ddp._rules.deadlocks import Abandoned, Cycle, Due, diagnose
from pytest_ddp._rules.explanation import explain
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import BuildOrder, Call, GroupId, Model, TensorSpec

SPECS = st.builds(
    TensorSpec, st.sampled_from(["float32", "int64"]), st.sampled_from([(2,), (3, 4)])
)
RANDOMS = st.randoms(use_true_random=False)
OWN = Due(main_threads=True)


@st.composite
def sound_programs(draw):
    """Each rank's blocking calls. They come from one global order, so none can deadlock."""
    size = draw(st.integers(2, 5))
    world = GroupId("default", 1, tuple(range(size)))
    program = [[] for _ in range(size)]
    for _ in range(draw(st.integers(1, 8))):
        members = draw(st.lists(st.integers(0, size - 1), min_size=2, unique=True))
        kind = draw(st.sampled_from(["all_reduce", "broadcast", "send"]))
        side = ((draw(SPECS),),)
        if kind == "send":
            source, target = members[:2]
            program[source].append(Call("send", world, gives=side, peer=target))
            program[target].append(Call("recv", world, takes=side, peer=source))
            continue
        group = GroupId(str(sorted(members)), 1, tuple(sorted(members)))
        extra = {"reduce_op": "SUM"} if kind == "all_reduce" else {"peer": members[0]}
        for rank in members:
            program[rank].append(Call(kind, group, side, side, **extra))
    return program


def channel(rank, call):
    """Return what pairs calls up, with the ranks that take part."""
    if call.is_point_to_point:
        ends = (rank, call.peer) if call.kind == "send" else (call.peer, rank)
        return ("message", ends), ends
    return call.group, call.group.members


def simulate(program, random):
    """Run the program in a random order, with journals that arrive late, until nothing moves.

    Return the first fault that the analysis reports, and whether every rank got to its end.
    """
    ranks, journals = range(len(program)), Ranks(len(program))
    ledger = Ledger(len(program))
    issued, finished = [[] for _ in ranks], set()

    def is_blocked(rank):
        if not issued[rank]:
            return False
        key, members = issued[rank][-1]
        own = issued[rank].count((key, members))
        return any(issued[member].count((key, members)) < own for member in members)

    while True:
        moves = [("run", r) for r in ranks if r not in finished and not is_blocked(r)]
        moves += [("read", r) for r in ranks if journals.unread[r]]
        if not moves:
            return None, len(finished) == len(program)
        move, rank = random.choice(moves)
        if move == "read":
            ledger.apply(rank, [journals.unread[rank].pop(0)])
        elif len(issued[rank]) == len(program[rank]):
            finished.add(rank)
            journals.end_request(rank)
            ledger.apply(rank, journals.read(rank))
        else:
            call = program[rank][len(issued[rank])]
            issued[rank].append(channel(rank, call))
            journals.block_in(rank, call)
        fault = next(iter(ledger.mismatches()), None) or diagnose(
            ledger, finished, OWN, time_left=300
        )
        if fault and not getattr(fault, "doubts", ()):
            said = explain(fault, ledger, finished, "the test")
            assert said.ranks[0] in ranks
            assert "Remedy: " in str(said)
            return fault, False


def choose_call(data, program):
    rank = data.draw(st.sampled_from([r for r, calls in enumerate(program) if calls]))
    return rank, data.draw(st.integers(0, len(program[rank]) - 1))


@settings(max_examples=200)
@given(sound_programs(), RANDOMS)
def test_a_sound_program_raises_no_alarm(program, random):
    assert simulate(program, random) == (None, True)


@given(sound_programs(), RANDOMS, st.data())
def test_an_altered_call_is_found_and_named(program, random, data):
    rank, index = choose_call(data, program)
    call = program[rank][index]
    (spec,) = (call.gives or call.takes)[0]

    def carrying(other):
        return {side: ((other,),) for side in ("gives", "takes") if getattr(call, side)}

    changes = {
        "dtype": carrying(spec._replace(dtype="int8")),
        "shape": carrying(spec._replace(dims=(7,))),
    }
    if call.kind == "all_reduce":
        changes |= {"reduce op": {"reduce_op": "MAX"}, "collective": {"kind": "reduce"}}
    if call.kind == "broadcast":
        changes["root"] = {"peer": min(set(call.group.members) - {call.peer})}
    aspect = data.draw(st.sampled_from(sorted(changes)))
    program[rank][index] = planted = replace(call, **changes[aspect])
    fault, _ = simulate(program, random)
    assert isinstance(fault, CallMismatch)
    assert (fault.aspect, fault.entries[rank].call) == (aspect, planted)


@given(sound_programs(), RANDOMS, st.data())
def test_a_dropped_or_extra_call_is_found(program, random, data):
    rank, index = choose_call(data, program)
    program[rank][index : index + 1] = [program[rank][index]] * data.draw(st.sampled_from([0, 2]))
    assert simulate(program, random)[0] is not None


@given(sound_programs(), RANDOMS, st.data())
def test_a_reordered_program_either_ends_or_is_diagnosed(program, random, data):
    rank, _ = choose_call(data, program)
    program[rank] = data.draw(st.permutations(program[rank]))
    fault, ended = simulate(program, random)
    assert ended != (fault is not None)


def test_waiting_for_a_running_rank_proves_nothing():
    ranks = Ranks(3)
    for rank in (0, 1):
        ranks.block_in(rank, Call("barrier", WORLD))
    ledger = ranks.ledger()
    assert diagnose(ledger, [], OWN, 300) is None
    assert isinstance(diagnose(ledger, [2], OWN, 300), Abandoned)


def test_a_recv_from_any_source_needs_one_rank_that_can_go_on():
    ranks = Ranks(3)
    for rank, peer in ((0, None), (1, 0)):
        ranks.block_in(rank, Call("recv", WORLD, peer=peer))
    ledger = ranks.ledger()
    assert diagnose(ledger, [], OWN, 300) is None
    assert isinstance(diagnose(ledger, [2], OWN, 300), Cycle)


def test_the_call_that_killed_a_rank_counts():
    ranks = Ranks(3)
    ranks.call(0, Call("barrier", WORLD))
    ranks.write(1, events.CallBegan, 0, 1, Call("broadcast", WORLD, peer=0))
    ledger = ranks.ledger()
    assert ledger.mismatches() == []
    ledger.note_death(1)
    assert ledger.mismatches()[0].aspect == "collective"


def test_a_refused_call_was_never_made():
    ranks = Ranks(3)
    ranks.write(0, events.CallBegan, 0, 99, Call("broadcast", WORLD, peer=0, stream=0))
    ranks.write(0, events.CallRefused, 99)
    for rank in range(3):
        ranks.call(rank, Call("barrier", WORLD, stream=0))
    ledger = ranks.ledger()
    ledger.note_death(0)
    assert (ledger.mismatches(), ledger.open_calls()) == ([], [])


def test_paired_calls_and_used_tags_are_forgotten():
    ranks, call = Ranks(3), Call("barrier", WORLD)
    for number in range(1000):
        for rank in range(3):
            ranks.call(rank, call)
        ranks.call(0, Call("send", WORLD, peer=1), tag=number)
        serial = ranks.call(1, Call("recv", WORLD), tag=number)
        ranks.write(1, events.MessagePassed, serial, 0)
    ranks.call(0, call)
    ledger = ranks.ledger()
    assert [(one.position, one.missing) for one in ledger.open_calls()] == [(1001, {1, 2})]
    assert [len(record.unpaired) for record in ledger.ranks] == [1, 0, 0]
    assert not ledger._mailboxes


def test_models_differ_only_on_evidence():
    def differ(one, other):
        ranks = Ranks(3)
        for rank, (path, order) in enumerate([one, other]):
            model = Model("FSDP", order and BuildOrder(*order), path, path, "")
            ranks.call(rank, Call("all_gather", WORLD), model=model)
        return bool(ranks.ledger().mismatches())

    assert differ(("vision", None), ("audio", None))
    assert differ(("", (1, 1, 2)), ("", (1, 2, 2)))
    assert differ(("", (1, 1, 1)), ("", (2, 1, 1)))
    assert not differ(("head", (1, 2, 2)), ("head", (1, 2, 2)))
    assert not differ(("", (1, 2, 2)), ("", (1, 1, 1)))
    assert not differ(("", None), ("", (1, 1, 1)))


class TestABackendThatQueues:
    A, B = (GroupId(label, 1, (0, 1)) for label in "ab")

    def queue(self, *orders, streams=(0, 0), synchronous=True):
        ranks = Ranks(2)
        for rank, groups in enumerate(orders):
            for group, stream in zip(groups, itertools.cycle(streams)):
                serial = ranks.call(rank, Call("all_reduce", group, stream=stream))
                if synchronous:
                    ranks.write(rank, events.StreamWaits, stream, serial)
        return ranks

    def test_calls_in_one_order_pair_up(self):
        order = [self.A, self.B, self.A] * 3
        assert self.queue(order, order).ledger().open_calls() == []

    def test_opposite_orders_on_one_stream_are_a_deadlock_though_no_thread_waits(self):
        ledger = self.queue([self.A, self.B], [self.B, self.A]).ledger()
        fault = diagnose(ledger, [], OWN, 300)
        assert not fault.doubts
        assert [fault.waits[rank].entry.call.group for rank in (0, 1)] == [self.A, self.B]
        assert "in one order" in explain(fault, ledger, [], "the test").remedy

    def test_opposite_orders_pair_up_if_nothing_holds_a_stream_up(self):
        orders = [self.A, self.B], [self.B, self.A]
        assert self.queue(*orders, synchronous=False).ledger().open_calls() == []
        assert self.queue(*orders, streams=(0, 1)).ledger().open_calls() == []

    def test_a_call_that_needs_a_finished_rank_is_certain_without_a_wait(self):
        fault = diagnose(self.queue([self.A], []).ledger(), [1], OWN, 300)
        assert (type(fault), fault.doubts) == (Abandoned, ())

    def test_hosts_that_stand_still_behind_their_streams_are_a_deadlock_in_doubt(self):
        """A host that waits for its GPU spins or sleeps, as CUDA's scheduling flags decide."""
        ranks = self.queue([self.A, self.B], [self.B])
        for activity, stuck in (("running", False), ("asleep", True), ("spinning", True)):
            for rank in (0, 1):
                ranks.sample(rank, activity)
            fault = diagnose(ranks.ledger(), [], OWN, 300)
            assert (fault is not None) == stuck
        assert {doubt.kind for doubt in fault.doubts} == {"unseen"}

    def run_ahead(self, program, random):
        """Queue each rank's whole program. Yield the ledger as it reads the journals piecemeal."""
        ranks, ledger = Ranks(len(program)), Ledger(len(program))
        for rank, calls in enumerate(program):
            for call in calls:
                ranks.write(rank, events.StreamWaits, 0, ranks.call(rank, replace(call, stream=0)))
        while unread := [rank for rank, news in enumerate(ranks.unread) if news]:
            rank = random.choice(unread)
            ledger.apply(rank, [ranks.unread[rank].pop(0)])
            yield ledger

    @settings(max_examples=200)
    @given(sound_programs(), RANDOMS)
    def test_a_sound_program_is_never_a_cycle_and_leaves_nothing_open(self, program, random):
        for ledger in self.run_ahead(program, random):
            assert not ledger.stream_cycle()
            assert all(call.missing for call in ledger.open_calls())
        assert not any(record.unpaired for record in ledger.ranks)

    def test_a_ring_in_which_all_receive_first_is_a_deadlock(self):
        world = GroupId("default", 1, (0, 1, 2))
        program = [
            [Call("recv", world, peer=(rank - 1) % 3), Call("send", world, peer=(rank + 1) % 3)]
            for rank in range(3)
        ]
        *_, ledger = self.run_ahead(program, Random(0))
        waits = diagnose(ledger, [], OWN, 300).waits
        assert {rank: call.missing for rank, call in waits.items()} == {0: {2}, 1: {0}, 2: {1}}

    def test_a_recv_needs_the_rank_that_its_send_stands_behind(self):
        world, pair = GroupId("default", 1, (0, 1, 2)), GroupId("pair", 1, (1, 2))
        sender = [Call("all_reduce", pair), Call("send", world, peer=0)]
        *_, ledger = self.run_ahead([[Call("recv", world, peer=1)], sender, []], Random(0))
        assert {call.entry.call.kind: call.missing for call in ledger.open_calls()} == {
            "recv": {2},
            "all_reduce": {2},
        }
