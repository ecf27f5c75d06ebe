"""The diagnosis on generated programs, run by a simulator with Gloo's blocking rules."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_ddp._analyze.deadlocks import Abandoned, Cycle, diagnose
from pytest_ddp._analyze.explanation import explain
from pytest_ddp._analyze.ledger import Ledger, Mismatch
from pytest_ddp._observe.events import Call, GroupId, Shape

SHAPES = st.builds(Shape, st.sampled_from(["float32", "int64"]), st.sampled_from([(2,), (3, 4)]))


@st.composite
def sound_programs(draw):
    """Each rank's blocking calls. They come from one global order, so none can deadlock."""
    size = draw(st.integers(2, 5))
    world = GroupId("default", tuple(range(size)))
    program = [[] for _ in range(size)]
    for _ in range(draw(st.integers(1, 8))):
        members = draw(st.lists(st.integers(0, size - 1), min_size=2, unique=True))
        kind = draw(st.sampled_from(["all_reduce", "broadcast", "send"]))
        side = ((draw(SHAPES),),)
        if kind == "send":
            source, target = members[:2]
            program[source].append(Call("send", world, gives=side, peer=target))
            program[target].append(Call("recv", world, takes=side, peer=source))
            continue
        group = GroupId(str(sorted(members)), tuple(sorted(members)))
        extra = {"reduce_op": "SUM"} if kind == "all_reduce" else {"peer": members[0]}
        for rank in members:
            program[rank].append(Call(kind, group, side, side, place=f"f.py:{rank}", **extra))
    return program


def channel(rank, call):
    """What pairs calls up, with the ranks that take part."""
    if call.is_point_to_point:
        ends = (rank, call.peer) if call.kind == "send" else (call.peer, rank)
        return ("message", ends), ends
    return call.group, call.group.members


def simulate(program, random):
    """Run the program in a random order, with journals that arrive late, until nothing moves.

    Returns the first fault that the diagnosis reports, and whether every rank got to its end.
    """
    ranks = range(len(program))
    ledger, unread = Ledger(len(program)), [[] for _ in ranks]
    issued, finished = [[] for _ in ranks], set()

    def is_blocked(rank):
        if not issued[rank]:
            return False
        key, members = issued[rank][-1]
        own = issued[rank].count((key, members))
        return any(issued[member].count((key, members)) < own for member in members)

    while True:
        moves = [("run", r) for r in ranks if r not in finished and not is_blocked(r)]
        moves += [("read", r) for r in ranks if unread[r]]
        if not moves:
            return None, len(finished) == len(program)
        move, rank = random.choice(moves)
        if move == "read":
            ledger.read(rank, unread[rank].pop(0))
        elif len(issued[rank]) == len(program[rank]):
            finished.add(rank)
            ledger.read(rank, b"".join(unread[rank]))
            unread[rank].clear()
        else:
            call = program[rank][len(issued[rank])]
            issued[rank].append(channel(rank, call))
            unread[rank].append(b"D0 %s\n?0\n0\n" % call.to_json().encode())
            unread[rank].append(random.choice([b"W%d\n" % len(issued[rank]), b"W*\n"]))
        if fault := diagnose(ledger, finished, "own"):
            said = explain(fault, ledger, finished, "the test")
            assert said.rank in ranks
            assert "Remedy: " in said.body
            return fault, False


def choose_call(data, program):
    rank = data.draw(st.sampled_from([r for r, calls in enumerate(program) if calls]))
    return rank, data.draw(st.integers(0, len(program[rank]) - 1))


RANDOMS = st.randoms(use_true_random=False)


@settings(max_examples=200)
@given(sound_programs(), RANDOMS)
def test_a_sound_program_raises_no_alarm(program, random):
    assert simulate(program, random) == (None, True)


@given(sound_programs(), RANDOMS, st.data())
def test_an_altered_call_is_found_and_named(program, random, data):
    rank, index = choose_call(data, program)
    call = program[rank][index]
    (shape,) = (call.gives or call.takes)[0]

    def carrying(other):
        return {side: ((other,),) for side in ("gives", "takes") if getattr(call, side)}

    changes = {
        "dtype": carrying(shape._replace(dtype="int8")),
        "shape": carrying(shape._replace(dims=(7,))),
    }
    if call.kind == "all_reduce":
        changes |= {"reduce op": {"reduce_op": "MAX"}, "collective": {"kind": "reduce"}}
    if call.kind == "broadcast":
        changes["root"] = {"peer": min(set(call.group.members) - {call.peer})}
    aspect = data.draw(st.sampled_from(sorted(changes)))
    program[rank][index] = replace(call, place="planted", **changes[aspect])
    fault, _ = simulate(program, random)
    assert isinstance(fault, Mismatch)
    assert (fault.aspect, fault.calls[rank].place) == (aspect, "planted")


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


WORLD = GroupId("default", (0, 1, 2))


def test_waiting_for_a_running_rank_proves_nothing():
    ledger = Ledger(3)
    for rank in (0, 1):
        ledger.add(rank, Call("barrier", WORLD))
        ledger.read(rank, b"W1\n")
    assert diagnose(ledger, [], "own") is None
    assert isinstance(diagnose(ledger, [2], "own"), Abandoned)


def test_a_recv_from_any_source_needs_one_rank_that_can_go_on():
    ledger = Ledger(3)
    for rank, peer in ((0, None), (1, 0)):
        ledger.add(rank, Call("recv", WORLD, peer=peer))
        ledger.read(rank, b"W1\n")
    assert diagnose(ledger, [], "own") is None
    assert isinstance(diagnose(ledger, [2], "own"), Cycle)


def test_the_call_that_killed_a_rank_counts():
    ledger = Ledger(3)
    ledger.add(0, Call("barrier", WORLD))
    ledger.read(1, b"D0 %s\n?0\n" % Call("broadcast", WORLD, peer=0).to_json().encode())
    assert diagnose(ledger, [], "own") is None
    ledger.note_death(1)
    assert diagnose(ledger, [], "own").aspect == "collective"


def test_paired_calls_are_forgotten():
    ledger, call = Ledger(3), Call("barrier", WORLD)
    for _ in range(10_000):
        for rank in range(3):
            ledger.add(rank, call)
    ledger.add(0, call)
    assert [(u.position, u.missing) for u in ledger.unpaired()] == [(10_001, {1, 2})]
