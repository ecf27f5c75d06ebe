"""Set-up for everything that `pytest` collects in this checkout."""

import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness", "terminal")
pytest_plugins = ["harness"]

os.environ["WANDB_ERROR_REPORTING"] = "false"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


#: These cases are shipped, and users' projects do not know our `slow` marker.
SLOW_CASES = (
    "test_half_a_checkpoint.py",
    "test_lightning_sigterm.py",
    "test_one_run_per_rank.py",
    "test_resume_on_more_ranks.py",
    "test_shards_overwritten.py",
    "test_wandb_broken_pipe.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # Most of these tests make CPU tensors, which an NCCL group would refuse.
    if os.path.exists("/dev/nvidiactl") and not config.getoption("--ddp-require-gpus"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_itemcollected(item):
    if item.path.name in SLOW_CASES:
        item.add_marker("slow")
