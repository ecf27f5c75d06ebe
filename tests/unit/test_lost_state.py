"""Naming what a resume has lost, from iterations that are made by hand."""

from dataclasses import replace

import pytest
import torch

from pytest_ddp._probe.iterations import sketch_of
from pytest_ddp._protocol.resumes import WEIGHT, Iteration, LastState
from pytest_ddp._rules.lost_state import DIFFERS, RANDOM, Comparison
from pytest_ddp.trace import Trace
from pytest_ddp.trace.events import Recorded

KINDS = {
    "parameter w": WEIGHT, "momentum": "optimizer state", "last_epoch": "schedule",
    "scale": "loss scale", "running_mean": "buffer", "ema": "parameter",
}  # fmt: skip
DROPOUT = {"model_draws": [["train.py:9", "other"]]}


def state(step, **steps):
    values = {label: steps.get(label.split()[-1], step) for label in KINDS}
    return {
        label: sketch_of(kind, "w", torch.arange(4.0) + values[label])
        for label, kind in KINDS.items()
        if values[label] is not None
    }


def run(first, *, stale=None, **changes):
    """Go from step `first` to step 4. What is `stale` has the values of other steps."""
    iterations = [
        Iteration(
            step - first + 1,
            state(step, **stale or {}),
            generators=7,
            samples=[step],
            model_draws=[["train.py:9", str(step)]],
            settings={"lr of group 0": 1 / step},
        )
        for step in range(first, 5)
    ]
    records = [replace(iterations[0], **changes), *iterations[1:]]
    return [Recorded(0, record) for record in (*records, LastState(state(5, **stale or {})))]


def losses(resumed, whole=None):
    return Comparison(Trace([resumed]), Trace([whole or run(1)]), 1e-5).losses(kept=2)


def test_nothing_is_lost():
    assert losses(run(3)) == []


@pytest.mark.parametrize(
    ("changes", "cause", "remedy"),
    [
        ({"stale": {"w": 1}}, "lost the weights", "model's state_dict"),
        ({"stale": {"momentum": None}}, "momentum is missing", "optimizer.state_dict"),
        ({"stale": {"last_epoch": 1}}, "lost the schedule", "scheduler's"),
        ({"settings": {"lr of group 0": 1.0}}, "learning rate of group 0 is 1 in", "scheduler's"),
        ({"stale": {"scale": 1}}, "lost the loss scale", "GradScaler"),
        ({"stale": {"running_mean": 1}}, "running_mean differs", "this buffer"),
        ({"stale": {"ema": 1}}, "lost an EMA", "checkpoint too"),
        ({"stale": {"ema": 1, "running_mean": 1}}, "lost an EMA", "checkpoint too"),
        ({"samples": [1]}, "those of step 1, which it has already trained on", "position"),
        ({"samples": [99]}, "lost what its inputs are made from", "generator of your own"),
    ],
)
def test_each_loss_is_named_and_no_lost_generator_hides_it(changes, cause, remedy):
    for more in ({}, DROPOUT):
        first = losses(run(3, **changes, **more))[0]
        assert (first.code, cause in first.cause, remedy in first.remedy) == (DIFFERS, True, True)


def test_an_ema_that_is_restored_and_then_updated_otherwise():
    (first, *_) = losses(run(3, stale={"ema": 1}, state=state(3)))
    assert "its count of updates" in first.remedy


def test_a_lost_generator_alone():
    assert {loss.code for loss in losses(run(3, **DROPOUT))} == {RANDOM}


@pytest.mark.parametrize(
    ("whole", "resumed", "code"),
    [
        ({"follows_draws": True}, {"generators": 8}, RANDOM),
        ({}, {"generators": 8}, DIFFERS),
        ({"indices": [5], "is_augmented": True}, {"indices": [5]}, RANDOM),
        ({"indices": [5], "is_augmented": True}, {"indices": [0]}, DIFFERS),
        (
            {"indices": [5], "shuffled_position": 0},
            {"indices": [2], "shuffled_position": 0},
            RANDOM,
        ),
        (
            {"indices": [5], "shuffled_position": 2},
            {"indices": [2], "shuffled_position": 0},
            DIFFERS,
        ),
    ],
)
def test_other_samples_may_come_from_other_random_numbers(whole, resumed, code):
    events = run(1)
    events[2] = Recorded(0, replace(events[2].record, **whole))
    assert losses(run(3, samples=[99], **resumed), events)[0].code == code


def test_a_save_amid_accumulation():
    whole = run(1)
    whole[2] = Recorded(0, replace(whole[2].record, samples=[30, 3]))
    assert "gradients that a step had accumulated" in losses(run(3), whole)[0].cause


def test_a_finished_job_that_trains_again():
    (loss,) = losses(run(4, state=state(5)))
    assert "with which the whole run has ended" in loss.cause


def test_steps_that_are_counted_twice():
    resumed, whole = (Trace([run(first, stale={"scale": None})]) for first in (3, 1))
    (loss,) = Comparison(resumed, whole, 1e-5).losses(kept=1)
    assert "from after step 2, and goes on as if it had taken 1" in loss.cause


@pytest.mark.parametrize(("on_rank_1", "differs"), [(None, False), ({"running_mean": 0}, True)])
def test_a_rank_may_take_over_the_buffers_of_rank_0(on_rank_1, differs):
    whole = Trace([run(1), run(1, stale={"running_mean": 9})])
    comparison = Comparison(Trace([run(3), run(3, stale=on_rank_1)]), whole, 1e-5)
    assert bool(comparison.last_differences()) == differs


def test_a_lost_ema_that_has_another_name_as_the_job_ends():
    both = run(3, stale={"ema": 1}), run(1)
    for *iterations, last in both:
        last.record.state["self.ema"] = last.record.state.pop("ema")
        for sketch in (last.record.state["self.ema"], *(i.record.state["ema"] for i in iterations)):
            sketch.identity = 5
    assert "lost an EMA" in losses(*both)[0].cause
