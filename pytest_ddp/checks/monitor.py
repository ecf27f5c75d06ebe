"""`check_sync` notices, in an unchanged test, that replicas differ after an optimizer step.

No rank ever waits for another here, and no collective is added to the test's own. This module hooks
into every optimizer. The rest is in `checks.replicas`, in this order:

1. `ddp_models` and `replica_finder` say which parameters have replicas, and on which ranks.
2. `recorder` keeps a history of digests for each replica, as the optimizer steps.
3. `history_exchange` collects all ranks' histories on the rank whose test ends last.
4. `compare_histories` finds where replicas diverged, and `divergence_report` words the error.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_ddp._common import cautions
from pytest_ddp._common.errors import CheckFailed
from pytest_ddp._common.stacks import users_place
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch.groups import live_groups
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._state import tensors
from pytest_ddp.checks.replicas import ddp_models
from pytest_ddp.checks.replicas.ddp_models import DdpModel
from pytest_ddp.checks.replicas.history_exchange import HistoryExchange
from pytest_ddp.checks.replicas.recorder import StepRecorder, optimizer_parameters
from pytest_ddp.checks.replicas.replica_finder import name_parameters, replicas_on_meshes
from pytest_ddp.checks.support import world_size
from pytest_ddp.checks.support.last_rank import RunKeys

_NOTHING_COMPARED = (
    "no optimizer stepped a parameter that has a replica on another rank, or that began equal "
    "there; train a replicated model, or leave check_sync off"
)
_ONE_RANK = "check_sync compared nothing, since there is only one rank"
_LEFT_OUT = (
    "check_sync left out {} of {} stepped parameters, which began with other values on each rank; "
    "if they are meant to be replicas, broadcast them first"
)
#: The monitors that are running, innermost last.
_monitors: list["_ReplicaMonitor"] = []


@contextmanager
def watching_replicas(asked_by: str = "option") -> Iterator[Callable[[], None]]:
    """Fail if replicas differ after an optimizer step. Every rank must enter it.

    `asked_by` is as in `Settings.checks`. It yields a function with which any one rank
    can cancel the check. When these blocks are nested, as around a Hypothesis test and each of its
    examples, only the innermost records steps.
    """
    __tracebackhide__ = True
    keys = RunKeys(f"check_sync {len(_monitors)}")
    monitor = _ReplicaMonitor(ddp_models.existing(), asked_by, keys)
    with ExitStack() as stack:
        _monitors.append(monitor)
        stack.callback(_monitors.remove, monitor)
        stack.enter_context(ddp_models.on_construction(monitor.add_ddp_model))
        stack.enter_context(register_optimizer_step_pre_hook(monitor.before_step))
        stack.enter_context(register_optimizer_step_post_hook(monitor.after_step))
        yield monitor.cancel
    monitor.finish()


class _ReplicaMonitor:
    """Gives each replica on this rank a recorder, and passes each optimizer step on to them."""

    def __init__(self, existing_models: list[DdpModel], asked_by: str, keys: RunKeys) -> None:
        self._by_test = asked_by == "test"
        self._exchanges: dict[dist.ProcessGroup, HistoryExchange] = {}
        self._keys = keys
        #: The parameters that have been looked at. They are kept, so that their ids stay theirs.
        self._seen: dict[int, Tensor] = {}
        #: The recorders for parameters that nothing distributes.
        self._unwrapped: list[StepRecorder] = []
        self._has_stepped = self._steps_wrapped_model = self._is_cancelled = False
        for model in existing_models:
            self.add_ddp_model(model)
        self._recorders_of_existing_models = self._recorders()
        self._world_exchange = self._exchange_of_world()

    def add_ddp_model(self, model: DdpModel) -> None:
        """Record `model`, if it has replicas on other ranks, also once its wrapper is gone."""
        if model.group in live_groups() and model.group.size() > 1:
            recorder = StepRecorder(model.parameters, model.parallelism, model.is_replica)
            self._exchange_for(model.group).recorders.append(recorder)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Find out what `optimizer` updates, and record the state before its step."""
        if self is not _monitors[-1] or self._is_cancelled:
            return
        with self._guarded():
            self._record_before_step(optimizer)

    def _record_before_step(self, optimizer: Optimizer) -> None:
        self._has_stepped = True
        self._world_exchange = self._world_exchange or self._exchange_of_world()
        self._look_for_master_copies(optimizer)
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._add_new_parameters(optimizer)
        call_site, stepped = users_place(), set(map(id, optimizer_parameters(optimizer)))
        for recorder in self._recorders():
            recorder.before_step(optimizer, stepped, call_site)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Record the state after `optimizer`'s step."""
        if self is _monitors[-1]:
            with self._guarded():
                stepped = set(map(id, optimizer_parameters(optimizer)))
                for recorder in self._recorders():
                    recorder.after_step(optimizer, stepped)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """End the check at an error of its own, which would pass for the optimizer's."""
        try:
            yield
        except notices.MOVED as error:
            notices.turn_off_check("check_sync", error)
            self.cancel()

    def cancel(self) -> None:
        """Drop what was recorded. Without this rank's histories, no rank compares any."""
        self._exchanges.clear()
        self._is_cancelled = True

    def finish(self) -> None:
        """Submit the histories to each group, and raise if this rank finds that they differ."""
        __tracebackhide__ = True
        if self._is_cancelled:
            return
        stepped = [one for one in self._recorders() if one.history.steps]
        has_compared = any(not one.is_guess for one in stepped)
        if self._world_exchange is not None and (has_compared or self._steps_wrapped_model):
            recorders = self._world_exchange.recorders
            recorders[:] = [one for one in recorders if one not in self._unwrapped]
        results = {one: one.submit() for one in self._exchanges.values()}
        judged = list(filter(None, results.values()))  # Only a group's last rank has a judgement.
        if any(result.has_compared for result in judged):
            notices.note("compared", setting="check_sync")
        elif judged or not stepped:
            notices.note("idle", _NOTHING_COMPARED, setting="check_sync")
        for result in judged:
            if result.error is not None:
                raise CheckFailed(*result.error.args)
        if _monitors:
            return
        if self._has_stepped and world_size.is_one():
            cautions.issue_at_size_one(_ONE_RANK)
        last = self._world_exchange and results[self._world_exchange]
        if last and last.has_compared and last.unpaired and not has_compared:
            cautions.remark(_LEFT_OUT.format(last.unpaired, len(stepped)))

    def _recorders(self) -> list[StepRecorder]:
        return [one for exchange in self._exchanges.values() for one in exchange.recorders]

    def _exchange_for(self, group: dist.ProcessGroup) -> HistoryExchange:
        if group not in self._exchanges:
            self._exchanges[group] = HistoryExchange(self._keys.open(group))
        return self._exchanges[group]

    def _exchange_of_world(self) -> HistoryExchange | None:
        """Return the exchange for parameters that no wrapper distributes, if those count."""
        if self._by_test and dist.group.WORLD is not None and dist.get_world_size() > 1:
            return self._exchange_for(dist.group.WORLD)
        return None

    def _look_for_master_copies(self, optimizer: Optimizer) -> None:
        """If `optimizer` updates no known model, find the models that it may hold copies of."""
        recorders, stepped = self._recorders(), set(map(id, optimizer_parameters(optimizer)))
        if any(recorder.holds_any(stepped) for recorder in recorders):
            return
        for recorder in recorders:
            # An older model may be garbage, which one rank has collected and another has not.
            if recorder not in self._recorders_of_existing_models and not recorder.is_guess:
                recorder.adopt_if_master_copies(optimizer)

    def _add_new_parameters(self, optimizer: Optimizer) -> None:
        """Give recorders to the optimizer's parameters that are stepped for the first time."""
        parameters = optimizer_parameters(optimizer)
        new = {id(one): one for one in parameters if id(one) not in self._seen}
        if not new:
            return
        self._seen |= new
        exchange = self._exchange_of_ddp_model(set(map(id, parameters)))
        if any(map(tensors.is_sharded, new.values())) and exchange is None:
            self._add_mesh_parameters(list(new.values()))
            return
        known = {
            id(one) for recorder in self._recorders() for one in recorder.parameters().values()
        }
        outside = {
            f"<the optimizer's number {number}, outside DDP>": one
            for number, one in enumerate(parameters)
            if id(one) in new and id(one) not in known and type(one) is nn.Parameter
        }
        if exchange is not None:  # Such as a loss's temperature.
            exchange.recorders += _guesses(outside)
        elif self._world_exchange is not None and outside:
            self._add_unwrapped(list(outside.values()), self._world_exchange)

    def _add_mesh_parameters(self, parameters: list[Tensor]) -> None:
        """Record the replicated parts of a model under FSDP2 or tensor parallelism."""
        self._steps_wrapped_model = True
        parallelism = Parallelism.of(parameters)
        named = name_parameters(parameters, "<the optimizer's number {}>")
        for group, replicated in replicas_on_meshes(named, parallelism):
            along = parallelism.along(dist.get_process_group_ranks(group))
            self._exchange_for(group).recorders.append(StepRecorder.of(replicated, along))

    def _add_unwrapped(self, parameters: list[Tensor], exchange: HistoryExchange) -> None:
        """Record parameters that count only if the test turns out to train no wrapped model."""
        if Parallelism.of(parameters).wrapper:
            self._steps_wrapped_model = True
        elif not self._steps_wrapped_model:
            guesses = _guesses(name_parameters(parameters, "<the optimizer's number {}>"))
            self._unwrapped += guesses
            exchange.recorders += guesses

    def _exchange_of_ddp_model(self, stepped: set[int]) -> HistoryExchange | None:
        """Return the first exchange that has a DDP model with any of these parameters."""
        for exchange in self._exchanges.values():
            if any(not one.is_guess and one.holds_any(stepped) for one in exchange.recorders):
                return exchange
        return None


def _guesses(parameters: Mapping[str, Tensor]) -> list[StepRecorder]:
    """Record each parameter on its own, as a replica only of one that begins with equal values.

    A rank's own shard of a layer does not.
    """
    return [StepRecorder.guess(name, one, len(parameters)) for name, one in parameters.items()]
