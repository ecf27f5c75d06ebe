"""Comparing the buffers of a job's modules with the first run's, in each step.

As with the weights, a later run then takes the first run's values over, so that a wrong buffer is
reported as itself, and not as the wrong gradients that would follow.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import passes, wrappers
from pytest_ddp._probe import hooks, steps
from pytest_ddp._probe.recorders import Subscription
from pytest_ddp._protocol.jobs import HERE, THERE, ParameterDifference, TrainingPlan
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import EXACT, Tolerance, difference
from pytest_ddp._state.hashing import digest_tensor, key_of
from pytest_ddp._state.state_entries import matches_any, named_modules
from pytest_ddp._state.store import StoredTensor
from pytest_ddp.trace.journal import JournalWriter


@dataclass
class _Buffer:
    """A buffer that is followed. It does not keep its module alive."""

    module: "weakref.ref[nn.Module]"
    attribute: str
    name: str
    #: Its module's class, its attribute and its shape; and its number among all with those.
    kind: str
    number: int
    #: Of its values when they were last stored or compared, and the file that has those.
    digest: str = ""
    path: str = ""
    is_reported: bool = False


class BufferFollower:
    """Stores each change of a buffer in the first run, and compares with that in a later one."""

    def __init__(
        self, journal: JournalWriter, plan: TrainingPlan, tolerance: Callable[[], Tolerance]
    ) -> None:
        self._journal, self._plan, self._tolerance = journal, plan, tolerance
        self._buffers: list[_Buffer] = []
        self._counts: Counter[str] = Counter()
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        #: The step that has ended, until a module is next called for training.
        self._ended = 0
        #: The latest step with an update, and how many it has had. A GAN's step has two.
        self._step = self._updates = 0

    def subscriptions(self) -> Iterator[Subscription]:
        yield hooks.before_module, self._before_module
        yield steps.gradients_ready, self._before_update
        yield steps.step_ended, lambda step: setattr(self, "_ended", step)

    def _before_update(self, update: steps.Update) -> None:
        self._updates = self._updates + 1 if update.step == self._step else 1
        self._step = update.step
        self._visit(update.step, f"update{self._updates}")

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.is_grad_enabled() or passes.is_in_backward():
            return
        if self._ended:
            step, self._ended = self._ended, 0
            self._visit(step, "after")
        if id(module) not in self._seen:
            for name, part in named_modules(module):
                if id(part) not in self._seen:
                    self._seen[id(part)] = part
                    self._add(part, name or type(part).__name__)

    def _add(self, module: nn.Module, prefix: str) -> None:
        """BatchNorm's count of batches rightly depends on the accumulation."""
        for attribute, values in wrappers.persistent_buffers(module).items():
            is_plain = type(values) is Tensor and passes.has_values(values)
            if is_plain and attribute != "num_batches_tracked":
                kind = f"{type(module).__name__.removeprefix('FSDP')} {attribute} {values.shape}"
                name, self._counts[kind] = f"{prefix}.{attribute}", self._counts[kind] + 1
                if not matches_any(name, self._plan.ignore):
                    where = weakref.ref(module), attribute
                    self._buffers.append(_Buffer(*where, name, kind, self._counts[kind]))

    def _visit(self, step: int, when: str) -> None:
        for buffer in self._buffers:
            if (values := getattr(buffer.module(), buffer.attribute, None)) is None:
                continue
            # With the count, a pipeline's stage does not take another stage's layers for its own.
            same = buffer.kind, buffer.number, self._counts[buffer.kind], values.shape, values.dtype
            path = f"{self._plan.folder}/buffer-{key_of(same):x}-{step}-{when}"
            values, digest = tensors.dense_view(values), digest_tensor(values)
            if self._plan.baseline is not None:
                self._compare(buffer, values, digest, path, step)
            elif digest != buffer.digest and not (dist.is_initialized() and dist.get_rank()):
                StoredTensor(values.shape, values.dtype, path).write(values)
                buffer.digest = digest

    def _compare(self, buffer: _Buffer, values: Tensor, digest: str, path: str, step: int) -> None:
        if os.path.exists(path):
            buffer.path = path
        elif digest == buffer.digest or buffer.path.split("-")[:-2] != path.split("-")[:-2]:
            return
        expected = StoredTensor(values.shape, values.dtype, buffer.path).load()
        tolerance = self._tolerance() if values.is_floating_point() else EXACT
        text, own = difference(values, expected, tolerance, (HERE, THERE)), values.cpu()
        # A queue of gathered samples has them in another order at another size.
        is_reordered = text and not difference(_sorted(own), _sorted(expected), tolerance, ("", ""))
        if text and not (is_reordered or buffer.is_reported):
            buffer.is_reported, shard = True, f"{buffer.kind} {buffer.number}"
            self._journal.record(
                ParameterDifference(step, "buffer", buffer.name, text, shard=shard, values=digest)
            )
        if not is_reordered:
            values.data.copy_(expected)  # A pending backward pass may have saved the buffer.
        buffer.digest = digest_tensor(values)


def _sorted(values: Tensor) -> Tensor:
    return (values.abs() if values.is_complex() else values).double().flatten().sort().values
