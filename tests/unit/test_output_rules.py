"""The judge of what the runs of `assert_same_training` have given out."""

from types import SimpleNamespace

import pytest

from pytest_ddp._state.compare import Tolerance
from pytest_ddp.checks.outputs import Outputs, output_differences


def differences(ours, theirs, *, logged=True, key="loss"):
    def outputs(size, value):
        run = SimpleNamespace(group=None, id="run", ranks=[0], history=[{key: value}])
        return Outputs("here", size, [] if logged else [{key: value}], [run] * logged)

    return output_differences(outputs(2, ours), outputs(1, theirs), Tolerance(1e-9))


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
    ("value", "cause"), [(2.015, "a sum"), (2.03, "alone"), (0.504, "share"), (0.508, "alone")]
)
def test_a_factor_of_the_world_size_in_an_output(value, cause):
    assert cause in differences(value, 1.0)[0].cause.text


@pytest.mark.parametrize(
    ("key", "value", "is_a_reading"),
    [("time", 0.25, True), ("time", 0.255, False), ("mem", 0.255, True), ("mem_loss", 1.0, False)],
)
def test_readings(key, value, is_a_reading):
    assert differences(value, 7.0, key=key)[0].is_a_reading == is_a_reading
