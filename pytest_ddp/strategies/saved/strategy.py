"""The `saved_checkpoints` strategy."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from hypothesis import assume
from hypothesis import strategies as st
from torch import nn
from torch.optim import Optimizer

from pytest_ddp._common.arguments import (
    require_choice,
    require_count,
    require_flags,
    require_process_group,
)
from pytest_ddp.strategies.outcome import Outcome
from pytest_ddp.strategies.saved import rules as saved_rules
from pytest_ddp.strategies.saved import training as saved_state
from pytest_ddp.strategies.saved.training import WRAPPERS, Training
from pytest_ddp.strategies.support.description import Description
from pytest_ddp.strategies.support.fixed_fields import as_strategies
from pytest_ddp.strategies.support.on_ranks import fail_together, own_device

StrPath = str | os.PathLike[str]
Format = Literal["torch.save", "dcp"]
Loader = Callable[[Path, nn.Module, Optimizer], object]

_SAVED_SEED, _FRESH_SEED = 0, 10
_WRAPPER_FIELDS = ("wrappers", "block_wrappers", "load_wrappers", "load_block_wrappers")
_WRITTEN = ("format", "wrappers", "block_wrappers", "world_size", "helpers", "optimizer", "sharded")
_FLAGS = ("helpers", "optimizer", "sharded", "strict")


@dataclass(frozen=True, repr=False, kw_only=True)
class SavedCheckpoint(Description):
    """How a model of `block` and `head` is saved, and what it is loaded into.

    Wrappers are "ddp", "compile" and "activation", listed from the innermost outwards.
    """

    format: Format = "torch.save"
    wrappers: tuple[str, ...] = ()
    block_wrappers: tuple[str, ...] = ()
    world_size: int = 2
    #: torch's `get_state_dict` and `set_state_dict`, rather than the objects' own methods.
    helpers: bool = False
    #: AdamW's moments and learning rate are saved too.
    optimizer: bool = False
    #: By FSDP2, both at save and at load.
    sharded: bool = False
    load_wrappers: tuple[str, ...] = ()
    load_block_wrappers: tuple[str, ...] = ()
    load_world_size: int = 2
    strict: bool = True

    def __post_init__(self) -> None:
        require_choice("format", self.format, get_args(Format))
        require_flags(self, *_FLAGS)
        require_count("world_size", self.world_size)
        require_count("load_world_size", self.load_world_size)
        for name in _WRAPPER_FIELDS:
            given = getattr(self, name)
            names = tuple(given) if isinstance(given, list | tuple) else (given,)
            for wrapper in names:
                require_choice(f"each of {name}", wrapper, WRAPPERS)
            if self.sharded and "ddp" in names:
                raise ValueError(f"sharded=True takes the place of 'ddp'; leave it out of {name}")
            if len(set(names)) < len(names):
                raise ValueError(f"{name}={given!r} repeats a wrapper; name each at most once")
            vars(self)[name] = names

    @property
    def expected(self) -> Outcome:
        """What `load()` does with torch's usual calls."""
        return saved_rules.predict(self)

    def save(self, folder: StrPath, device: torch.device | str | None = None) -> Path:
        """On each of `world_size` ranks: train a step, and write a checkpoint into `folder`.

        Returns its path. It holds a dict with "model" and, if asked for, "optimizer".
        """
        __tracebackhide__ = True
        _require_ranks("save", self.world_size)
        shape = self.wrappers, self.block_wrappers, self.sharded
        training = saved_state.build(_SAVED_SEED, own_device(device), *shape).step()
        path = self._path(folder)
        saved_state.write(self._state(training), path, whole=self._is_one_file)
        return path

    def load(
        self,
        folder: StrPath,
        device: torch.device | str | None = None,
        *,
        loader: Loader | None = None,
    ) -> None:
        """On each of `load_world_size` ranks: load into a new model, and compare with the saved.

        `loader(path, model, optimizer)` replaces torch's usual calls. Raises what the loader
        raises, or AssertionError on every rank if any rank's state is not the saved one.
        """
        __tracebackhide__ = True
        _require_ranks("load", self.load_world_size)
        path = self._path(folder)
        if not path.exists():
            raise FileNotFoundError(
                f"this checkpoint is not in {os.fspath(folder)!r}; "
                "call save() first, with a folder that all ranks share"
            )
        shape = self.load_wrappers, self.load_block_wrappers, self.sharded
        training = saved_state.build(_FRESH_SEED, own_device(device), *shape)
        (loader or self._load_as_usual)(path, training.model, training.optimizer)
        fail_together(self._first_difference(training))

    def _path(self, folder: StrPath) -> Path:
        """Named after what is written, so that all examples of a test can share one folder."""
        written = repr([getattr(self, name) for name in _WRITTEN])
        name = f"checkpoint-{hashlib.sha256(written.encode()).hexdigest()[:12]}"
        return Path(folder, f"{name}.pt" if self._is_one_file else name)

    @property
    def _is_one_file(self) -> bool:
        return self.format == "torch.save"

    def _state(self, training: Training) -> dict[str, Any]:
        state = saved_state.state_of(training, helpers=self.helpers, whole=self._is_one_file)
        return state if self.optimizer else {"model": state["model"]}

    def _load_as_usual(self, path: Path, model: nn.Module, optimizer: Optimizer) -> None:
        training = Training(model, optimizer)
        if self._is_one_file:
            state = torch.load(path, map_location="cpu")
        else:
            state = self._state(training)
            saved_state.fill(state, path, strict=self.strict)
        saved_state.restore(
            training, state, helpers=self.helpers, whole=self._is_one_file, strict=self.strict
        )

    def _first_difference(self, training: Training) -> str | None:
        saved = dict(saved_state.build(_SAVED_SEED).step().tensors(self.optimizer))
        # All at once: reading a sharded tensor is a collective, which no rank may skip.
        for name, value in list(training.tensors(self.optimizer)):
            wanted = saved[name]
            assert wanted is not None
            if value is None:
                return f"{name} is missing after the load"
            if value.shape != wanted.shape or not torch.allclose(value.to(wanted.dtype), wanted):
                return f"{name} is not the saved value after the load"
        return None


def _require_ranks(method: str, size: int) -> None:
    __tracebackhide__ = True
    require_process_group(f"SavedCheckpoint.{method}")
    if dist.get_world_size() != size:
        raise RuntimeError(
            f"this checkpoint's {method} is for {size} ranks, not {dist.get_world_size()}; "
            f"call it through ddp_group.using(world_size={size}).run"
        )


def saved_checkpoints(**fixed: Any) -> st.SearchStrategy[SavedCheckpoint]:
    """Checkpoints that shrink to `torch.save` of a bare model on two ranks.

    A keyword fixes that field of `SavedCheckpoint` to a value, or draws it from a strategy.
    """
    return _checkpoints(as_strategies(SavedCheckpoint, fixed))


@st.composite
def _checkpoints(draw: st.DrawFn, fixed: dict[str, st.SearchStrategy[Any]]) -> SavedCheckpoint:
    values = {name: draw(strategy) for name, strategy in fixed.items()}

    def choose(name: str, strategy: st.SearchStrategy[Any]) -> None:
        if name not in values:
            values[name] = draw(strategy)

    choose("format", st.sampled_from(get_args(Format)))
    has_ddp = any("ddp" in values.get(name, ()) for name in _WRAPPER_FIELDS)
    assume(not (has_ddp and values.get("sharded")))
    choose("sharded", st.sampled_from([False] if has_ddp else [False, False, True]))
    for name in ("helpers", "optimizer"):
        choose(name, st.booleans())
    choose("strict", st.sampled_from([True, False]))
    for name in ("world_size", "load_world_size"):
        choose(name, st.sampled_from([2, 1, 3]))
    allowed = [name for name in WRAPPERS if name != "ddp" or not values["sharded"]]
    nestings = st.lists(st.sampled_from(allowed), unique=True)
    for name in ("wrappers", "block_wrappers"):
        choose(name, nestings)
        # Two nestings drawn apart would nearly always differ, and hide every other fault.
        choose(f"load_{name}", nestings if draw(st.booleans()) else st.just(values[name]))
    return SavedCheckpoint(**values)
