"""This rank's place in its process group: the `ddp` fixture's value, and the connections."""

import contextlib
import gc
import stat
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pytest_ddp._common import linux, own_device
from pytest_ddp._common.unpatched import os, socket
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import gpus, signed_objects, unpickling
from pytest_ddp._compat.torch import groups as compat
from pytest_ddp._probe.observer import Observer
from pytest_ddp._protocol import pickling
from pytest_ddp._protocol.requests import Join
from pytest_ddp._rank import gpu
from pytest_ddp._rank.remote_store import RemoteStore

# The controller enforces the test's timeout; torch's must never come first.
_TORCH_TIMEOUT = timedelta(days=1)
# Subgroups stay alive, since libraries cache them. Each holds threads and sockets.
_MAX_GROUPS = 32
T = TypeVar("T")


@dataclass(frozen=True)
class RankContext:
    """Who this process is among the ranks of the test."""

    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    backend: str
    _gather: Callable[[Any], list[Any]] = field(compare=False)

    def __repr__(self) -> str:
        return f"<ddp rank {self.rank} of {self.world_size}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Hypothesis would otherwise print every field of a dataclass.
        printer.text(repr(self))

    def gather(self, obj: T) -> list[T]:
        """Return every rank's `obj`, in rank order, on every rank. All ranks must call it."""
        __tracebackhide__ = True
        return self._gather(obj)


class Membership:
    """Connects the rank to the others, and knows whether its groups can serve another test."""

    def __init__(self, join: Join, observer: Observer) -> None:
        self._observer = observer
        self._join = join
        self.sockets = PeerSockets()
        self._root_store = _open_store(join.store)
        self._root_store.set_timeout(_TORCH_TIMEOUT)
        self._store: dist.Store = self._root_store
        self._connections = 0
        self._rendezvous_count = 0
        self._groups_made = 0
        self._side_group: Any = None
        self._signing_key = b""
        self._default: dist.ProcessGroup | None = None
        device = torch.device(join.device)
        self.context = RankContext(
            join.rank, join.local_rank, join.world_size, device, join.backend, self._gather
        )
        self._sees_groups = False
        with notices.optional(f"{notices.DIAGNOSIS} and the reuse of ranks"):
            compat.around_group_creation(self._connecting)
            compat.naming_state(), compat.live_groups()
            self._sees_groups = True
        if not self._sees_groups:
            observer.stop()
        with notices.optional("the rendezvous on loopback for init=False"):
            compat.serve_rendezvous(int(join.variables["MASTER_PORT"]), self._next_store)

    def connect(self) -> None:
        """Bind the rank to its device, and make the default group unless the test will."""
        join, device = self._join, self.context.device
        gpu.bind(device)
        own_device.assign(device)
        if join.init and not dist.is_initialized():  # The user's code may make it on import.
            dist.init_process_group(
                join.backend,
                store=self._next_store(),
                rank=join.rank,
                world_size=join.world_size,
                timeout=_TORCH_TIMEOUT,
            )
            if "nccl" in join.backend:
                # A group's first call connects it, and no abort ends that wait. `device_id` would
                # connect it too, but then every rank must take part in making any subgroup.
                dist.all_reduce(torch.zeros(1, device=device))
                gpu.finish_work(device)
        self.adopt_default_group()

    @property
    def can_reconnect(self) -> bool:
        """Whether the groups can be made anew here. A fixture may know a subgroup by name alone."""
        return self._sees_groups and self._join.init and len(compat.live_groups()) == 1

    def abort_queues(self, before_cutting_short: Callable[[], None] = lambda: None) -> None:
        """Abort any NCCL communicators. If that leaves results unfinished, call the hook first."""
        if backends := _queueing_backends():
            if gpu.is_busy(self.context.device):
                before_cutting_short()
            gpus.abort([backend for backend, _ in backends])

    def abort_queues_with(self, gone: Collection[int]) -> bool:
        """Abort the communicators that need one of these ranks, unless the device is at work.

        Return whether that is done.
        """
        needy = [one for one, members in _queueing_backends() if set(members) & set(gone)]
        if needy and gpu.is_busy(self.context.device):
            return False
        gpus.abort(needy)
        return True

    def has_queues_without(self, gone: Collection[int]) -> bool:
        """Say whether this rank has a communicator that needs none of these ranks."""
        return any(set(members).isdisjoint(gone) for _, members in _queueing_backends())

    def hide_barrier_warning(self) -> None:
        """Ignore torch's advice to pass `device_id`, since the user did not make the group."""
        if self._join.init and "nccl" in self._join.backend:
            warnings.filterwarnings("ignore", gpus.BARRIER_WARNING)

    def disconnect(self) -> bool:
        """Destroy every group. Return False if something still holds one, and so is broken."""
        self.sockets.cut()
        self.abort_queues()
        groups = [weakref.ref(group) for group in compat.live_groups()]
        self._default = self._side_group = None
        if dist.is_initialized():
            dist.destroy_process_group()
        if any(group() for group in groups):
            gc.collect()
        return not any(group() for group in groups)

    def reconnect(self) -> None:
        """Make the default group anew, under keys that the old one has not used."""
        self._connections += 1
        self._store = dist.PrefixStore(f"connection{self._connections}", self._root_store)
        self._rendezvous_count = 0
        self._observer.forget_groups()
        self.connect()

    def adopt_default_group(self) -> None:
        """Take the default group as it is now, or its absence, for what each test should find."""
        self._default = dist.group.WORLD
        self._groups_made_then = self._groups_made

    def fixtures_made_group(self) -> None:
        """Accept a default group that wider fixtures have made under `init=False`."""
        if not self._join.init:
            self.adopt_default_group()

    def health(self, *, scope_ended: bool) -> str | None:
        """Return what must be equal on all ranks for them to be reused; None forbids the reuse."""
        if dist.group.WORLD is not self._default or torch.is_inference_mode_enabled():
            return None
        if not (self._sees_groups and gpu.is_sound(self.context.device)):
            return None
        # Frameworks remember that they set a group up, even after they have destroyed it.
        allowed = 0 if scope_ended else self._groups_made_then
        if not self._join.init and self._groups_made > allowed:
            return None
        if len(compat.live_groups()) > _MAX_GROUPS:
            return None
        return f"{compat.naming_state()} {self._rendezvous_count}"

    @contextmanager
    def _connecting(self, new: compat.NewGroup) -> Iterator[None]:
        """Surround the making of any group, to learn its sockets and to record it."""
        self._groups_made += 1
        recording = self._observer.creating(new)
        with self.sockets.connecting(), recording:
            yield

    def _next_store(self, seat: compat.Seat | None = None) -> dist.Store:
        """Return a part of the store that holds no keys of an earlier group or test."""
        if seat is not None:
            return compat.unused_keys(self._store, seat)
        self._rendezvous_count += 1
        return dist.PrefixStore(f"init{self._rendezvous_count}", self._store)

    def _gather(self, obj: object) -> list[Any]:
        """Carry out `ddp.gather`, on a Gloo group of its own that no test can have broken."""
        __tracebackhide__ = True
        data = pickling.dumps(obj)
        self._signing_key = self._signing_key or signed_objects.agree_on_key(self._root_store)
        with self._observer.gathering():
            pickles = signed_objects.gather_signed(data, self._signing_key, self._all_gather)
        return [unpickling.loads(part, self.context.device) for part in pickles]

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        __tracebackhide__ = True
        join = self._join
        if self._side_group is None:
            with self.sockets.connecting():
                store = dist.PrefixStore("gather", self._store)
                self._side_group = dist.ProcessGroupGloo(
                    store, join.rank, join.world_size, _TORCH_TIMEOUT
                )
        parts = [torch.empty_like(tensor) for _ in range(join.world_size)]
        self._side_group.allgather([parts], [tensor]).wait()
        return parts


def _open_store(address: str | list[Any]) -> dist.Store:
    return dist.FileStore(address, -1) if isinstance(address, str) else RemoteStore(*address)


def _queueing_backends() -> list[tuple[Any, list[int]]]:
    with notices.best_effort("the aborting of NCCL"):  # A rank that stays stuck is killed.
        return gpus.queueing_backends()
    return []


class PeerSockets:
    """The sockets that lead from this rank to others.

    Gloo cannot abort, and no signal interrupts it. Shutting its sockets down makes the collectives
    at both ends raise within milliseconds, after which fixtures can still be torn down.
    """

    def __init__(self) -> None:
        self._known: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """Take the sockets that open meanwhile for peers'. All others are the test's own."""
        before = _open_sockets()
        try:
            with linux.polite_new_threads():
                yield
        finally:
            self._known = self._known | (_open_sockets() - before)

    def cut(self) -> None:
        """Shut every connection to a peer down."""
        for fd, _ in self._known & _open_sockets():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
                connection.getpeername()  # Raises for a listener, whose shutdown aborts Gloo.
                connection.shutdown(socket.SHUT_RDWR)


def _open_sockets() -> set[tuple[int, int]]:
    """Return the descriptor and the inode of each socket, since descriptors are reused."""
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                found.add((fd, status.st_ino))
    return found
