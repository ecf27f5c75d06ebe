"""Recording each call that a rank makes, and noticing when it waits for one."""

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic, process_time
from types import FrameType
from typing import Any

import torch.distributed as dist

from pytest_ddp._analyze.explanation import DEFAULT_GROUP, GATHER_GROUP
from pytest_ddp._common.text import first_line
from pytest_ddp._compat import notices
from pytest_ddp._compat.stdlib import thread_frame
from pytest_ddp._compat.torch import dispatcher
from pytest_ddp._compat.torch.groups import NewGroup
from pytest_ddp._compat.torch.operators import OPERATORS, Side, peer_in_group
from pytest_ddp._observe import callers
from pytest_ddp._observe.events import Call, GroupId, Payload, Shape
from pytest_ddp._observe.journal import Journal
from pytest_ddp._process.template import users_threads
from pytest_ddp._rank import outcomes

#: The share of one core below which a process counts as idle.
_IDLE = 0.1
#: A wait for the GPU spins, and may be for a long kernel, so only its length gives it away.
_GPU_PATIENCE = 2.0


class Recorder:
    def __init__(self, journal: Journal, rank: int, world_size: int) -> None:
        self._journal = journal
        self._rank, self._world_size = rank, world_size
        self._main = threading.get_ident()
        self._groups: dict[str, GroupId | None] = {}
        self._queued_groups: set[str] = set()
        self._generations: Counter[str] = Counter()
        self._last_of_main = 0
        self._blocked_in: int | None = None
        self._sample: tuple[object, float, float] = (None, 0.0, 0.0)
        self._standing_since = 0.0
        self._has_given_up = False
        try:
            dispatcher.observe(OPERATORS, self._observe)
        except (*notices.MOVED, RuntimeError) as error:
            self.give_up(error)

    def give_up(self, error: Exception | None = None) -> None:
        """Tell the controller that the records prove nothing."""
        self._journal.note(b"X\n")
        self._has_given_up = True
        if error is not None:
            notices.turn_off("the diagnosis of collectives", error)

    @contextmanager
    def creating(self, new: NewGroup) -> Iterator[None]:
        """Making a group is its first collective: Gloo waits there for every member."""
        own_world = (new.rank, len(new.members)) == (self._rank, self._world_size)
        if new.backend == "fake" or (new.is_default and not own_world):
            self._journal.note(b"X\n")
        label = DEFAULT_GROUP if new.is_default else new.name
        self._generations[label] += 1  # Names are used again after destroy_process_group.
        group = GroupId(f"{label}#{self._generations[label]}", new.members)
        self._groups[new.name] = group
        (self._queued_groups.add if "nccl" in new.backend else self._queued_groups.discard)(
            new.name
        )
        if self._rank not in new.members:
            yield
            return
        with self._blocking("init_process_group" if new.is_default else "new_group", group):
            yield

    def forget_groups(self) -> None:
        self._groups.clear()
        self._generations.clear()

    def gathering(self) -> AbstractContextManager[None]:
        return self._blocking("ddp.gather", GroupId(GATHER_GROUP, tuple(range(self._world_size))))

    def end_step(self) -> None:
        self._journal.set_state(b"R\n", as_of=self._journal.serial)
        if self._has_given_up:  # Again, since the controller may have started afresh.
            self.give_up()
        if threading.active_count() > 2 and users_threads():
            self._journal.note(b"T\n")

    def sample(self) -> None:
        """Say whether the main thread has stood waiting since the last sample."""
        serial, frame = self._journal.serial, thread_frame(self._main)
        if frame is None:
            return
        where, now, cpu = (id(frame), frame.f_lasti, serial), monotonic(), process_time()
        (earlier, then, cpu_then), self._sample = self._sample, (where, now, cpu)
        if where != earlier:
            self._standing_since = now
        stood_long = self._queued_groups and now - self._standing_since > _GPU_PATIENCE
        state = b"R\n"
        if self._blocked_in is not None:
            state = b"W%d\n" % self._blocked_in
        elif where == earlier and callers.waits_for_its_last_call(frame):
            state = b"W%d\n" % self._last_of_main
        elif stood_long and callers.may_wait_for_the_gpu(frame):
            state = b"W*\n"
        elif where == earlier and cpu - cpu_then < _IDLE * (now - then):
            state = b"W*\n" if callers.may_wait_for_a_call(frame) else state
        self._journal.set_state(state, as_of=serial)

    def _observe(self, name: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        found = None
        try:
            found = None if self._has_given_up else self._understand(name, arguments)
        except notices.MOVED as error:
            self.give_up(error)
        if found is None:
            return proceed()
        group, line, queued = found
        if name == "monitored_barrier_":
            with self._blocking("monitored_barrier", group):
                return proceed()
        if queued:  # NCCL connects within a group's first call, which so may never return.
            self._confirm(line)
            return proceed()
        self._journal.announce(line)
        result = proceed()  # If it refuses the arguments, the call was never made.
        self._confirm(line)
        return result

    def _understand(
        self, name: str, arguments: dict[str, Any]
    ) -> tuple[GroupId, bytes, bool] | None:
        """The call's group, its line for the journal, and whether the backend only queues it."""
        handle = dispatcher.unbox_group(arguments["process_group"])
        group_name = handle.group_name
        group = self._groups.get(group_name) or self._look_up(handle)
        boxed, peer = arguments.get("reduce_op"), peer_in_group(arguments)
        if group is None or (peer is not None and not 0 <= peer < len(group.members)):
            return None  # torch refuses such a peer.
        (kind, traffic), queued = OPERATORS[name], group_name in self._queued_groups
        line = self._define(
            kind,
            group,
            *traffic(arguments, len(group.members)),
            "" if boxed is None else dispatcher.reduce_op_name(boxed),
            None if peer is None else group.members[peer],
            0 if queued else arguments.get("tag", 0),  # NCCL ignores tags.
        )
        return group, line, queued

    @contextmanager
    def _blocking(self, kind: str, group: GroupId) -> Iterator[None]:
        serial = self._confirm(self._define(kind, group, (), (), "", None, 0))
        if threading.get_ident() != self._main:
            yield
            return
        outer, self._blocked_in = self._blocked_in, serial
        try:
            yield
        finally:
            self._blocked_in = outer

    def _confirm(self, line: bytes) -> int:
        serial = self._journal.confirm(line)
        if threading.get_ident() == self._main:
            self._last_of_main = serial
        return serial

    def _define(
        self,
        kind: str,
        group: GroupId,
        gives: Side,
        takes: Side,
        op: str,
        peer: int | None,
        tag: int,
    ) -> bytes:
        (path, line, via), background = self._caller()
        error = sys.exc_info()[1]
        handling = "" if error is None else _describe(error)
        return self._journal.define(
            (kind, group, gives, takes, op, peer, tag, path, line, via, background, handling),
            lambda: Call(
                kind,
                group,
                _payloads(gives),
                _payloads(takes),
                op,
                peer,
                tag,
                callers.short_place(path, line),
                via,
                background,
                handling,
            ),
        )

    def _caller(self) -> tuple[tuple[str, int, str], bool]:
        frame: FrameType | None = inspect.currentframe()
        found = callers.locate(frame)
        if threading.get_ident() == self._main:
            return found, False
        if found[0]:
            return found, True
        # A thread with no Python of its own is autograd's, working for the main thread.
        return callers.locate(thread_frame(self._main)), False

    def _look_up(self, handle: dist.ProcessGroup) -> GroupId | None:
        """For a group made some other way. One that torch does not list is left alone."""
        name = handle.group_name
        if name not in self._groups:
            try:
                self._groups[name] = GroupId(name, tuple(dist.get_process_group_ranks(handle)))
            except (KeyError, ValueError):
                self._groups[name] = None
        return self._groups[name]


def _payloads(side: Side) -> tuple[Payload, ...]:
    return tuple(
        tuple(Shape(str(dtype).replace("torch.", ""), tuple(dims)) for dtype, dims in payload)
        for payload in side
    )


def _describe(error: BaseException) -> str:
    place = outcomes.users_place(error)
    text = first_line(outcomes.summarize(error))
    return f"{text} ({callers.short_place(*place)})" if place else text
