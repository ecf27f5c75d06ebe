"""Set-up for everything that `pytest` collects in this checkout."""

import importlib
import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")
pytest_plugins = ["harness"]
harness = importlib.import_module("harness")

os.environ["WANDB_ERROR_REPORTING"] = "false"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


#: These cases are shipped, and users' projects do not know our `slow` marker.
SLOW_CASES = ("test_one_run_per_rank.py", "test_wandb_broken_pipe.py")


def pytest_itemcollected(item):
    if item.path.name in SLOW_CASES:
        item.add_marker("slow")


def _skip_for_lack_of_a_gpu(*args, **kwargs):
    pytest.skip("in this release of torch, FSDP2 does not run on the CPU")


if not harness.FSDP_RUNS_ON_CPU:
    importlib.import_module("torch.distributed.fsdp").fully_shard = _skip_for_lack_of_a_gpu
