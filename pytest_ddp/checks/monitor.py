"""`check_sync`: noticing in an unchanged test that replicas differ after an optimizer step.

No rank ever waits for another here, and no collective is added to the test's own. Each rank keeps
a log of digests, and leaves it in the process group's store when the test ends. The rank that ends
last finds all the logs there, and judges them.
"""

import functools
import inspect
import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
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
from pytest_ddp.checks.replicas.compare_histories import Log, first_fork
from pytest_ddp.checks.replicas.step_history import Track, stepped_by
from pytest_ddp.checks.support import tensors
from pytest_ddp.checks.support.digests import digest_tensor

_models: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
#: How many watches each group has seen begin. Its members agree on that without talking.
_watch_counts: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()
_watches: list["_Watch"] = []


@contextmanager
def watching_replicas() -> Iterator[Callable[[], None]]:
    """Fail if DDP or FSDP2 replicas differ after an optimizer step. Every rank must enter it.

    It gives a function with which one rank calls the judgement off. Of nested watches, as around
    a property and its example, only the inner one looks.
    """
    __tracebackhide__ = True
    try:
        _learn_of_models()
        groups = [group for group in live_groups() if world.store_of(group) is not None]
    except notices.MOVED as error:
        notices.turn_off("check_sync", error)
        groups = None
    if groups is None:
        yield lambda: None
        return
    for group in groups:
        _watch_counts[group] = _watch_counts.get(group, 0) + 1
    watch = _Watch()
    for model in list(_models):
        watch.add(model)
    watch.older = [track for circle in watch.circles.values() for track in circle.tracks]
    with ExitStack() as stack:
        _watches.append(watch)
        stack.callback(_watches.remove, watch)
        stack.enter_context(register_optimizer_step_pre_hook(watch.before_step))
        stack.enter_context(register_optimizer_step_post_hook(watch.after_step))
        yield watch.circles.clear
    found = [fork for circle in watch.circles.values() if (fork := circle.hand_in())]
    if found:
        raise ReplicasDiffer(*found[0].args)


@functools.cache
def _learn_of_models() -> None:
    def note(model: DistributedDataParallel) -> None:
        _models.add(model)
        for watch in _watches[-1:]:
            watch.add(model)

    _models.update(replicas.live(DistributedDataParallel))
    replicas.after_each_construction(note)


@dataclass
class _Circle:
    """The members of one process group. The store outlasts `destroy_process_group`."""

    store: dist.Store
    rank: int
    ranks: list[int]
    tracks: list[Track] = field(default_factory=list)

    @classmethod
    def of(cls, group: dist.ProcessGroup, watch: str) -> "_Circle":
        ranks = dist.get_process_group_ranks(group)
        prefix = f"pytest-ddp check_sync {ranks} {watch}"
        return cls(dist.PrefixStore(prefix, world.store_of(group)), dist.get_rank(), ranks)

    def hand_in(self) -> AssertionError | None:
        logs = json.dumps([asdict(track.close()) for track in self.tracks])
        try:
            self.store.set(str(self.rank), logs)
            if self.store.add("ended", 1) != len(self.ranks):
                return None
            found = {rank: json.loads(self.store.get(str(rank))) for rank in self.ranks}
        except dist.DistError:  # A store of the test's own, whose host has closed it.
            return None
        return first_fork({rank: list(map(Log.revive, own)) for rank, own in found.items()})


class _Watch:
    def __init__(self) -> None:
        self.circles: dict[dist.ProcessGroup, _Circle] = {}
        #: Those of models that were built before the watch began.
        self.older: list[Track] = []
        self._looked_up: set[int] = set()
        self._optimizers: set[Optimizer] = set()
        self._depth, self._counts = len(_watches), _watch_counts.copy()

    def add(self, model: DistributedDataParallel) -> None:
        reference = weakref.ref(model)

        def is_replica() -> bool:
            wrapper = reference()
            return wrapper is not None and not replicas.in_local_sgd_phase(wrapper)

        group = getattr(model, "process_group", None)
        if group in live_groups() and group.size() > 1:
            self._circle(group).tracks.append(Track(model.module, is_replica, sharded=False))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self is not _watches[-1]:
            return
        self._add_sharded(optimizer)
        place = _users_place()
        if not any(track.is_stepped_by(optimizer) for track in self._tracks()):
            # An older model may be garbage, which one rank has collected and another has not.
            for track in (track for track in self._tracks() if track not in self.older):
                track.adopt_if_alike(optimizer)
        self._add_strays(optimizer)
        for track in self._tracks():
            track.before_step(optimizer, place)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        for track in self._tracks():
            track.after_step(optimizer)

    def _tracks(self) -> list[Track]:
        circles = self.circles.values() if self is _watches[-1] else ()
        return [track for circle in circles for track in circle.tracks]

    def _circle(self, group: dist.ProcessGroup) -> _Circle:
        if group not in self.circles:
            self.circles[group] = _Circle.of(group, f"{self._depth} {self._counts.get(group, 0)}")
        return self.circles[group]

    def _add_strays(self, optimizer: Optimizer) -> None:
        """Parameters outside DDP that share its optimizer, such as a loss's temperature.

        They count as replicas only if they begin equal: a rank's own shard of a head does not.
        """
        circles = self.circles.values()
        home = next((c for c in circles if any(t.is_stepped_by(optimizer) for t in c.tracks)), None)
        if home is None or optimizer in self._optimizers:
            return
        self._optimizers.add(optimizer)
        known = {id(one) for track in self._tracks() for one in track.module.parameters()}
        strays = nn.Module()
        for number, one in enumerate(stepped_by(optimizer)):
            if id(one) not in known and type(one) is nn.Parameter:
                strays.register_parameter(f"<the optimizer's number {number}, outside DDP>", one)
        if starts := [digest_tensor(tensors.local_copy(one)) for one in strays.parameters()]:
            home.tracks.append(track := Track(strays, lambda: True, sharded=False))
            track.log.signature += "".join(starts)

    def _add_sharded(self, optimizer: Optimizer) -> None:
        """FSDP2 has replicas only on a mesh of two dimensions."""
        for parameter in stepped_by(optimizer):
            group = tensors.replica_group(parameter)
            if group is None or id(parameter) in self._looked_up:
                continue
            self._looked_up.add(id(parameter))
            if (root := _outermost_sharded_owner(parameter)) is not None:
                self._looked_up.update(map(id, root.parameters()))
                self._circle(group).tracks.append(Track(root, lambda: True, sharded=True))


def _outermost_sharded_owner(parameter: torch.Tensor) -> nn.Module | None:
    from torch.distributed.fsdp import FSDPModule

    modules: list[Any] = replicas.live(FSDPModule)
    owners = [module for module in modules if any(p is parameter for p in module.parameters())]
    return max(owners, key=lambda module: len(list(module.modules())), default=None)


def _users_place() -> str:
    frame = inspect.currentframe()
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
