"""Following one replica through its optimizer steps, with no communication."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ddp.checks.replicas.compare_histories import Log, Mark, Step
from pytest_ddp.checks.support import tensors
from pytest_ddp.checks.support.digests import digest_tensor
from pytest_ddp.checks.support.state_entries import (
    comparable_copy,
    state_entries,
)

_SAMPLES = 32
#: How many marks a log keeps. Later states are known by their digest alone.
_ROOM = 2000


class Track:
    """Several optimizers that each update their own parameters make one step together.

    So does an optimizer that wraps another, as ZeRO does: both begin before either has ended.
    """

    def __init__(self, module: nn.Module, is_replica: Callable[[], bool], *, sharded: bool) -> None:
        self.module = module
        self._is_replica, self._sharded = is_replica, sharded
        self._trainable: set[str] = set()
        shapes = (f"{name} {list(one.shape)}" for name, one in self._parameters().items())
        self.log = Log(_digest(shapes), sharded)
        self._ended = False
        self._masters: set[Optimizer] = set()
        self._marks: dict[str, Mark] = {}
        self._stepped: set[str] = set()

    def is_stepped_by(self, optimizer: Optimizer) -> bool:
        own = set(map(id, stepped_by(optimizer)))
        return not own.isdisjoint(map(id, self.module.parameters()))

    def adopt_if_alike(self, optimizer: Optimizer) -> None:
        """It may hold master copies, which are copied back before the next step or the end."""
        if _size(stepped_by(optimizer)) == _size(
            one for one in self.module.parameters() if one.requires_grad
        ):
            self._masters.add(optimizer)

    def before_step(self, optimizer: Optimizer, place: str) -> None:
        names = self._names_in(optimizer)
        if not names:
            return
        self._ended = self._ended or not self._is_replica() or _is_capturing()
        if not self._ended and (not self.log.steps or self._stepped & names.keys()):
            self._stepped = set()
            state = self._read_state(self._parameters())
            self.log.steps.append(Step(state, state, "", {}, (), place))

    def after_step(self, optimizer: Optimizer) -> None:
        stepped = self._names_in(optimizer)
        if not stepped or self._ended or not self.log.steps:
            return
        self._stepped |= stepped.keys()
        step = self.log.steps[-1]
        gradients = (_mark(one.grad).digest for one in stepped.values())
        unused = [name for name, one in stepped.items() if one.requires_grad and one.grad is None]
        self.log.steps[-1] = replace(
            step,
            after=self._read_state(stepped),
            gradients=_digest([step.gradients, *gradients]),
            settings={**_settings(optimizer), **step.settings},
            unused=[*step.unused, *unused][:8],
        )

    def close(self) -> Log:
        if not self._ended:
            self._marks = {}
            self.log.final = self._read_state(self._parameters())
            self.log.marks[self.log.final] = self._marks
            if self._masters and self.log.steps:
                self.log.steps[-1] = replace(self.log.steps[-1], after=self.log.final)
        return self.log

    def _parameters(self) -> dict[str, Tensor]:
        """Read anew each time: replacing or unfreezing one after wrapping is a usual fault."""
        found = state_entries(self.module, ["parameter"], replicated_only=True)
        self._trainable |= {leaf.name for leaf in found if leaf.value.requires_grad}
        return {
            leaf.name: leaf.value
            for leaf in found
            if leaf.name in self._trainable
            if not self._sharded or tensors.replica_group(leaf.value) is not None
        }

    def _names_in(self, optimizer: Optimizer) -> dict[str, Tensor]:
        if not self.is_stepped_by(optimizer):
            return self._parameters() if optimizer in self._masters else {}
        own = set(map(id, stepped_by(optimizer)))
        return {name: one for name, one in self._parameters().items() if id(one) in own}

    def _read_state(self, changed: Mapping[str, Tensor]) -> str:
        self._marks = self._marks | {name: _mark(one) for name, one in changed.items()}
        state = _digest(sorted(f"{name} {mark.digest}" for name, mark in self._marks.items()))
        if len(self.log.marks) < max(2, _ROOM // max(1, len(self._marks))):
            self.log.marks[state] = self._marks
        return state


def stepped_by(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _mark(tensor: Tensor | None) -> Mark:
    value = comparable_copy(tensor)
    if isinstance(value, str):
        return Mark(value, (), 0.0, True)
    flat = (torch.view_as_real(value) if value.is_complex() else value).reshape(-1)
    samples = flat[:: max(1, -(-len(flat) // _SAMPLES))].double().tolist()
    total = float(flat.double().sum())
    return Mark(digest_tensor(value), tuple(samples), total, len(samples) == len(flat))


def _settings(optimizer: Optimizer) -> dict[str, str]:
    return {
        f"param_groups[{number}].{name}": repr(value)
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if isinstance(value, int | float | tuple) or name == "lr"
    }


def _size(parameters: Iterable[Tensor]) -> int:
    return sum(one.numel() for one in parameters if not nn.parameter.is_lazy(one))


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:16]


def _is_capturing() -> bool:
    """Nothing may be read during the capture of a CUDA graph, and its replays call no hook."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
