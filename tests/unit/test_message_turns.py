"""The order of sends and recvs on NCCL: the ledger against a simulator of NCCL's queues."""

from collections import Counter, defaultdict
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import WORLD, Ranks

from pytest_ddp._rules.ledger import Ledger
from pytest_ddp.trace.calls import Call


@st.composite
def programs(draw):
    """Each rank's turns, which are lists of calls. Every send has its recv, in any order."""
    calls, is_batched = [[] for _ in WORLD.members], draw(st.booleans())
    for _ in range(draw(st.integers(1, 6))):
        source, target, _ = draw(st.permutations(WORLD.members))
        calls[source].append(Call("send", WORLD, peer=target, is_unbuffered=draw(st.booleans())))
        calls[target].append(Call("recv", WORLD, peer=source))
    program = [[] for _ in calls]
    for turns, own in zip(program, calls, strict=True):
        for call in draw(st.permutations(own)):
            if is_batched and turns and draw(st.booleans()):
                turns[-1].append(replace(call, posted="later in a batch"))
            else:
                turns.append([replace(call, posted="first in a batch" if is_batched else "alone")])
    return program


def completes(program):
    """Start each queue's next turn once all calls of the one before have completed."""
    queues, counts = defaultdict(list), Counter()
    for rank, turns in enumerate(program):
        for turn in turns:
            numbered = []
            for call in turn:
                ends = (rank, call.peer) if call.kind == "send" else (call.peer, rank)
                counts[call.kind, ends] += 1
                numbered.append((call, (ends, counts[call.kind, ends])))
            queues[rank, turn[0].peer if turn[0].posted == "alone" else None].append(numbered)
    started = defaultdict(set)

    def is_done(call, message):
        return len(started[message]) == 2 or (call.kind == "send" and not call.is_unbuffered)

    for _ in range(counts.total() + 1):
        for queue in filter(None, queues.values()):
            for call, message in queue[0]:
                started[message].add(call.kind)
        for queue in filter(None, queues.values()):
            if all(is_done(*numbered) for numbered in queue[0]):
                del queue[0]
    return not any(queues.values())


@settings(max_examples=500)
@given(programs(), st.randoms(use_true_random=False))
def test_calls_stay_open_exactly_if_nccl_would_hang(program, random):
    ranks, ledger, is_sound = Ranks(3), Ledger(3), completes(program)
    for rank, turns in enumerate(program):
        for call in (call for turn in turns for call in turn):
            ranks.call(rank, call)
    while unread := [rank for rank, news in enumerate(ranks.unread) if news]:
        rank = random.choice(unread)
        ledger.apply(rank, [ranks.unread[rank].pop(0)])
        assert not (is_sound and ledger.stream_cycle())
    assert bool(ledger.stream_cycle()) == bool(ledger.open_calls()) == (not is_sound)
