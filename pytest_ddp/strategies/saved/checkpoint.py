"""`SavedCheckpoint` describes a way to save and load a model, and carries it out."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from pytest_ddp._common.arguments import require_process_group
from pytest_ddp.strategies.outcome import Outcome
from pytest_ddp.strategies.saved import rules
from pytest_ddp.strategies.saved.fields import SavedFields
from pytest_ddp.strategies.saved.torch_calls import get_state, read_dcp, set_state, write_state
from pytest_ddp.strategies.saved.training import TrainingState
from pytest_ddp.strategies.support.on_ranks import device_or_default, fail_together

StrPath = str | os.PathLike[str]
Loader = Callable[[Path, nn.Module, Optimizer], object]

#: The model that is loaded into must start with other values than the saved one.
_SAVED_SEED, _FRESH_SEED = 0, 10
#: The fields that decide what `save` writes.
_WRITTEN_FIELDS = (
    "format",
    "wrappers",
    "block_wrappers",
    "world_size",
    "helpers",
    "optimizer",
    "sharded",
)


@dataclass(frozen=True, repr=False, kw_only=True)
class SavedCheckpoint(SavedFields):
    """How a model of `block` and `head` is saved, and what it is loaded into.

    Wrappers are "ddp", "compile" and "activation", listed from the innermost outwards.
    `SavedFields` lists the keyword arguments.
    """

    @property
    def expected(self) -> Outcome:
        """What `load()` does with torch's usual calls."""
        return rules.predict(self)

    def save(self, folder: StrPath, device: torch.device | str | None = None) -> Path:
        """Train a step, and write a checkpoint into `folder`. Call it on `world_size` ranks.

        Returns the path. The checkpoint holds a dict with "model" and, if asked for, "optimizer".
        """
        __tracebackhide__ = True
        _require_world_size("save", self.world_size)
        training = TrainingState.build(
            _SAVED_SEED, device_or_default(device), self.wrappers, self.block_wrappers, self.sharded
        )
        training.step()
        path = self._path(folder)
        write_state(self._state_dict(training), path, one_file=self._is_one_file)
        return path

    def load(
        self,
        folder: StrPath,
        device: torch.device | str | None = None,
        *,
        loader: Loader | None = None,
    ) -> None:
        """Load into a new model, and compare it with the saved. Call it on `load_world_size` ranks.

        `loader(path, model, optimizer)` replaces torch's usual calls. Raises what the loader
        raises, or AssertionError on every rank if any rank's state is not the saved one.
        """
        __tracebackhide__ = True
        _require_world_size("load", self.load_world_size)
        path = self._path(folder)
        if not path.exists():
            raise FileNotFoundError(
                f"this checkpoint is not in {os.fspath(folder)!r}; "
                "call save() first, with a folder that all ranks share"
            )
        training = TrainingState.build(
            _FRESH_SEED,
            device_or_default(device),
            self.load_wrappers,
            self.load_block_wrappers,
            self.sharded,
        )
        (loader or self._load_as_usual)(path, training.model, training.optimizer)
        fail_together(self._first_difference(training))

    def _path(self, folder: StrPath) -> Path:
        """Name the checkpoint after its contents, so that a test's examples can share a folder."""
        written = repr([getattr(self, name) for name in _WRITTEN_FIELDS])
        name = f"checkpoint-{hashlib.sha256(written.encode()).hexdigest()[:12]}"
        return Path(folder, f"{name}.pt" if self._is_one_file else name)

    @property
    def _is_one_file(self) -> bool:
        return self.format == "torch.save"

    def _state_dict(self, training: TrainingState) -> dict[str, Any]:
        state = get_state(training, helpers=self.helpers, one_file=self._is_one_file)
        return state if self.optimizer else {"model": state["model"]}

    def _load_as_usual(self, path: Path, model: nn.Module, optimizer: Optimizer) -> None:
        training = TrainingState(model, optimizer)
        if self._is_one_file:
            state = torch.load(path, map_location="cpu")
        else:
            state = self._state_dict(training)
            read_dcp(state, path, strict=self.strict)
        set_state(
            training, state, helpers=self.helpers, one_file=self._is_one_file, strict=self.strict
        )

    def _first_difference(self, training: TrainingState) -> str | None:
        """Describe the first value of `training` that is not the saved one, or return None."""
        reference = TrainingState.build(_SAVED_SEED)
        reference.step()
        saved = reference.full_tensors(with_optimizer=self.optimizer)
        for name, value in training.full_tensors(with_optimizer=self.optimizer).items():
            wanted = saved[name]
            assert wanted is not None
            if value is None:
                return f"{name} is missing after the load"
            if value.shape != wanted.shape or not torch.allclose(value.to(wanted.dtype), wanted):
                return f"{name} is not the saved value after the load"
        return None


def _require_world_size(method: str, size: int) -> None:
    __tracebackhide__ = True
    require_process_group(f"SavedCheckpoint.{method}")
    if dist.get_world_size() != size:
        raise RuntimeError(
            f"this checkpoint's {method} is for {size} ranks, not {dist.get_world_size()}; "
            f"call it through ddp_group.using(world_size={size}).run"
        )
