"""Kill `train.py` at each moment of its saves, and start it again on fewer ranks."""

from pathlib import Path

from pytest_ddp.checks import assert_survives_preemption

JOB = [Path(__file__).with_name("train.py"), "--out", "{folder}"]


def test_it_survives(ddp_group):
    assert_survives_preemption(ddp_group.using(world_size=2), JOB, resume_world_size=1)
