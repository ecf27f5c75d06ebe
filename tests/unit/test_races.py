"""Which file accesses are ordered, which moments are distinct, and when ranks stand still."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
from simulated import WORLD, FakeClock, Ranks

from pytest_ddp._protocol import watch
from pytest_ddp._protocol.watch import Stop
from pytest_ddp._rules.moments import (
    distinct_moments,
)
from pytest_ddp._rules.races import unordered_pairs
from pytest_ddp._rules.standstill import Standstill, longest_stop
from pytest_ddp.trace import Trace, events
from pytest_ddp.trace.calls import Call, GroupId
from pytest_ddp.trace.events import MAIN_THREAD, FileAccessed

BARRIER = Call("barrier", WORLD)


class FileRanks(Ranks):
    def __init__(self, size=3):
        super().__init__(size)
        self._counts = Counter()

    def access(self, rank, kind, path="/run/file", thread=MAIN_THREAD, **fields):
        self._counts[rank, kind] += 1
        self.write(rank, FileAccessed, thread, kind, path, kind, self._counts[rank, kind], "")
        self.unread[rank][-1] = self.unread[rank][-1]._replace(**fields)
        return self.unread[rank][-1]

    def pairs(self):
        found = unordered_pairs(Trace(self.unread))
        return [(one.earlier.event.kind, one.later.event.kind) for one in found]


def everyone(call):
    return list(zip(call.group.members, itertools.repeat(call)))


def message(sender, receiver):
    return [
        (sender, Call("send", WORLD, peer=receiver)),
        (receiver, Call("recv", WORLD, peer=sender)),
    ]


@pytest.mark.parametrize(
    ("calls", "is_ordered"),
    [
        ([], False),
        (everyone(BARRIER), True),
        (everyone(Call("barrier", WORLD, is_async=True)), False),
        (everyone(Call("all_reduce", WORLD)), True),
        (everyone(Call("all_reduce", WORLD, stream=1)), False),
        (everyone(Call("broadcast", WORLD, peer=0)), True),
        (everyone(Call("broadcast", WORLD, peer=1)), False),
        (everyone(Call("reduce", WORLD, peer=1)), True),
        (everyone(Call("reduce", WORLD, peer=0)), False),
        (everyone(Call("barrier", GroupId("other", 1, (1, 2)))), False),
        (message(0, 1), True),
        (message(1, 0), False),
        (message(0, 2) + message(2, 1), True),
        (message(2, 1) + message(0, 2), False),
    ],
)
def test_what_orders_a_read_on_rank_1_after_a_write_on_rank_0(calls, is_ordered):
    ranks = FileRanks()
    ranks.access(0, "create")
    for rank, call in calls:
        ranks.call(rank, call)
    ranks.access(1, "read")
    assert ranks.pairs() == ([] if is_ordered else [("create", "read")])


@pytest.mark.parametrize(
    ("first", "second", "conflicts"),
    [
        (("read", "/a/b"), ("read", "/a/b"), False),
        (("create", "/a/b"), ("create", "/a/c"), False),
        (("create", "/a/b"), ("list", "/a"), True),
        (("mkdir", "/a"), ("create", "/a/b"), True),
        (("mkdir", "/a"), ("create", "/ab"), False),
    ],
)
def test_which_accesses_bear_on_each_other(first, second, conflicts):
    ranks = FileRanks()
    ranks.access(0, *first)
    ranks.access(1, *second)
    assert bool(ranks.pairs()) == conflicts


def test_a_barrier_does_not_wait_for_another_thread():
    ranks = FileRanks()
    ranks.access(0, "create", thread=7)
    for rank, call in everyone(BARRIER):
        ranks.call(rank, call)
    ranks.access(1, "read")
    assert ranks.pairs() == [("create", "read")]


def test_a_loop_of_saves_is_folded():
    ranks, saves = FileRanks(), []
    for step in range(100):
        saves.append((0, ranks.access(0, "create", f"/run/step{step}", has_middle=True)))
        ranks.access(1, "read", f"/run/step{step}")
    assert len(ranks.pairs()) == 3
    moments = [(one.access.path, one.halfway) for one in distinct_moments(saves)]
    assert [path for path, half in moments if half] == [f"/run/step{n}" for n in (0, 1, 99)]
    assert [path for path, half in moments if not half] == [f"/run/step{9 * n}" for n in range(12)]


@pytest.mark.parametrize(
    "order",
    [
        watch.FileOrder(Stop(0, "0123abcd", 2), Stop(11, "ffffffff", 0)),
        watch.LateResult("0123abcd"),
        watch.SeparateInterpreters(),
        watch.SeparateInterpreters(same_seed=True),
    ],
)
def test_an_order_is_known_by_its_code(order):
    assert watch.parse_order(order.code) == order


def seconds_until_standstill(act):
    """Stop rank 0, and let rank 1 `act` once in each tenth of a second."""
    ranks, clock = FileRanks(2), FakeClock()
    standstill = Standstill(1.0, clock)
    standstill.see(0, ranks.access(0, "create", stops=True))
    for tick in itertools.count():
        clock.now = tick / 10
        ranks.sample(0, "asleep")
        act(ranks, standstill, tick)
        if standstill.is_reached(ranks.ledger(), finished=()):
            return clock.now


def test_a_rank_in_a_collective_has_gone_as_far_as_it_can():
    def wait(ranks, standstill, tick):
        ranks.sample(1, "locked") if tick else ranks.block_in(1, BARRIER)

    assert 0.2 <= seconds_until_standstill(wait) < 0.5  # It takes two samples after the stop.


@pytest.mark.parametrize(("activity", "holds_stream"), [("spinning", False), ("asleep", True)])
def test_so_has_a_rank_that_waits_for_its_gpu_behind_one(activity, holds_stream):
    def wait(ranks, standstill, tick):
        if not tick:
            serial = ranks.call(1, replace(BARRIER, kind="all_reduce", stream=0))
            if holds_stream:
                ranks.write(1, events.StreamWaits, 0, serial)
        ranks.sample(1, activity, is_runnable=activity == "spinning")

    assert seconds_until_standstill(wait) < 0.5


def test_so_has_a_rank_that_polls():
    def poll(ranks, standstill, tick):
        standstill.see(1, ranks.access(1, "look")._replace(time=tick * 10**8))
        ranks.sample(1, "running")

    assert 0.2 < seconds_until_standstill(poll) < 1


@pytest.mark.parametrize(("looks", "ticks_apart"), [(3, 1), (50, 0)])
def test_a_few_looks_or_quick_ones_are_no_polling(looks, ticks_apart):
    def look(ranks, standstill, tick):
        for number in range(0 if tick else looks):
            time = number * (ticks_apart * 10**9 + 2 * 10**6)
            standstill.see(1, ranks.access(1, "look")._replace(time=time))
        ranks.sample(1, "running", is_runnable=True)

    assert seconds_until_standstill(look) > 15


def test_a_rank_that_sleeps_gets_time_and_one_starved_of_cpu_gets_more():
    asleep = seconds_until_standstill(lambda ranks, *_: ranks.sample(1, "asleep"))
    starved = seconds_until_standstill(lambda r, *_: r.sample(1, "running", is_runnable=True))
    assert 3 < asleep < 15 == longest_stop(1.0) <= starved


def test_a_lock_is_no_standstill_while_another_thread_of_the_rank_can_run():
    assert seconds_until_standstill(lambda r, *_: r.sample(1, "locked", quiet=True)) < 0.5
    assert seconds_until_standstill(lambda r, *_: r.sample(1, "locked", quiet=False)) > 3


def test_a_stall_of_the_whole_machine_does_not_count_as_a_ranks_sleep():
    ranks, clock = FileRanks(2), FakeClock()
    standstill = Standstill(1.0, clock)
    standstill.see(0, ranks.access(0, "create", stops=True))
    for clock.now in (0.0, 0.1, 0.2, 0.3, 9.0):
        ranks.sample(0, "asleep")
        ranks.sample(1, "asleep")
        assert not standstill.is_reached(ranks.ledger(), finished=())


MAKEDIRS, MKDIR = {"ensures": "/"}, {}


@pytest.mark.parametrize(
    ("first", "others", "pairs"),
    [
        (MAKEDIRS, [("mkdir", "/a", MAKEDIRS), ("look", "/a", {}), ("create", "/a/b", {})], []),
        (MAKEDIRS, [("look", "/a", MAKEDIRS), ("mkdir", "/a/b", MAKEDIRS)], []),
        (MAKEDIRS, [("mkdir", "/a", {"ensures": "/a"}), ("list", "/", {})], []),
        (MAKEDIRS, [("look", "/a", {}), ("mkdir", "/a", MAKEDIRS)], ["look"]),
        (MAKEDIRS, [("mkdir", "/a/b", {"ensures": "/a/b"})], ["mkdir"]),
        (MAKEDIRS, [("mkdir", "/a", MKDIR), ("create", "/a/b", {})], ["mkdir"]),
        (MKDIR, [("mkdir", "/a", MAKEDIRS)], ["mkdir"]),
        (
            MAKEDIRS,
            [("mkdir", "/a", MAKEDIRS), ("rmdir", "/a", {}), ("look", "/a", {})],
            ["rmdir", "look"],
        ),
    ],
)
def test_a_folder_that_both_ranks_make_sure_of_needs_no_order(first, others, pairs):
    ranks = FileRanks()
    ranks.access(0, "mkdir", "/a", **first)
    for kind, path, fields in others:
        ranks.access(1, kind, path, existed=True, **fields)
    assert ranks.pairs() == [("mkdir", kind) for kind in pairs]
