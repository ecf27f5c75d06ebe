"""`check_sync` notices, in an unchanged test, that replicas differ after an optimizer step.

No rank ever waits for another here, and no collective is added to the test's own. This module finds
the models and hooks into every optimizer. The rest is in `checks.replicas`, in this order:

1. `recorder` keeps a history of digests for each replica, as the optimizer steps.
2. `history_exchange` collects all ranks' histories on the rank whose test ends last.
3. `compare_histories` finds where replicas diverged, and `divergence_report` words the error.
"""

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_ddp._common.errors import ReplicasDiffer
from pytest_ddp._common.stacks import is_users
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import replicas, world
from pytest_ddp._compat.torch.groups import live_groups
from pytest_ddp.checks.replicas.history_exchange import HistoryExchange
from pytest_ddp.checks.replicas.recorder import StepRecorder, optimizer_parameters
from pytest_ddp.checks.support import tensors
from pytest_ddp.checks.support.digests import digest_tensor

_ddp_models: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
#: How many monitors have started during the life of each group. Its members count alike without
#: communicating, so the count gives each monitor keys of its own in the group's store.
_monitor_counts: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()
#: The monitors that are running, innermost last.
_monitors: list["_ReplicaMonitor"] = []


@contextmanager
def watching_replicas() -> Iterator[Callable[[], None]]:
    """Fail if DDP or FSDP2 replicas differ after an optimizer step. Every rank must enter it.

    It yields a function with which any one rank can cancel the check. When these blocks are nested,
    as around a Hypothesis test and each of its examples, only the innermost records steps.
    """
    __tracebackhide__ = True
    groups = _prepare_torch()
    if groups is None:
        yield lambda: None
        return
    for group in groups:
        _monitor_counts[group] = _monitor_counts.get(group, 0) + 1
    monitor = _ReplicaMonitor(existing_models=list(_ddp_models))
    with ExitStack() as stack:
        _monitors.append(monitor)
        stack.callback(_monitors.remove, monitor)
        stack.enter_context(register_optimizer_step_pre_hook(monitor.before_step))
        stack.enter_context(register_optimizer_step_post_hook(monitor.after_step))
        yield monitor.cancel
    if errors := monitor.finish():
        raise ReplicasDiffer(*errors[0].args)


class _ReplicaMonitor:
    """Gives each replica on this rank a recorder, and passes each optimizer step on to them."""

    def __init__(self, existing_models: list[DistributedDataParallel]) -> None:
        self._exchanges: dict[dist.ProcessGroup, HistoryExchange] = {}
        self._depth, self._counts_at_start = len(_monitors), _monitor_counts.copy()
        self._seen_sharded_ids: set[int] = set()
        self._seen_optimizers: set[Optimizer] = set()
        for model in existing_models:
            self.add_ddp_model(model)
        self._recorders_of_existing_models = self._recorders()

    def add_ddp_model(self, model: DistributedDataParallel) -> None:
        """Record `model`, if it has replicas on other ranks."""
        reference = weakref.ref(model)

        def is_replica() -> bool:
            wrapper = reference()
            return wrapper is not None and not replicas.in_local_sgd_phase(wrapper)

        group = getattr(model, "process_group", None)
        if group in live_groups() and group.size() > 1:
            recorder = StepRecorder(model.module, is_replica, sharded=False)
            self._exchange_for(group).recorders.append(recorder)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Find out what `optimizer` updates, and record the state before its step."""
        if self is not _monitors[-1]:
            return
        self._add_sharded_models(optimizer)
        call_site = _user_call_site()
        self._look_for_master_copies(optimizer)
        self._add_parameters_outside_ddp(optimizer)
        for recorder in self._recorders():
            recorder.before_step(optimizer, call_site)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Record the state after `optimizer`'s step."""
        if self is not _monitors[-1]:
            return
        for recorder in self._recorders():
            recorder.after_step(optimizer)

    def cancel(self) -> None:
        """Drop what was recorded. Without this rank's histories, no rank compares any."""
        self._exchanges.clear()

    def finish(self) -> list[AssertionError]:
        """Submit the histories to each group, and return the errors that this rank found."""
        return [error for exchange in self._exchanges.values() if (error := exchange.submit())]

    def _recorders(self) -> list[StepRecorder]:
        return [one for exchange in self._exchanges.values() for one in exchange.recorders]

    def _exchange_for(self, group: dist.ProcessGroup) -> HistoryExchange:
        if group not in self._exchanges:
            key = f"{self._depth} {self._counts_at_start.get(group, 0)}"
            self._exchanges[group] = HistoryExchange.of(group, key)
        return self._exchanges[group]

    def _add_sharded_models(self, optimizer: Optimizer) -> None:
        """Record the FSDP2 models that `optimizer` updates, if their mesh has replicas.

        Only a mesh of two dimensions does.
        """
        for parameter in optimizer_parameters(optimizer):
            group = tensors.replica_group(parameter)
            if group is None or id(parameter) in self._seen_sharded_ids:
                continue
            self._seen_sharded_ids.add(id(parameter))
            if (root := _outermost_sharded_owner(parameter)) is not None:
                self._seen_sharded_ids.update(map(id, root.parameters()))
                recorder = StepRecorder(root, is_replica=lambda: True, sharded=True)
                self._exchange_for(group).recorders.append(recorder)

    def _look_for_master_copies(self, optimizer: Optimizer) -> None:
        """If `optimizer` updates no known model, find the models that it may hold copies of."""
        recorders = self._recorders()
        if any(recorder.is_updated_by(optimizer) for recorder in recorders):
            return
        for recorder in recorders:
            # An older model may be garbage, which one rank has collected and another has not.
            if recorder not in self._recorders_of_existing_models:
                recorder.adopt_if_master_copies(optimizer)

    def _add_parameters_outside_ddp(self, optimizer: Optimizer) -> None:
        """Record the parameters that share a model's optimizer, such as a loss's temperature.

        They count as replicas only if they begin equal, which a rank's own shard of a head does
        not. So their first values go into the signature by which histories are paired.
        """
        exchange = self._exchange_of_optimizer(optimizer)
        if exchange is None or optimizer in self._seen_optimizers:
            return
        self._seen_optimizers.add(optimizer)
        known = {id(one) for recorder in self._recorders() for one in recorder.module.parameters()}
        outside = nn.Module()
        for number, one in enumerate(optimizer_parameters(optimizer)):
            if id(one) not in known and type(one) is nn.Parameter:
                outside.register_parameter(f"<the optimizer's number {number}, outside DDP>", one)
        first_values = [digest_tensor(tensors.local_copy(one)) for one in outside.parameters()]
        if first_values:
            recorder = StepRecorder(outside, is_replica=lambda: True, sharded=False)
            recorder.history.signature += "".join(first_values)
            exchange.recorders.append(recorder)

    def _exchange_of_optimizer(self, optimizer: Optimizer) -> HistoryExchange | None:
        """Return the first exchange that has a model which `optimizer` updates."""
        for exchange in self._exchanges.values():
            if any(recorder.is_updated_by(optimizer) for recorder in exchange.recorders):
                return exchange
        return None


def _prepare_torch() -> list[dist.ProcessGroup] | None:
    """Start to track DDP models, and return the process groups that exist.

    If a private API of torch that this needs has moved, it turns the check off and returns None.
    """
    try:
        _track_ddp_models()
        return [group for group in live_groups() if world.store_of(group) is not None]
    except notices.MOVED as error:
        notices.turn_off("check_sync", error)
        return None


@functools.cache
def _track_ddp_models() -> None:
    """Keep every DDP model, present and future, in `_ddp_models`. It runs once in a process."""

    def add(model: DistributedDataParallel) -> None:
        _ddp_models.add(model)
        if _monitors:
            _monitors[-1].add_ddp_model(model)

    _ddp_models.update(replicas.live(DistributedDataParallel))
    replicas.after_each_construction(add)


def _outermost_sharded_owner(parameter: torch.Tensor) -> nn.Module | None:
    """Return the largest module that `fully_shard` was applied to and that holds `parameter`."""
    from torch.distributed.fsdp import FSDPModule

    modules: list[Any] = replicas.live(FSDPModule)
    owners = [module for module in modules if any(p is parameter for p in module.parameters())]
    return max(owners, key=lambda module: len(list(module.modules())), default=None)


def _user_call_site() -> str:
    """Return the innermost line of the user's code on this stack, as in "train.py:41", or ""."""
    frame = inspect.currentframe()
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
