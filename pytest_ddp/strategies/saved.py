"""`SavedCheckpoint`, a way to save and load a model, with its prediction and its strategy."""

import hashlib
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import assume
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

from pytest_ddp._common.arguments import (
    require_choice,
    require_count,
    require_flags,
    require_process_group,
)
from pytest_ddp._compat.torch.wrappers import wrap_in_checkpoint
from pytest_ddp.strategies.support import device_or_default, fail_together, seeded_linear
from pytest_ddp.strategies.values import CORRECT, Outcome, PrintsAsCall, strategies_for_fields

Format = Literal["torch.save", "dcp"]
StrPath = str | os.PathLike[str]
Loader = Callable[[Path, nn.Module, Optimizer], object]

_WRAPPER_FIELDS = ("wrappers", "block_wrappers", "load_wrappers", "load_block_wrappers")
_WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "ddp": DistributedDataParallel,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "activation": wrap_in_checkpoint,
}

#: The width of both layers. Every world size up to 4 divides it, so shards are equal in size.
_WIDTH = 12
_ADAMW_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")
#: The model that is loaded into must start with other values than the saved one.
_SAVED_SEED, _FRESH_SEED = 0, 10
#: What each wrapper puts before the keys of a state dict. The activation wrapper has a prefix too,
#: but removes it again in a state dict hook.
_PREFIXES = {"ddp": "module.", "compile": "_orig_mod.", "activation": ""}
_USE_HELPERS = "use get_state_dict and set_state_dict from torch.distributed.checkpoint.state_dict"
_ONE_SHARD = "torch.save of a sharded model's state_dict() writes rank 0's shard alone"
_GATHER_FIRST = "save with torch.distributed.checkpoint, or gather with full_state_dict=True"


@dataclass(frozen=True)
class _ModelAndOptimizer:
    """A model of two linear layers, `block` and `head`, in its wrappers, and its optimizer."""

    model: nn.Module
    optimizer: Optimizer

    @classmethod
    def build(
        cls,
        seed: int,
        device: torch.device | str = "cpu",
        wrappers: tuple[str, ...] = (),
        block_wrappers: tuple[str, ...] = (),
        sharded: bool = False,
    ) -> "_ModelAndOptimizer":
        """Build new state. Its weights, its buffer and its learning rate all depend on `seed`."""
        block = seeded_linear(seed, _WIDTH, _WIDTH).to(device)
        head = seeded_linear(seed + 1, _WIDTH, _WIDTH).to(device)
        head.register_buffer("scale", torch.tensor([seed + 1.0], device=device))
        model = nn.Sequential(OrderedDict(block=_wrap(block, block_wrappers), head=head))
        if sharded:
            mesh = init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
            fully_shard(model, mesh=mesh)
        wrapped = _wrap(model, wrappers)
        return cls(wrapped, AdamW(wrapped.parameters(), lr=0.1 / (seed + 1)))

    def step(self) -> None:
        """Take one step on made-up gradients, which give the same state at every world size."""
        for scale, parameter in enumerate(self.model.parameters(), start=1):
            parameter.grad = parameter.detach() * scale
        self.optimizer.step()
        self.optimizer.zero_grad()

    def full_tensors(self, *, with_optimizer: bool) -> dict[str, Tensor | None]:
        """Return each value as a whole tensor, or None, under a name that no wrapper changes.

        Reading a sharded tensor is a collective, so every rank must call it.
        """
        names = [f"{layer}.{part}" for layer in ("block", "head") for part in ("weight", "bias")]
        parameters = dict(zip(names, self.model.parameters(), strict=True))
        values = {name: _full_tensor(parameter) for name, parameter in parameters.items()}
        values["head.scale"] = _full_tensor(next(self.model.buffers()))
        if with_optimizer:
            for (name, parameter), key in product(parameters.items(), _ADAMW_STATE_KEYS):
                value = self.optimizer.state.get(parameter, {}).get(key)
                values[f"the optimizer's {key} of {name}"] = _full_tensor(value)
            # A load that is not strict can drop the learning rate.
            rate = self.optimizer.param_groups[0].get("lr")
            values["the optimizer's lr"] = None if rate is None else torch.tensor(float(rate))
        return values


def _wrap(module: nn.Module, wrappers: tuple[str, ...]) -> nn.Module:
    for name in wrappers:
        module = _WRAPPERS[name](module)
    return module


def _full_tensor(value: Tensor | None) -> Tensor | None:
    if isinstance(value, DTensor):
        # The mesh of a DTensor that was saved at another world size names ranks that may not exist.
        has_current_mesh = value.device_mesh.size() == dist.get_world_size()
        value = value.full_tensor() if has_current_mesh else value.to_local()
    return None if value is None else value.detach().cpu()


@dataclass(frozen=True, repr=False, kw_only=True)
class SavedCheckpoint(PrintsAsCall):
    """How a model of `block` and `head` is saved, and what it is loaded into.

    Wrappers are "ddp", "compile" and "activation", listed from the innermost outwards.
    The fields that start with `load_` describe the model that is loaded into.
    """

    #: "dcp" is torch.distributed.checkpoint.
    format: Format = "torch.save"
    #: The wrappers around the whole model, and those around its block.
    wrappers: tuple[str, ...] = ()
    block_wrappers: tuple[str, ...] = ()
    world_size: int = 2
    #: Whether to use torch's `get_state_dict` and `set_state_dict`, not the objects' own methods.
    helpers: bool = False
    #: Whether AdamW's moments and learning rate are saved too.
    optimizer: bool = False
    #: Whether FSDP2 shards the model, both at save and at load.
    sharded: bool = False
    load_wrappers: tuple[str, ...] = ()
    load_block_wrappers: tuple[str, ...] = ()
    load_world_size: int = 2
    #: Whether the load refuses missing and unexpected keys.
    strict: bool = True

    def __post_init__(self) -> None:
        require_choice("format", self.format, get_args(Format))
        require_flags(self, "helpers", "optimizer", "sharded", "strict")
        require_count("world_size", self.world_size)
        require_count("load_world_size", self.load_world_size)
        for name in _WRAPPER_FIELDS:
            given = getattr(self, name)
            names = tuple(given) if isinstance(given, list | tuple) else (given,)
            for wrapper in names:
                require_choice(f"each of {name}", wrapper, _WRAPPERS)
            if self.sharded and "ddp" in names:
                raise ValueError(f"sharded=True takes the place of 'ddp'; leave it out of {name}")
            if len(set(names)) < len(names):
                raise ValueError(f"{name}={given!r} repeats a wrapper; name each at most once")
            vars(self)[name] = names  # The dataclass is frozen.

    @property
    def expected(self) -> Outcome:
        """What `load()` does with torch's usual calls."""
        return _predict(self)

    def save(self, folder: StrPath, device: torch.device | str | None = None) -> Path:
        """Train a step, and write a checkpoint into `folder`. Call it on `world_size` ranks.

        Returns the path. The checkpoint holds a dict with "model" and, if asked for, "optimizer".
        """
        __tracebackhide__ = True
        _require_world_size("save", self.world_size)
        training = _ModelAndOptimizer.build(
            _SAVED_SEED, device_or_default(device), self.wrappers, self.block_wrappers, self.sharded
        )
        training.step()
        path, state = self._path(folder), self._state_dict(training.model, training.optimizer)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not self._is_one_file:
            with warnings.catch_warnings():
                # An earlier example of the same test may have written the same checkpoint.
                warnings.filterwarnings("ignore", "Detected an existing checkpoint")
                dcp.save(state, checkpoint_id=path)
        elif dist.get_rank() == 0:
            torch.save(state, path)
        dist.barrier()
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
        wrappers = self.load_wrappers, self.load_block_wrappers
        training = _ModelAndOptimizer.build(
            _FRESH_SEED, device_or_default(device), *wrappers, self.sharded
        )
        (loader or self._load_as_usual)(path, training.model, training.optimizer)
        fail_together(self._first_difference(training))

    def _path(self, folder: StrPath) -> Path:
        """Name the checkpoint after its contents, so that a test's examples can share a folder."""
        at_save = [self.format, self.wrappers, self.block_wrappers, self.world_size]
        written = repr([*at_save, self.helpers, self.optimizer, self.sharded])
        name = f"checkpoint-{hashlib.sha256(written.encode()).hexdigest()[:12]}"
        return Path(folder, f"{name}.pt" if self._is_one_file else name)

    @property
    def _is_one_file(self) -> bool:
        return self.format == "torch.save"

    def _state_dict(self, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        if self.helpers:
            options = StateDictOptions(full_state_dict=self._is_one_file)
            weights, moments = get_state_dict(model, optimizer, options=options)
        else:
            weights, moments = model.state_dict(), optimizer.state_dict()
        return {"model": weights, "optimizer": moments} if self.optimizer else {"model": weights}

    def _load_as_usual(self, path: Path, model: nn.Module, optimizer: Optimizer) -> None:
        if self._is_one_file:
            state = torch.load(path, map_location="cpu")
        else:
            state = self._state_dict(model, optimizer)  # dcp fills the keys that it is given.
            planner = dcp.DefaultLoadPlanner(allow_partial_load=not self.strict)
            dcp.load(state, checkpoint_id=path, planner=planner)
        if self.helpers:
            options = StateDictOptions(full_state_dict=self._is_one_file, strict=self.strict)
            set_model_state_dict(model, state["model"], options=options)
            if self.optimizer:
                set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
        else:
            model.load_state_dict(state["model"], strict=self.strict)
            if self.optimizer:
                optimizer.load_state_dict(state["optimizer"])

    def _first_difference(self, training: _ModelAndOptimizer) -> str | None:
        """Describe the first value of `training` that is not the saved one, or return None."""
        reference = _ModelAndOptimizer.build(_SAVED_SEED)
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


def _predict(saved: SavedCheckpoint) -> Outcome:
    """Return the outcome of the load. The first rule that applies decides."""
    written = _keys(saved.wrappers, saved.block_wrappers, saved.helpers)
    wanted = _keys(saved.load_wrappers, saved.load_block_wrappers, saved.helpers)
    one_shard = saved.sharded and saved.format == "torch.save" and not saved.helpers
    if one_shard and saved.world_size != saved.load_world_size and set(written) & set(wanted):
        return Outcome("error", _ONE_SHARD, _GATHER_FIRST, RuntimeError, "While copying")
    if written != wanted and not _found_under_raw_keys(saved, written, wanted):
        return _keys_differ(saved, written[0], wanted[0])
    if one_shard and saved.world_size > 1:
        return Outcome("silently wrong", _ONE_SHARD, _GATHER_FIRST)
    if saved.format == "dcp" and saved.optimizer and not saved.helpers:
        cause = "dcp.load fills only the keys that it is given, and a new optimizer has no state"
        return Outcome("silently wrong", cause, _USE_HELPERS)
    return CORRECT


def _keys(wrappers: tuple[str, ...], block_wrappers: tuple[str, ...], helpers: bool) -> list[str]:
    """Return the state dict's keys for the block's weight and for the head's."""
    outer, inner = _prefix(wrappers, helpers), _prefix(block_wrappers, helpers)
    return [f"{outer}block.{inner}weight", f"{outer}head.weight"]


def _prefix(wrappers: tuple[str, ...], helpers: bool) -> str:
    """Return what these wrappers, listed from the innermost outwards, put before a key."""
    if helpers:
        # get_state_dict strips every prefix, except that of a wrapper directly inside an
        # activation wrapper.
        wrappers = tuple(inner for inner, outer in pairwise(wrappers) if outer == "activation")
    return "".join(_PREFIXES[name] for name in reversed(wrappers))


def _found_under_raw_keys(saved: SavedCheckpoint, written: list[str], wanted: list[str]) -> bool:
    """Return whether the keys load although they differ from those that the helpers expect.

    With `strict=False`, set_model_state_dict also takes keys that have the model's own prefixes.
    """
    if not saved.helpers or saved.strict or saved.optimizer or saved.format == "dcp":
        return False
    raw = _keys(saved.load_wrappers, saved.load_block_wrappers, helpers=False)
    return set(written) <= {*wanted, *raw}


def _keys_differ(saved: SavedCheckpoint, written: str, wanted: str) -> Outcome:
    """Return the outcome of a load that finds the key `written` where it needs `wanted`."""
    cause = f"the checkpoint has {written!r} where the model has {wanted!r}"
    other_way = "apply the activation wrapper first" if saved.helpers else _USE_HELPERS
    remedy = f"save and load the unwrapped model, or {other_way}"
    if not saved.strict:
        return Outcome("silently wrong", cause, remedy)
    if saved.format == "dcp":
        return Outcome("error", cause, remedy, CheckpointException, "Missing key in checkpoint")
    # The helpers complain of a missing key or of an unexpected one.
    message = " key" if saved.helpers else "Missing key(s) in state_dict"
    return Outcome("error", cause, remedy, RuntimeError, message)


def saved_checkpoints(**fixed: Any) -> st.SearchStrategy[SavedCheckpoint]:
    """Draw checkpoints, which shrink to `torch.save` of a bare model on two ranks.

    A keyword fixes that field of `SavedCheckpoint` to a value, or draws it from a strategy.
    """
    return _checkpoints(strategies_for_fields(SavedCheckpoint, fixed))


@st.composite
def _checkpoints(draw: st.DrawFn, fixed: dict[str, st.SearchStrategy[Any]]) -> SavedCheckpoint:
    values = {name: draw(strategy) for name, strategy in fixed.items()}

    def draw_unless_fixed(name: str, strategy: st.SearchStrategy[Any]) -> None:
        if name not in values:
            values[name] = draw(strategy)

    draw_unless_fixed("format", st.sampled_from(get_args(Format)))
    has_ddp = any("ddp" in values.get(name, ()) for name in _WRAPPER_FIELDS)
    assume(not (has_ddp and values.get("sharded")))
    draw_unless_fixed("sharded", st.sampled_from([False] if has_ddp else [False, False, True]))
    for name in ("helpers", "optimizer"):
        draw_unless_fixed(name, st.booleans())
    draw_unless_fixed("strict", st.sampled_from([True, False]))
    for name in ("world_size", "load_world_size"):
        draw_unless_fixed(name, st.sampled_from([2, 1, 3]))
    allowed = [name for name in _WRAPPERS if name != "ddp" or not values["sharded"]]
    nestings = st.lists(st.sampled_from(allowed), unique=True)
    for name in ("wrappers", "block_wrappers"):
        draw_unless_fixed(name, nestings)
        # Wrappers drawn independently would nearly always differ, and hide every other fault.
        for_load = nestings if draw(st.booleans()) else st.just(values[name])
        draw_unless_fixed(f"load_{name}", for_load)
    return SavedCheckpoint(**values)
