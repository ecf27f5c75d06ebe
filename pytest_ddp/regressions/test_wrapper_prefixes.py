"""Keys saved with `module.` or `_orig_mod.` match nothing, and a lenient load does not say so.

Also reported as https://github.com/Lightning-AI/pytorch-lightning/issues/17415.
"""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.strategies import SavedCheckpoint, saved_checkpoints

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/huggingface/pytorch-image-models/pull/2003",
    package="torch",
    affected=">=2.6",
)

PLAIN_LOAD = {"load_wrappers": (), "load_block_wrappers": (), "strict": False}
affected = saved_checkpoints(
    wrappers=st.lists(st.sampled_from(["ddp", "compile"]), min_size=1, unique=True),
    format="torch.save",
    helpers=False,
    optimizer=False,
    sharded=False,
    **PLAIN_LOAD,
)
seeded = settings(max_examples=6, derandomize=True, database=None, deadline=None)


def save_and_load(ddp: RankContext, saved: SavedCheckpoint, folder: Path) -> None:
    saved = replace(saved, world_size=ddp.world_size, load_world_size=ddp.world_size)
    saved.save(folder)
    saved.load(folder)


@seeded
@given(saved=affected)
@example(saved=SavedCheckpoint(wrappers=("compile",), strict=False))
@example(saved=SavedCheckpoint(wrappers=("ddp", "compile"), strict=False))
def test_nothing_is_loaded(
    ddp: RankContext, ddp_case: RegressionCase, ddp_tmp_path: Path, saved: SavedCheckpoint
) -> None:
    with ddp_case.reproduces(AssertionError, match="block.weight is not the saved value"):
        save_and_load(ddp, saved, ddp_tmp_path)


@seeded
@given(saved=affected)
def test_remedy_is_to_save_the_unwrapped_model(
    ddp: RankContext, ddp_tmp_path: Path, saved: SavedCheckpoint
) -> None:
    save_and_load(ddp, replace(saved, wrappers=(), block_wrappers=()), ddp_tmp_path)
