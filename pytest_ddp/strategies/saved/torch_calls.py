"""The usual torch calls for saving and loading a model with its optimizer.

`one_file` means `torch.save` on rank 0 rather than torch.distributed.checkpoint. `helpers` means
torch's `get_state_dict` and `set_*_state_dict` rather than the objects' own methods.
"""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from pytest_ddp.strategies.saved.training import TrainingState


def get_state(training: TrainingState, *, helpers: bool, one_file: bool) -> dict[str, Any]:
    """Return the state dicts of the model and the optimizer, under those two keys."""
    if not helpers:
        return {"model": training.model.state_dict(), "optimizer": training.optimizer.state_dict()}
    options = StateDictOptions(full_state_dict=one_file)
    model, optimizer = get_state_dict(training.model, training.optimizer, options=options)
    return {"model": model, "optimizer": optimizer}


def write_state(state: dict[str, Any], path: Path, *, one_file: bool) -> None:
    """Write `state` to `path`, and wait until every rank has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not one_file:
        with warnings.catch_warnings():
            # An earlier example of the same test may have written the same checkpoint.
            warnings.filterwarnings("ignore", "Detected an existing checkpoint")
            dcp.save(state, checkpoint_id=path)
    elif dist.get_rank() == 0:
        torch.save(state, path)
    dist.barrier()


def read_dcp(state: dict[str, Any], path: Path, *, strict: bool) -> None:
    """Fill the keys that `state` already has from a torch.distributed.checkpoint folder."""
    planner = dcp.DefaultLoadPlanner(allow_partial_load=not strict)
    dcp.load(state, checkpoint_id=path, planner=planner)


def set_state(
    training: TrainingState, state: dict[str, Any], *, helpers: bool, one_file: bool, strict: bool
) -> None:
    """Load `state` into the model and, if it has an "optimizer" key, into the optimizer."""
    model, optimizer = training.model, training.optimizer
    if helpers:
        options = StateDictOptions(full_state_dict=one_file, strict=strict)
        set_model_state_dict(model, state["model"], options=options)
        if "optimizer" in state:
            set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
    else:
        model.load_state_dict(state["model"], strict=strict)
        if "optimizer" in state:
            optimizer.load_state_dict(state["optimizer"])
