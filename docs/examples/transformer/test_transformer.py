"""The tests that guard `train.py`. None of them knows of any particular bug."""

from pathlib import Path

import pytest
import torch

from pytest_ddp.checks import assert_same_training, assert_survives_preemption

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a newer torch")
TRAIN = Path(__file__).with_name("train.py")


@pytest.mark.ddp(world_size=4, check_sync=True, check_data=True, check_rng=True)
def test_replicas_samples_and_dropout(ddp_group, tmp_path):
    ddp_group.run_script(TRAIN, "--out", tmp_path)


def test_a_mesh_trains_as_one_rank_does(ddp_group):
    job = [TRAIN, "--out", "{folder}", "--dropout", 0]
    assert_same_training(ddp_group, job, world_sizes=(1, 4))


@pytest.mark.ddp(world_size=2)
def test_it_survives_a_kill(ddp_group):
    assert_survives_preemption(ddp_group, [TRAIN, "--out", "{folder}"])
