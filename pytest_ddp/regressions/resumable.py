"""The cases on preemption share these loops, which resume from their folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp.regressions.training import own_device, small_model, train_step

STEPS = 3


def save_atomically(state: dict[str, Any], path: Path) -> None:
    torch.save(state, path.with_suffix(".part"))
    os.replace(path.with_suffix(".part"), path)


def train(
    folder: Path,
    save: Callable[[dict[str, Any], Path], object] = save_atomically,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Train, and save after step 2 and before stopping early."""
    torch.manual_seed(0)
    model, path, done = DistributedDataParallel(small_model()), folder / "last.pt", 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if path.exists():
        state = torch.load(path, map_location=own_device())
        model.load_state_dict(state["model"])
        done = state["step"]
    for step in range(done + 1, STEPS + 1):
        train_step(model, optimizer, step)
        is_stopping = should_stop()
        if is_stopping or step == 2:
            if dist.get_rank() == 0:
                save({"model": model.state_dict(), "step": step}, path)
            dist.barrier()
        if is_stopping:
            raise SystemExit(143)


def steps_left(folder: Path, last: int, **parts: Any) -> Iterator[int]:
    """Load `parts` from the checkpoint, yield the steps after it, and save them after step 2."""
    path, done = folder / "last.pt", 0
    if path.exists():
        state = torch.load(path, map_location=own_device())
        done = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])
    for step in range(done + 1, last + 1):
        yield step
        if step == 2:
            state = {name: part.state_dict() for name, part in parts.items()}
            if dist.get_rank() == 0:
                save_atomically({**state, "step": step}, path)
