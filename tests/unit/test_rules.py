"""The rules for replicas, samples and random numbers, and a trace's views, on made-up events."""

import itertools
import random

import pytest

from pytest_ddp._common.stacks import Frame
from pytest_ddp._rules.randomness import check_rng
from pytest_ddp._rules.recording import Collector
from pytest_ddp._rules.replicas import check_sync, left_out
from pytest_ddp._rules.samples import check_data, shared_samples
from pytest_ddp.trace import Finding, Trace, events
from pytest_ddp.trace.calls import DDP_CONSTRUCTOR, Call, GroupId, TensorSpec
from pytest_ddp.trace.records import (
    Augmentation,
    Epoch,
    LoopRecord,
    ParameterSample,
    RandomDraw,
    Replica,
    ReplicaSample,
    ReplicaUpdate,
    Samples,
    TrainedBatch,
    TrainedModel,
)

SERIALS = itertools.count(1)


def trace_of(*ranks):
    return Trace(
        [[e if isinstance(e, tuple) else events.Recorded(0, e) for e in own] for own in ranks]
    )


def codes(findings):
    return [finding.code for finding in findings]


def call(kind, line=1, size=4, **fields):
    gives, site = ((TensorSpec("float32", (size,)),),), Frame("train.py", line, "main")
    made = Call(kind, GroupId("default", 1, (0, 1)), gives, site=site, **fields)
    return events.CallBegan(0, 0, next(SERIALS), made)


def replica(rank, states, number=0, name="", values=None):
    """`states` has a word for each step, with its states before and after, and then the last."""
    *steps, final = states.split()
    spread = {"unwrapped": name, "elements": 4} if name else {"wrapper": "DDP"}
    yield Replica(number, f"model {number}", rank, [0, 1], **spread)
    for step, (before, after) in enumerate(steps, 1):
        yield ReplicaUpdate(number, step, "train.py:9", before, after, after, {}, [])
    sample = ParameterSample(final, values or [float(rank)], is_whole=True, total=0.0)
    yield ReplicaSample(number, final, {name or "weight": sample}, is_final=True)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("ab bc c", "ab bc c", []),
        ("ab bc c", "ab c", []),  # One has joined, and is sent the last weights.
        ("ax by c", "av bw c", []),  # Each updates a part, and they exchange the results.
        ("ab bc c", "ab bd d", [2]),
        ("ab c", "xy c", [1]),
        ("ab b", "a", [1]),
        ("ab bc cd e", "ab bx xy e", [2]),  # They are made equal again, too late.
    ],
)
def test_replicas(one, other, expected):
    findings = check_sync(trace_of(replica(0, one), replica(1, other)))
    assert [finding.step for finding in findings] == expected


@pytest.mark.parametrize(
    ("at_first", "cause"),
    [("head", "weight became trainable after the model was wrapped"), ("weight", "never reduced")],
)
def test_a_parameter_that_is_unfrozen_after_the_wrapping(at_first, cause):
    first = ReplicaSample(0, "a", {at_first: ParameterSample("a", [0.0], True, 0.0)}, False)
    ranks = [list(replica(rank, f"ab b{x} {x}")) for rank, x in enumerate("xy")]
    (found,) = check_sync(trace_of(*([own[0], first, *own[1:]] for own in ranks)))
    assert cause in found.cause


@pytest.mark.parametrize(
    ("skipping", "mode", "step", "cause"),
    [
        ([1], "train", 2, "rank 1 ran a forward pass (train.py:7) and skipped its backward pass"),
        ([0], "no_sync", 1, "rank 0 ran a forward pass"),
        ([0, 1], "train", 2, "never reduced"),
        ([1], "no_grad", 2, "never reduced"),
        ([1], "train", 3, "never reduced"),
    ],
    ids=["one rank", "accumulating", "both ranks", "an evaluation", "after they diverged"],
)
def test_a_skipped_backward_pass_before_the_replicas_diverge(skipping, mode, step, cause):
    collector = Collector(2)
    for rank, x in enumerate("xy"):
        own = [events.OptimizerStepped(0, number, False) for number in (1, 2)]
        own.insert(step - 1, events.ForwardBegan(0, mode, "train.py:7", 2, False, rank in skipping))
        own += [events.Recorded(0, record) for record in replica(rank, f"ab b{x} {x}")]
        assert list(collector.tap(rank, own)) == own
    (found,) = check_sync(collector.trace())
    assert cause in found.cause


def test_each_model_has_its_own_finding_and_the_earliest_comes_first():
    ranks = (
        [*replica(rank, f"ab b{x} {x}"), *replica(rank, f"a{x} {x}", 1, "head.bias")]
        for rank, x in enumerate("xy")
    )
    assert codes(check_sync(trace_of(*ranks))) == ["unwrapped-parameter", "replicas-differ"]


@pytest.mark.parametrize(
    ("other", "shown"), [(1 + 1e-9, "1 on rank 0, 1.000000001 on"), (1.0, "bits")]
)
def test_two_equal_numbers_are_never_shown_as_a_difference(other, shown):
    (found,) = check_sync(
        trace_of(replica(0, "ab b", values=[1.0]), replica(1, "ac c", values=[other]))
    )
    assert shown in found.message


@pytest.mark.parametrize(
    ("made", "is_wrapped", "is_local"),
    [
        (call("send"), False, True),
        (call("send"), True, False),
        (call("send", size=1), False, False),
        (call("all_reduce", is_on_activations=True), False, True),
        (call("all_gather"), True, True),
        (call("all_gather", size=8), False, False),
        (call("all_gather", is_on_activations=True), True, False),
        (call("all_reduce", size=1, is_on_activations=True), False, False),
        (call("all_reduce"), False, False),
    ],
)
def test_a_layer_that_starts_apart_is_local_only_on_evidence(made, is_wrapped, is_local):
    ranks = (
        [*replica(rank, f"{x}{x.upper()} z{x}", 1, "expert.weight"), made, *replica(rank, "ab b")][
            : None if is_wrapped else 4
        ]
        for rank, x in enumerate("xy")
    )
    trace = trace_of(*ranks)
    assert ("expert.weight" in left_out(trace)) == is_local
    assert ("unwrapped-parameter" in codes(check_sync(trace))) != is_local


@pytest.mark.parametrize(
    ("states", "is_local"),
    [(("ax x", "by y"), True), (("ax x", "ay y"), False), (("ax y", "bx z"), False)],
    ids=["expert", "starts equal", "has one gradient"],
)
def test_what_an_all_to_all_excuses(states, is_local):
    ranks = [list(replica(rank, own, 0, "expert.weight")) for rank, own in enumerate(states)]
    for own in ranks:
        own[0].may_be_expert = True
    assert codes(check_sync(trace_of(*ranks))) == [
        "unchecked" if is_local else "unwrapped-parameter"
    ]
    assert codes(check_sync(trace_of(*ranks), infers_local=False)) == ["unwrapped-parameter"]


def test_an_option_alone_does_not_judge_training_with_no_wrapper():
    ranks = (replica(r, f"a{x} {x}", 0, "head.weight") for r, x in enumerate("xy"))
    trace = trace_of(*ranks)
    assert codes(check_sync(trace)) == ["unwrapped-parameter"]
    assert codes(check_sync(trace, is_named=False)) == ["unchecked"]


def loop(batches=(), epochs=(), size=2):
    model = TrainedModel("model", True, list(range(size)), [])
    return [LoopRecord({"model": model}, list(batches), list(epochs))]


def batch(*keys, draws=(), epoch=0):
    return TrainedBatch(
        "model", "train.py:5", Samples(list(keys), True), 1, "", epoch, draws=list(draws)
    )


def epoch(indices, **fields):
    indices = list(indices)
    usual = {"model": "model", "is_finished": True, "dataset": "data", "never_repeats": True}
    return Epoch("train.py:4", False, samples=Samples(indices), indices=indices, **usual | fields)


@pytest.mark.parametrize(("alike", "expected"), [(5, ["same-samples"]), (4, [])])
def test_half_of_the_batches_must_be_equal(alike, expected):
    own = [batch(n, n + 100) for n in range(10)]
    other = own[:alike] + [batch(-n) for n in range(alike, 10)]
    assert codes(check_data(trace_of(loop(own), loop(other)))) == expected


@pytest.mark.parametrize(("shared", "expected"), [(2, ["same-samples"]), (1, [])])
def test_only_the_samplers_padding_may_be_shared(shared, expected):
    shards = range(10), range(10 - shared, 20 - shared)
    assert codes(check_data(trace_of(*(loop(epochs=[epoch(s)]) for s in shards)))) == expected


@pytest.mark.parametrize(
    ("other", "cause"),
    [(range(20), "no DistributedSampler"), (range(10, 30), "shards overlap")],
    ids=["one training split", "two shards"],
)
def test_the_cause_of_shared_samples_in_a_subset(other, cause):
    epochs = (epoch(indices, size=30, sampler="RandomSampler") for indices in (range(20), other))
    (found,) = check_data(trace_of(*(loop(epochs=[own]) for own in epochs)))
    assert cause in found.cause


@pytest.mark.parametrize(
    ("length", "settings", "expected"),
    [(8, {}, ["same-order"]), (7, {}, []), (2, {"seed": 0}, ["same-order"]), (1, {"seed": 0}, [])],
)
def test_an_order_that_repeats_must_be_too_long_for_chance(length, settings, expected):
    shards = range(length), range(100, 100 + length)
    ranks = (loop(epochs=[epoch(s, shuffles=True, settings=settings)] * 2) for s in shards)
    assert codes(check_data(trace_of(*ranks))) == expected


def with_in_common(count, length=100):
    return range(length), range(length - count, 2 * length - count)


@pytest.mark.parametrize(
    ("one", "other", "known", "is_fault"),
    [
        (*with_in_common(5), {"are_varied": True}, True),
        (*with_in_common(4), {"are_varied": True}, False),
        (*with_in_common(10), {}, True),  # By chance, once in 1,024 times.
        (*with_in_common(9), {}, False),
        (range(4), range(4), {}, True),
        (range(3), range(3), {}, False),
        (range(2), range(2), {"are_varied": True, "are_whole": False}, True),
        (range(100), [*range(90), *range(200, 210)], {"are_whole": False}, True),
        (range(100), [*range(89), *range(200, 211)], {"are_whole": False}, False),
    ],
)
def test_where_shared_samples_become_a_fault(one, other, known, is_fault):
    assert bool(shared_samples(one, other, **known)) == is_fault


@pytest.mark.parametrize("values", [2, 10, 100, 10_000])
@pytest.mark.parametrize("count", [16, 64, 500])
def test_ranks_that_draw_at_random_seldom_seem_to_overlap(values, count):
    source = random.Random(0)
    draws = [[source.randrange(values) for _ in range(count)] for _ in range(400)]
    assert sum(map(bool, map(shared_samples, draws[::2], draws[1::2]))) <= 1
    assert shared_samples(draws[0], draws[0])


def noise(state, **fields):
    return RandomDraw("train.py:6", [4], state, **fields)


@pytest.mark.parametrize(
    ("draws", "expected"),
    [
        ([noise("a", is_certain=True, is_in_model=True)], ["same-dropout"]),
        ([noise("a", is_certain=True)], ["same-noise"]),
        ([noise("a")], []),  # It may be anything, unless the loop draws there again.
        ([noise("a"), noise("b")], ["same-noise"]),
        ([noise("a", is_certain=True, shared_with=[[0, 1, 2]])], []),
        ([noise("a", is_certain=True, shared_with=[[0, 1], [1, 2]])], []),
        ([noise("a", is_certain=True, shared_with=[[0, 1]])], ["same-noise"]),
    ],
)
def test_ranks_that_draw_alike(draws, expected):
    ranks = (
        loop([batch(10 * r + n, draws=[d]) for n, d in enumerate(draws)], size=3) for r in range(3)
    )
    assert codes(check_rng(trace_of(*ranks))) == expected


@pytest.mark.parametrize(("states", "expected"), [("ab", ["repeated-randomness"]), ("a", [])])
@pytest.mark.parametrize("in_loader", [False, True])
def test_one_state_alone_does_not_show_that_epochs_repeat(states, expected, in_loader):
    used = [Augmentation(None, "generator", state) for state in states if in_loader]
    epochs = [epoch([n, 1 - n], number=n + 1, augmentations=used) for n in range(2)]
    draws = [noise(state, is_certain=True) for state in states if not in_loader]
    batches = [batch(number, draws=draws, epoch=number) for number in (1, 2)]
    assert codes(check_rng(trace_of(loop(batches, epochs), loop()))) == expected


def test_ranks_that_share_no_model_are_unchecked():
    for rule in (check_data, check_rng, check_sync):
        assert codes(rule(trace_of(loop(size=1), loop(size=1)))) == ["unchecked"]


def test_the_views_of_steps():
    def stepped(number, rate):
        return events.OptimizerStepped(0, number, False, "train.py:9", (rate,))

    refused = call("reduce")
    (rank,) = trace_of([
        call("barrier"), stepped(1, 9.0), events.BodyBegan(0),
        call("broadcast", via=DDP_CONSTRUCTOR), call("all_reduce", 2), call("all_gather", 3),
        events.TrainingBegan(0), call("all_reduce", 5), stepped(1, 0.1), stepped(1, 0.2),
        refused, events.CallRefused(0, refused.serial),
        call("all_gather", 3), events.BatchTrained(0, ((8, 4),), ""), stepped(2, 0.3),
        call("barrier", 11),
    ]).ranks  # fmt: skip
    assert [step.learning_rates for step in rank.steps] == [[0.1, 0.2], [0.3]]
    lines = [[made.where for made in step.collectives] for step in rank.steps]
    assert lines == [["train.py:3", "train.py:5"], ["train.py:3"]]
    assert [[b.size for b in step.batches] for step in rank.steps] == [[], [8]]
    assert len(rank.collectives) == 6


def test_the_first_step_leaves_out_what_a_trainer_sets_up_from_the_same_line():
    def barrier(function):
        return call("barrier", stack=(Frame("trainer.py", 1, function),))

    first, second = (events.OptimizerStepped(0, n, False, "train.py:1", ()) for n in (1, 2))
    began = events.TrainingBegan(0)
    (rank,) = trace_of(
        [barrier("setup"), barrier("log"), began, first, barrier("log"), second]
    ).ranks
    assert [len(step.collectives) for step in rank.steps] == [1, 1]


def test_how_a_finding_reads():
    finding = Finding(
        "code", "it is wrong", details="a table", cause="why", remedy="how.", where="a.py:1"
    )
    assert str(finding) == "it is wrong (a.py:1) [code]\na table\nCause: why.\nRemedy: how."
    assert str(Finding("code", "at a.py:1", where="a.py:1")) == "at a.py:1 [code]"
