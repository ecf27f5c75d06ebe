"""The judge of what the runs of `assert_same_training` have given out."""

import datetime
import pickle
import resource
import time
from time import perf_counter
from types import SimpleNamespace

import numpy
import pytest
import torch

from pytest_ddp._common import unpatched
from pytest_ddp._probe.skew import skewed_readings
from pytest_ddp._protocol.jobs import HeldValue
from pytest_ddp._protocol.outputs import (
    DroppedRow,
    Evaluation,
    OwnLoss,
    RankOutputs,
    SmallReduction,
)
from pytest_ddp._rules import outputs as rules
from pytest_ddp._rules.outputs import OutputDifference, OutputJudge
from pytest_ddp._state import shards
from pytest_ddp._state.compare import Tolerance
from pytest_ddp._state.job_files import JobFiles
from pytest_ddp.checks.output_pairs import UNJOINED, OutputPair, Outputs


def differences(ours, theirs, *, logged=True):
    def outputs(size, value):
        run = SimpleNamespace(group=None, id="run", ranks=[0], history=[{"n": value}])
        ranks = [RankOutputs()] * size
        return Outputs("here", ranks, [] if logged else [{"n": value}], [run] * logged)

    return OutputPair(outputs(2, ours), outputs(1, theirs), Tolerance(1e-9)).differences()


def judge(ours=None, theirs=None, second=None, trainer=""):
    ranks = [RankOutputs(**ours or {}), RankOutputs(**second or ours or {})]
    return OutputJudge(ranks, [RankOutputs(**theirs or {})], 1e-6, trainer)


def number(value, other, source="file", name="args.n"):
    return OutputDifference(source, name, "differs", value, other)


@pytest.mark.parametrize(
    ("ours", "theirs", "agree"),
    [
        (0.124, 0.123, True),
        (0.125, 0.123, False),
        (0.13, 0.12, False),
        (0.123457, 0.123456, True),
        (0.1234568, 0.1234567, False),
        (10**12 + 1, 10**12, False),
    ],
)
def test_a_logged_value_may_be_rounded_either_way(ours, theirs, agree):
    assert (not differences(ours, theirs)) == agree


def test_a_returned_count_must_be_equal():
    assert differences(10**12 + 1, 10**12, logged=False)
    assert not differences(10**12 + 0.5, 10**12, logged=False)


@pytest.mark.parametrize(
    ("value", "cause"), [(2.015, "a sum"), (2.03, ""), (0.504, "share"), (0.508, "")]
)
def test_a_factor_of_the_world_size_in_an_output(value, cause):
    text = judge().cause(number(value, 1.0)).text
    assert cause in text if cause else not text


def test_what_records_the_launch():
    assert judge().excuse(number(2, 1, "returned"))
    assert not judge().excuse(number(2.0, 1.0))
    launched = judge({"arguments": [3, 4]}, {"arguments": [3, 8]})
    assert launched.excuse(number(4, 8, "logged"))
    assert not launched.excuse(number(3, 8, "logged"))


def test_a_setting_is_excused_only_in_a_file_and_under_its_own_name():
    held = judge({"settings": {"n": [4]}}, {"settings": {"n": [8]}})
    assert held.excuse(number(4, 8)) == rules.SETTING
    for found in number(4, 8, "returned"), number(4, 8, name="time_steps"), number(4, 9):
        assert not held.excuse(found)


@pytest.mark.parametrize(
    ("value", "other", "is_own"),
    [
        (7.0, 13.0, True),
        (4.5, 12.0, True),
        (9.0, 24.0, True),
        (2.0, 13.0, False),
        (26.0, 13.0, False),
    ],
)
def test_an_own_loss_is_over_the_same_steps_in_both_runs(value, other, is_own):
    def losses(*values):
        return {"losses": [OwnLoss(step, loss, 4) for step, loss in enumerate(values)]}

    own = judge(losses(2.0, 7.0), losses(11.0, 13.0))
    assert bool(own.excuse(number(value, other))) == is_own
    assert not own.excuse(number(value, other, "logged"))


def test_a_loss_scale_may_differ_only_after_an_overflow():
    scale = number(4.0, 8.0, "held", "scaler.scale")
    assert not judge().excuse(scale)
    assert judge({"has_overflowed": True}).excuse(scale) == rules.LOSS_SCALE


@pytest.mark.parametrize(
    ("place", "later", "is_named"),
    [("a:1", [9, 3], True), ("a:1", [9, 1], False), ("a:2", [6, 2], True), ("a:2", [7, 2], False)],
)
def test_totals_that_are_reduced_twice(place, later, is_named):
    calls = [SmallReduction("a:1", [3, 1]), SmallReduction(place, later)]
    assert ("twice" in judge({"reductions": calls}).cause(number(5.0, 4.0)).text) == is_named


@pytest.mark.parametrize(
    ("samples", "value", "is_named"), [(7, 7.5, True), (7, 8, True), (7, 9, False), (8, 7.5, False)]
)
def test_padding_is_named_only_if_there_is_some(samples, value, is_named):
    cause = judge({"evaluations": [Evaluation("a:1", samples, 8, True)]}).cause(number(value, 7))
    assert ("pads" in cause.text) == is_named


@pytest.mark.parametrize(
    ("trainer", "name", "evaluation", "severity"),
    [
        ("Trainer", "eval_loss", None, "warning"),
        ("Trainer", "log_history[2].test/wiki_loss", None, "warning"),
        ("Trainer", "eval_accuracy", None, "error"),
        ("Trainer", "retrieval_loss", None, "error"),
        ("Trainer", "eval_loss_scale", None, "error"),
        ("Lightning", "eval_loss", None, "error"),
        ("Lightning", "accuracy", Evaluation("a:1", 7, 8, True), "warning"),
        ("Lightning", "accuracy", Evaluation("a:1", 7, 8, False), "error"),
        ("", "accuracy", Evaluation("a:1", 7, 8, True), "error"),
    ],
)
def test_only_what_a_trainer_does_by_default_is_a_warning(trainer, name, evaluation, severity):
    own = judge({"evaluations": [evaluation] * bool(evaluation)}, trainer=trainer)
    assert own.cause(number(7.5, 7.0, name=name)).severity == severity


def test_a_logged_loss_of_one_rank_is_a_warning_and_a_sum_of_losses_an_error():
    ours, theirs = ({"losses": [OwnLoss(1, loss, 4)]} for loss in (7.0, 13.0))
    own = judge(ours, theirs, trainer="Trainer")
    assert own.cause(number(7.0, 13.0, "logged")).severity == "warning"
    assert own.cause(number(26.0, 13.0, "logged", "eval_loss")).severity == "error"


def test_dropped_rows_are_the_cause_for_their_own_key_only():
    dropping = judge({"dropped": {"val": DroppedRow("a:1", 4, 8)}})
    assert "behind" in dropping.cause(number(None, None, "logged", "val.loss")).text
    assert not dropping.cause(number(None, None, "logged", "value")).text


def test_held_shards_are_joined_and_flat_ones_left_out(tmp_path):
    def rank(name, values, start=None):
        shard = shards.store_shard(torch.tensor(values), str(tmp_path / name))
        if start is not None:
            shard.offsets, shard.whole_shape = [start], [2]
        return RankOutputs([HeldValue("parameter", "ema.w", "parameter ema.w", shard=shard)])

    def pair(*ranks):
        first = Outputs("there", [rank("whole", [1.5, 2.5])])
        return OutputPair(Outputs("here", list(ranks)), first, Tolerance(1e-6))

    assert not pair(rank("a", [1.5], 0), rank("b", [2.5], 1)).differences()
    assert pair(rank("a", [1.5], 0), rank("b", [3.5], 1)).differences()
    assert not pair(rank("a", [1.5, 2.5], 0), rank("b", [], 2)).differences()
    flat = pair(rank("a", [1.5]), rank("b", [2.5]))
    assert not flat.differences()
    assert flat.left_out[UNJOINED] == ["ema.w"]


def test_files_differ_in_rows_and_values_but_not_in_what_each_rank_keeps(tmp_path):
    def outputs(size):
        (folder := tmp_path / str(size)).mkdir()
        schedule = {"base_lrs": [0.1], "last_epoch": 3 * size}
        state = {"schedule": schedule, "seeds": [7 * size] * size, "rows": [1] * (size + 2)}
        torch.save(state | {"w": torch.full((2, 2), size)}, folder / "last.pt")
        for rank in range(size):
            (folder / f"log{rank}.json").write_text(f"[{size}]")
        (folder / ("best.json" if size == 1 else "notes.txt")).write_text("[1]")
        return Outputs("here", [RankOutputs()] * size, files=JobFiles([folder]))

    pair = OutputPair(outputs(2), outputs(1), Tolerance(1e-6))
    assert [found.name or found.file for found in pair.differences()] == ["best.json", "rows", "w"]
    pair.run.discard()
    pair.first.discard()


@pytest.mark.parametrize("clock", [0.0, 1.8e9])
def test_a_time_in_a_table_hides_no_other_number(tmp_path, clock):
    def outputs(name, loss, took):
        (folder := tmp_path / name).mkdir()
        numpy.save(folder / "history.npy", [[0, loss, clock + took]])
        returned = [{"row": torch.tensor([loss, took])}]
        return Outputs("here", [RankOutputs()], returned, files=JobFiles([folder]))

    runs = outputs("first", 0.5, 2.0), outputs("wrong", 0.6, 3.0), outputs("again", 0.5, 60.0)
    wrong, measured = (
        {found.name for found in OutputPair(run, runs[0], Tolerance(1e-6)).differences()}
        for run in runs[1:]
    )
    assert wrong - measured == {"[0][1]", "row[0]"}
    for run in runs:
        run.discard()


@pytest.mark.parametrize(
    ("saved", "report"),
    [
        ({"a": torch.ones(4)}, "b is in last.pt only there"),
        ({"a": torch.ones(2), "b": torch.ones(4)}, "one rank's share"),
        ({"flat": torch.ones(8)}, ""),
    ],
)
def test_a_checkpoint_that_has_only_a_part_of_the_model(tmp_path, saved, report):
    def outputs(label, size, state):
        (folder := tmp_path / label).mkdir()
        torch.save(state, folder / "last.pt")
        return Outputs(label, [RankOutputs()] * size, files=JobFiles([folder]))

    whole = outputs("there", 1, dict.fromkeys("ab", torch.ones(4)))
    pair = OutputPair(outputs("here", 2, saved), whole, Tolerance(1e-6))
    text = "".join(f"{found.message} {found.cause}" for found in pair.differences())
    assert report in text if report else not text
    pair.run.discard()
    whole.discard()


def test_only_the_job_sees_skewed_readings():
    def readings():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return time.time(), perf_counter(), datetime.datetime.now().timestamp(), peak

    before = readings()
    with skewed_readings():
        assert all(now > then + 60 for now, then in zip(readings(), before, strict=True))
        assert time.time() > unpatched.time.time() + 60
        assert pickle.loads(pickle.dumps(now := datetime.datetime.now())) == now
    assert datetime.datetime.now() < now
    assert perf_counter is time.perf_counter is unpatched.time.perf_counter
