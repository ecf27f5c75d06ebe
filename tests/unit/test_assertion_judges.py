"""The comparer and the judges of the `assert_*` functions, at each side of their thresholds."""

from pathlib import Path

import pytest
import torch

from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._state.compare import EXACT, Gap, Tolerance, difference
from pytest_ddp.checks import gradient_faults, in_sync, partitions, resumes, single_writer
from pytest_ddp.checks.epoch_samples import EpochSamples
from pytest_ddp.checks.gradient_faults import GradientPair, Trial, TrialStep
from pytest_ddp.checks.in_sync import RankDifference
from pytest_ddp.checks.resumes import Change, Divergence, ResumeEvidence
from pytest_ddp.checks.single_writer import RankWrites
from pytest_ddp.trace.finding import LikelyCause

LABELS = "here", "there"
RIGHT = torch.tensor([1.0, -1.0] * 4, dtype=torch.float64)
#: Noise of size 1 that is no multiple of `RIGHT`.
NOISE = torch.ones(8, dtype=torch.float64)


def codes(findings):
    return [finding.code for finding in findings]


def test_a_difference_never_shows_two_equal_values():
    one = torch.tensor(1.0, dtype=torch.float64)
    assert "1.000000000001 here, 1 there" in difference(one + 1e-12, one, EXACT, LABELS)
    assert "xa here, and ...x" in difference("x" * 999 + "a", "x" * 999 + "b", EXACT, LABELS)
    assert difference(RIGHT, "None", EXACT, LABELS) == "is float64[8] here, and None there"


def test_values_that_are_not_finite_widen_no_tolerance():
    one, other = torch.tensor([[torch.nan, torch.inf, 1], [torch.nan, torch.inf, 2]])
    assert not difference(one, one.clone(), EXACT, LABELS)
    assert difference(one, other, Tolerance(0.1), LABELS)


def test_a_tolerance_limits_the_mean_error_or_the_worst():
    off = RIGHT + torch.eye(8)[0] * 0.02
    assert not difference(off, RIGHT, Tolerance(0.01), LABELS)
    assert difference(off, RIGHT, Tolerance(0.01, of_each_element=True), LABELS)


def trial(*steps, dtype=torch.float32, row_counts=(2, 2), **facts):
    """Each step maps names to the ranks' gradient and the right one."""
    made = [
        TrialStep({0: {name: GradientPair(Gap.between(*pair)) for name, pair in step.items()}})
        for step in steps
    ]
    shapes = {name: right.shape for name, (_, right) in steps[0].items()}
    dtypes = dict.fromkeys(shapes, dtype)
    return Trial(Parallelism("DDP"), 2, list(row_counts), shapes, dtypes, steps=made, **facts)


def findings(*steps, **facts):
    return list(gradient_faults.judge(trial(*steps, **facts)))


@pytest.mark.parametrize(
    ("dtype", "relative", "floor"),
    [
        (torch.float64, 1e-9, 1e-13),
        (torch.float32, 1e-4, 2e-6),
        (torch.float16, 1e-2, 1e-3),
        (torch.bfloat16, 5e-2, 8e-3),
        (torch.float8_e4m3fn, 0.2, 5e-2),
    ],
)
@pytest.mark.parametrize(("share", "expected"), [(0.95, []), (1.05, ["wrong-gradient"])])
def test_the_tolerance_of_each_dtype(dtype, relative, floor, share, expected):
    scaled = {"w": (RIGHT * (1 + share * relative), RIGHT)}
    assert codes(findings(scaled, dtype=dtype)) == expected
    near_zero = {"w": (RIGHT, RIGHT), "b": (share * floor * NOISE, 0 * RIGHT)}
    assert codes(findings(near_zero, dtype=dtype)) == expected


@pytest.mark.parametrize(
    ("size", "noise", "fails"), [(4, 0, True), (3, 0, False), (4, 1.9e-4, True), (4, 2.1e-4, False)]
)
def test_a_clean_multiple_of_a_tiny_gradient_is_no_rounding(size, noise, fails):
    tiny, got = 1e-7 * RIGHT[:size], 2e-7 * (RIGHT + noise * NOISE)[:size]
    assert bool(findings({"w": (RIGHT, RIGHT), "b": (got, tiny)})) == fails


@pytest.mark.parametrize(("size", "fails"), [(2.1e-6, True), (1.9e-6, False)])
def test_a_gradient_that_is_zero_fails_at_any_tolerance(size, fails):
    step = {"w": (RIGHT, RIGHT), "b": (0 * RIGHT, size * RIGHT)}
    assert bool(findings(step, dtype=torch.bfloat16)) == fails


@pytest.mark.parametrize(("factor", "cause"), [(2.0019, "world size (2)"), (2.0021, "2.002 times")])
def test_a_factor_of_the_world_size(factor, cause):
    assert cause in findings({"w": (factor * RIGHT, RIGHT)})[0].cause


@pytest.mark.parametrize(
    ("gap", "code"), [(0.95e-3, "wrong-gradient"), (1.05e-3, "unfair-comparison")]
)
def test_references_that_disagree_make_the_comparison_unfair(gap, code):
    made = trial({"w": (RIGHT + NOISE, RIGHT)})
    made.steps[0].pairs[1] = {"w": GradientPair(Gap.between(RIGHT + NOISE, RIGHT * (1 + gap)))}
    assert codes(gradient_faults.judge(made)) == [code]


@pytest.mark.parametrize(
    ("factors", "elements", "is_common"),
    [([3, 3.005], 2, True), ([3, 3.007], 2, False), ([3], 1, False), ([2], 1, True)],
)
def test_when_gradients_share_a_factor(factors, elements, is_common):
    facts = {"sizes": (2, 2), "rtol": 1e-3, "parallelism": Parallelism(), "rescales": False}
    cause = gradient_faults.explain_common_factor(factors, element_count=elements, **facts)
    assert (cause is not None) == is_common


def test_the_closest_that_a_factor_must_fit():
    assert Gap.between(RIGHT + 0.9e-6 * NOISE, RIGHT).factor(0)
    assert Gap.between(RIGHT + 1.1e-6 * NOISE, RIGHT).factor(0) is None


def test_a_bad_start_and_an_unfair_step_hide_no_wrong_gradient():
    unfair, doubled = {"w": (RIGHT + NOISE, RIGHT)}, {"w": (2 * RIGHT, RIGHT)}
    found = findings(unfair, unfair, doubled, row_counts=(3, 2), weight_difference="w differs")
    assert codes(found) == ["replicas-differ", "unfair-comparison", "wrong-gradient"]


@pytest.mark.parametrize("right", [0 * RIGHT, RIGHT / 0])
def test_gradients_on_which_any_runs_agree_do_not_pass(right):
    assert codes(findings({"w": (right, right)})) == ["single-process-fails"]


def test_buffers_and_values_are_findings_beside_the_trained_state():
    kinds = "parameter", "buffer", "optimizer state", "value", "gradient"
    differences = {kind: RankDifference(f"{kind} differs", [[0], [1]]) for kind in kinds}
    differences["gradient"].cause = LikelyCause("never reduced", "reduce it")
    found = list(in_sync.judge(differences))
    assert [finding.message.split()[-2] for finding in found] == ["parameter", "buffer", "value"]
    assert found[0].cause == "never reduced"


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (RIGHT / 2.019, "factor of the world size"),
        (RIGHT / 2.021, None),
        (RIGHT + 4 * 2**-23, "rounding error"),
        (RIGHT + 5 * 2**-23, None),
    ],
)
def test_causes_that_the_values_show(other, cause):
    found = in_sync.evident_cause(Gap.between(RIGHT, other), "float32", 2)
    assert cause in found.text if cause else found is None


def epoch(first, second, size, **options):
    steps = {rank: [[key] for key in keys] for rank, keys in enumerate((first, second))}
    return codes(partitions.judge_epoch(EpochSamples(steps, list(range(size))), 0, **options))


def test_less_than_a_step_may_be_padded_or_dropped():
    assert epoch([0, 2], [1, 0], 3) == epoch([0, 2], [1, 3], 5) == ["inexact-shards"]
    assert epoch([0, 2], [1, 0], 3, exact=False) == epoch([0, 2], [1, 3], 5, exact=False) == []
    assert epoch([0, 2, 1], [1, 3, 0], 4, exact=False) == ["same-samples"]
    assert epoch([0, 2], [1, 3], 6, exact=False) == ["unread-samples"]
    assert epoch([0, 2], [1], 6) == ["unread-samples", "uneven-shards"]
    assert epoch([0, 4, 8], [1, 5, 0], 9) == ["unread-samples"]  # A sampler for four ranks.


def test_ranks_that_take_one_share_have_not_shuffled_differently():
    samples = EpochSamples({rank: [[0], [2]] for rank in (0, 1)}, [0, 1, 2, 3])
    (found,) = partitions.judge_epoch(samples, 0)
    assert "same share" in found.cause


@pytest.mark.parametrize(("size", "enough"), [(90, 10), (12, 4), (3, 2)])
def test_how_many_moved_samples_show_another_order(size, enough):
    def judge(moved):
        other = {key: key + size * (key < moved) for key in range(size)}
        indices = {0: {key: key for key in range(size)}, 1: other}
        samples = EpochSamples({0: [[0]], 1: [[1]]}, [0, 1], indices=indices)
        return codes(partitions.judge_epoch(samples, 0))

    assert (judge(enough - 1), judge(enough)) == ([], ["same-samples"])


WEIGHT, MOMENT, MEAN = (
    Change(kind, kind, "differs", [1]) for kind in ("parameter", "optimizer state", "buffer")
)


def test_a_resume_that_differs_always_gives_a_finding():
    evidence = ResumeEvidence(2, Divergence(3, [WEIGHT]))
    assert codes(resumes.judge(evidence)) == ["random-state-not-restored"]


def test_an_entry_that_is_equal_again_after_a_step_is_not_the_cause():
    divergence = Divergence(3, [WEIGHT, MOMENT])
    evidence = ResumeEvidence(
        2, divergence, with_random_state=divergence, after_load=[MEAN, MOMENT]
    )
    (finding,) = resumes.judge(evidence)
    assert finding.cause == "right after the load, on rank 1 optimizer state differs. Also: buffer"


def test_several_writers_hide_no_unknown_one():
    own = RankWrites({"out/a"}, set(), {"out/a", "out/b"}, None)
    found = single_writer.judge(Path("/out"), {0: own, 1: own}, [], per_file=False)
    assert codes(found) == ["several-writers", "unknown-writer"]
