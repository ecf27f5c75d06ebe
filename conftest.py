"""Set-up for everything that `pytest` collects in this checkout."""

import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")
pytest_plugins = ["harness"]

os.environ["WANDB_ERROR_REPORTING"] = "false"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
