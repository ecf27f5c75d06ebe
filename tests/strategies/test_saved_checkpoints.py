"""`saved_checkpoints` against torch's real saving and loading."""

import pickle

import pytest
import torch
from hypothesis import example, given, settings
from torch.distributed.checkpoint import CheckpointException

from pytest_ddp.strategies import SavedCheckpoint, saved_checkpoints

pytestmark = pytest.mark.filterwarnings("ignore")
DCP = {"format": "dcp", "optimizer": True}


def load(saved, folder):
    try:
        saved.load(folder)
    except AssertionError:
        return "silently wrong"
    except (Exception, CheckpointException) as error:
        return "error" if saved.expected.matches(error) else repr(error)
    return "correct"


@pytest.mark.slow
@pytest.mark.ddp(backend="gloo")
@settings(max_examples=40)
@given(saved=saved_checkpoints())
@example(saved=SavedCheckpoint(wrappers=("compile", "ddp")))
@example(saved=SavedCheckpoint(block_wrappers=("compile",), strict=False))
@example(saved=SavedCheckpoint(sharded=True))
@example(saved=SavedCheckpoint(sharded=True, load_world_size=3))
@example(saved=SavedCheckpoint(**DCP))
@example(saved=SavedCheckpoint(**DCP, helpers=True, strict=False, wrappers=("ddp", "activation")))
@example(saved=SavedCheckpoint(**DCP, helpers=True, sharded=True, load_world_size=3))
def test_predictions_hold(ddp_group, ddp_tmp_path, saved):
    ddp_group.using(world_size=saved.world_size).run(saved.save, ddp_tmp_path)
    seen = ddp_group.using(world_size=saved.load_world_size).run(load, saved, ddp_tmp_path)
    assert set(seen) == {saved.expected.kind}


@pytest.mark.ddp(world_size=2)
def test_a_users_loader_is_judged(ddp_tmp_path):
    def strip_once(path, model, optimizer):
        state = torch.load(path)["model"]
        model.load_state_dict({k.removeprefix("module."): v for k, v in state.items()}, False)

    plain, nested = (SavedCheckpoint(wrappers=w) for w in (("ddp",), ("compile", "ddp")))
    plain.save(ddp_tmp_path)
    plain.load(ddp_tmp_path, loader=strip_once)
    nested.save(ddp_tmp_path)
    with pytest.raises(AssertionError, match=r"block\.weight is not the saved value"):
        nested.load(ddp_tmp_path, loader=strip_once)


@given(saved=saved_checkpoints(format="dcp"))
def test_values_keep_fixed_fields_and_survive_repr_and_pickle(saved):
    assert saved.format == "dcp"
    assert {eval(repr(saved)), pickle.loads(pickle.dumps(saved))} == {saved}


@pytest.mark.ddp(world_size=2)
def test_bad_input(ddp_tmp_path):
    with pytest.raises(ValueError, match="each of wrappers must be one of 'ddp'"):
        saved_checkpoints(wrappers=["fsdp"])
    with pytest.raises(RuntimeError, match=r"using\(world_size=5\)"):
        SavedCheckpoint(world_size=5).save(ddp_tmp_path)
