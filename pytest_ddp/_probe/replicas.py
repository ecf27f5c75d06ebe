"""Recording, for `check_sync`, a digest of each replica's weights at each optimizer step.

Nothing is kept from one step to the next but the latest digests, so memory does not grow with the
job. `_rules/replicas.py` compares the ranks' records.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from inspect import currentframe
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ddp._common.stacks import users_place
from pytest_ddp._compat import partitions
from pytest_ddp._compat.torch import passes, wrappers
from pytest_ddp._probe import callers, hooks, steps
from pytest_ddp._probe.models import DdpModel, Models, running_modules
from pytest_ddp._probe.parallelism import (
    Parallelism,
    name_parameters,
    owners_of,
    replicas_on_meshes,
)
from pytest_ddp._probe.recorders import Recorder, Subscription
from pytest_ddp._state import tensors
from pytest_ddp._state.hashing import digest_tensor, digest_texts
from pytest_ddp._state.state_entries import comparable, matches_any, state_entries
from pytest_ddp.trace.journal import JournalWriter
from pytest_ddp.trace.records import ParameterSample, Replica, ReplicaSample, ReplicaUpdate

#: These three bound only the detail of a report, and decide no verdict. Samples are taken of about
#: so many parameters in all, in the first states, since most replicas part within a few steps.
_MOST_SAMPLES, _EXCERPT_LENGTH, _MOST_UNUSED_NAMES = 2000, 32, 8

Parameters = Mapping[str, Tensor]


class ReplicaRecorder(Recorder):
    """Finds out which parameters have replicas, and passes each update on to their trackers."""

    def __init__(self, journal: JournalWriter, models: Models, local: Sequence[str]) -> None:
        """`local` has the patterns of `local_parameters=`."""
        super().__init__(journal, ["check_sync"])
        self._models, self._local = models, local
        self._trackers: list[_Tracker] = []
        self._ddp_trackers: dict[DdpModel, _Tracker] = {}
        self._older_models = models.ddp_models()
        #: The parameters that have been looked at, by id.
        self._seen: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        #: The widest set of ranks over which a wrapper averages gradients.
        self._data_ranks: Sequence[int] = ()
        #: By id, the innermost modules that have called all_to_all. None stands for other code.
        self._exchangers: dict[int, nn.Module | None] = {}

    def subscriptions(self) -> Iterator[Subscription]:
        self._models.follow_construction()
        for model in self._older_models:
            if not model.is_of_a_test:
                self._add_ddp_model(model)
        yield self._models.ddp_wrapped, self._note_wrapping
        yield hooks.before_collective, self._note_exchange
        yield steps.before_update, self._before_update
        yield steps.after_update, self._after_update

    def finish(self, *, is_complete: bool) -> None:
        for tracker in self._trackers if is_complete else ():
            tracker.finish()

    def _note_exchange(self, kind: str, ranks: tuple[int, ...], sent: list[Tensor]) -> None:
        if kind.startswith("all_to_all") and not self._seen and not passes.is_in_backward():
            *_, module = None, *running_modules(callers.frames_from(currentframe()))
            self._exchangers[id(module)] = module

    def _before_update(self, update: steps.Update) -> None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._add_new_parameters(update)
        stepped = set(map(id, update.parameters))
        for tracker in self._trackers:
            tracker.before_update(update, stepped)

    def _after_update(self, update: steps.Update) -> None:
        trackers = [tracker for tracker in self._trackers if tracker.is_updating]
        place, settings = users_place(), _plain_settings(update.optimizer) if trackers else {}
        for tracker in trackers:
            tracker.after_update(update, place, settings)

    def _add(
        self,
        parameters: Callable[[], Parameters],
        ranks: Sequence[int],
        spread: Parallelism,
        among: int = 1,
        **unwrapped: Any,
    ) -> "_Tracker":
        """Track a replica. One outside any wrapper is `among` so many, and has more fields."""

        def replicated() -> Parameters:
            return {n: p for n, p in parameters().items() if not matches_any(n, self._local)}

        trainable = _trainable(replicated())
        shapes = (f"{name} {list(p.shape)}" for name, p in trainable.items())
        replica = Replica(
            len(self._trackers),
            digest_texts(shapes),
            dist.get_rank(),
            list(ranks),
            spread.wrapper,
            spread.hook,
            spread.tensor_parallel,
            **unwrapped,
        )
        tracker = _Tracker(self.journal, replica, replicated, trainable, _MOST_SAMPLES // among)
        self._trackers.append(tracker)
        return tracker

    def _note_wrapping(self, model: DdpModel) -> None:
        model.is_of_a_test = True
        self._add_ddp_model(model)

    def _add_ddp_model(self, model: DdpModel) -> None:
        """Keep the module alive from here on, so that all ranks have it to compare at the end."""
        module = model.module()
        if module is None or model in self._ddp_trackers or not dist.is_initialized():
            return

        def parameters() -> Parameters:  # As they are now: replacing one is a common fault.
            entries = state_entries(module, ["parameter"], replicated_only=True)
            return {entry.name: entry.value for entry in entries}

        self._ddp_trackers[model] = self._add(parameters, model.ranks, Parallelism())
        self._ddp_trackers[model].ddp = model

    def _add_new_parameters(self, update: steps.Update) -> None:
        """Give trackers to the parameters that are updated for the first time."""
        new = {id(p): p for p in update.parameters if id(p) not in self._seen}
        if not new:
            return
        self._seen.update(new)
        stepped, partners = set(map(id, update.parameters)), []
        if all(stepped.isdisjoint(model.parameter_ids()) for model in self._ddp_trackers):
            for model in self._older_models:
                if not stepped.isdisjoint(model.parameter_ids()):
                    self._add_ddp_model(model)
        for model in self._ddp_trackers:
            own = model.parameter_ids()
            if not own.isdisjoint(stepped):
                partners.append(model.ranks)
                new = {key: parameter for key, parameter in new.items() if key not in own}
            if not own.isdisjoint(stepped) or model not in self._older_models:
                self._data_ranks = max(self._data_ranks, model.ranks, key=len)
        if not partners and (
            self._add_zero_partitions(update) or self._adopt_master_copies(update)
        ):
            return
        rest = list(new.values())
        if any(tensors.is_sharded(p) or wrappers.is_flattened(p) for p in rest):
            rest = self._add_sharded(rest)
        # A larger plain tensor is as a rule a rank's own, as a flat partition is.
        outside = {
            id(p): p
            for p in rest
            if type(p) is nn.Parameter or (type(p) is Tensor and p.numel() == 1)
        }
        if outside:
            ranks = next(iter(partners), self._data_ranks or range(dist.get_world_size()))
            self._add_unwrapped(outside, name_parameters(update.parameters), ranks)

    def _add_unwrapped(
        self, outside: dict[int, Tensor], named: Parameters, ranks: Sequence[int]
    ) -> None:
        owners = owners_of(outside.values(), nn.Module)
        layers = {id(p): id(owner) for owner in owners for p in owner.parameters(recurse=False)}
        exchangers = self._exchangers.values()
        experts = {
            id(p) for module in exchangers if module is not None for p in module.parameters()
        }
        for name, parameter in named.items():
            if (key := id(parameter)) in outside:
                self._add(
                    {name: parameter}.copy,
                    ranks,
                    Parallelism(),
                    len(outside),
                    unwrapped=name,
                    elements=parameter.numel(),
                    layer=layers.get(key, key),
                    may_be_expert=key in experts or id(None) in self._exchangers,
                )

    def _add_zero_partitions(self, update: steps.Update) -> bool:
        """Track the model whose partitions DeepSpeed updates. In stage 3 it has no replicas."""
        found = partitions.find_all() if wrappers.deepspeed_engine_class() else []
        own = [partition for partition in found if partition.optimizer is update.optimizer]
        for partition in own:
            self._seen[id(partition.tensor)] = partition.tensor
            self._data_ranks = max(self._data_ranks, partition.ranks, key=len)
            names = (span.name for span in partition.spans)
            named = dict(zip(names, partition.parameters, strict=True))
            ranks = partition.ranks if partition.is_gathered else [dist.get_rank()]
            tracker = self._add(named.copy, ranks, Parallelism("DeepSpeed"))
            tracker.master_optimizers.add(update.optimizer)
        return bool(own)

    def _adopt_master_copies(self, update: steps.Update) -> bool:
        """An optimizer with as many loose elements as a DDP model trains holds its fp32 copies."""
        # An older model may be garbage, which one rank has collected and another has not.
        trackers = (t for model, t in self._ddp_trackers.items() if model not in self._older_models)
        elements = _count_elements(update.parameters)
        alike = [
            t for t in trackers if elements == _count_elements(_trainable(t.parameters()).values())
        ]
        if alike and owners_of(update.parameters, nn.Module):
            return False  # It is a second network of the same size.
        for tracker in alike:
            tracker.master_optimizers.add(update.optimizer)
        return bool(alike)

    def _add_sharded(self, parameters: list[Tensor]) -> list[Tensor]:
        """Track what FSDP or tensor parallelism replicates. Return what neither covers."""
        spread, named = Parallelism.of(parameters), name_parameters(parameters)
        self._data_ranks = max(self._data_ranks, spread.data_ranks or [dist.get_rank()], key=len)
        covered = {id(p) for p in parameters if tensors.is_sharded(p) or wrappers.is_flattened(p)}
        for ranks, replicated in replicas_on_meshes(named, spread):
            self._add(replicated.copy, ranks, spread.along(ranks))
            covered |= set(map(id, replicated.values()))
        self._add(dict, [dist.get_rank()], spread)  # Tells the rule that a wrapper is at work.
        return [parameter for parameter in parameters if id(parameter) not in covered]


class _Tracker:
    """Writes the records of one replica."""

    def __init__(
        self,
        journal: JournalWriter,
        replica: Replica,
        parameters: Callable[[], Parameters],
        trainable: Iterable[str],
        most_samples: int,
    ) -> None:
        self.parameters = parameters
        self.ddp: DdpModel | None = None
        #: These hold fp32 copies of the parameters. The loop copies their result back after a step.
        self.master_optimizers: set[Optimizer] = set()
        self._journal, self._replica, self._samples_left = journal, replica, most_samples
        self._ever_trainable = set(trainable)
        self._samples: dict[str, ParameterSample] = {}
        self._updated: Parameters = {}
        self._step, self._state, self._sampled_states = 0, "", 0
        #: An update through master copies, whose result has yet to be seen.
        self._unfinished: ReplicaUpdate | None = None
        self._has_stopped = len(replica.ranks) < 2
        journal.record(replica)

    @property
    def is_updating(self) -> bool:
        return bool(self._updated)

    def before_update(self, update: steps.Update, stepped: set[int]) -> None:
        self._updated = {}
        if self._has_stopped:
            return
        own, is_master = self._trained(), update.optimizer in self.master_optimizers
        updated = {name: p for name, p in own.items() if is_master or id(p) in stepped}
        if not updated:
            return
        wrapper = self.ddp.wrapper() if self.ddp else None
        # A CUDA graph's capture forbids reading a tensor, and its replays call no hook.
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_capturing or (wrapper is not None and wrappers.in_local_sgd_phase(wrapper)):
            self._has_stopped = True
            return
        if not self._step and wrapper is not None:  # A hook is registered after the wrapping.
            self._replica.wrapper, self._replica.hook = "DDP", wrappers.communication_hook(wrapper)
            self._journal.record(self._replica)
        if update.step != self._step:
            self._complete_last_update(self._read(own))
        self._updated, self._unfinished = updated, None

    def after_update(self, update: steps.Update, place: str, settings: dict[str, str]) -> None:
        updated, self._updated = self._updated, {}
        self._step, before = update.step, self._state
        gradients = digest_texts(_sample(p.grad).digest for p in updated.values())
        unused = [name for name, p in updated.items() if p.requires_grad and p.grad is None]
        after = self._read(updated)
        record = ReplicaUpdate(
            self._replica.number,
            update.step,
            place,
            before,
            after,
            gradients,
            settings,
            unused[:_MOST_UNUSED_NAMES],
            digest_texts(updated),
        )
        self._journal.record(record)
        self._unfinished = record if update.optimizer in self.master_optimizers else None

    def finish(self) -> None:
        if not self._has_stopped:
            self._samples = {}
            self._complete_last_update(self._read(self._trained(), is_final=True))

    def _complete_last_update(self, state: str) -> None:
        if self._unfinished is not None:
            self._unfinished.after = state
            self._journal.record(self._unfinished)

    def _trained(self) -> Parameters:
        """Return the parameters that have ever been trainable."""
        parameters = self.parameters()
        self._ever_trainable |= _trainable(parameters).keys()
        return {name: p for name, p in parameters.items() if name in self._ever_trainable}

    def _read(self, changed: Parameters, *, is_final: bool = False) -> str:
        """Read these parameters anew, and return the state of the whole replica."""
        in_detail = is_final or self._samples_left > 0 or self._sampled_states < 2
        self._samples |= {name: _sample(p, in_detail=in_detail) for name, p in changed.items()}
        state = digest_texts(sorted(f"{name} {s.digest}" for name, s in self._samples.items()))
        if is_final or (in_detail and state != self._state):
            self._samples_left -= len(self._samples)
            self._sampled_states += 1
            self._journal.record(
                ReplicaSample(self._replica.number, state, self._samples, is_final)
            )
        self._state = state
        return state


def _sample(tensor: Tensor | None, *, in_detail: bool = False) -> ParameterSample:
    with passes.bypassing_modes(tensor):
        return _sample_value(comparable(tensor), in_detail=in_detail)


def _sample_value(value: Tensor | str, *, in_detail: bool) -> ParameterSample:
    if isinstance(value, str) or not in_detail:
        digest = value if isinstance(value, str) else digest_tensor(value)
        return ParameterSample(digest, [], is_whole=False, total=0.0)
    flat = (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).reshape(-1)
    excerpt = flat[:: max(1, math.ceil(len(flat) / _EXCERPT_LENGTH))].double().tolist()
    total = sum(float(chunk.double().sum()) for chunk in tensors.chunks(flat))
    return ParameterSample(digest_tensor(value), excerpt, len(excerpt) == len(flat), total)


def _trainable(parameters: Parameters) -> Parameters:
    return {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}


def _plain_settings(optimizer: Optimizer) -> dict[str, str]:
    """Return the settings that are numbers or tuples, and the learning rate even as a tensor."""
    return {
        f"param_groups[{number}].{name}": repr(value)
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if isinstance(value, int | float | tuple) or name == "lr"
    }


def _count_elements(parameters: Iterable[Tensor]) -> int:
    return sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))
