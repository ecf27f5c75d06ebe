"""The observer: it sees each call that its process makes, and writes the journal."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from inspect import currentframe
from sys import exc_info
from threading import get_ident, get_native_id
from types import FrameType
from typing import Any

from pytest_ddp._common.stacks import positions_from
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import notices, stdlib
from pytest_ddp._compat.torch import operators
from pytest_ddp._compat.torch.groups import NewGroup
from pytest_ddp._compat.torch.operators import Operator
from pytest_ddp._probe import callers, hooks
from pytest_ddp._probe.groups import Groups, KnownGroup
from pytest_ddp._probe.late_results import LateResults
from pytest_ddp._probe.models import Models, PassRecorder
from pytest_ddp._probe.sampler import Sampler
from pytest_ddp._probe.sites import Sites
from pytest_ddp._probe.threads import CallSite, MadeCall, Threads
from pytest_ddp._probe.waits import WAIT_TENSOR, Waits
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import GATHER_GROUP, GroupId, Model
from pytest_ddp.trace.journal import JournalWriter, now

_OTHER_WORLD = (
    f"pytest-ddp has turned off {notices.DIAGNOSIS}, since the test made a fake group, or a "
    "default group that is not of all its ranks; pass check_collectives=False"
)
_CALLS_WITH_FRAMES = 1000


def prepare_for_forks() -> None:
    """Do the slow part of `Observer.start` once, in a process whose forks will be observed."""
    with suppress(*notices.MOVED, RuntimeError):  # Each fork tries again, and reports it.
        operators.add_kernels("c10d", operators.OPERATORS)
        operators.add_kernels(*WAIT_TENSOR)


def stay_unobserved() -> None:
    """Undo `prepare_for_forks` in a fork that will have no observer."""
    operators.remove_kernels()


class Observer:
    """The part of the probe that records collectives, and the waits for them."""

    def __init__(self, journal: JournalWriter, rank: int, world_size: int) -> None:
        self._journal = journal
        self._rank, self._world_size = rank, world_size
        self._groups = Groups(rank)
        self._gather_group = KnownGroup(GroupId(GATHER_GROUP, 0, tuple(range(world_size))))
        self.threads = Threads()
        self.models = Models()
        self._passes = PassRecorder(journal, self.models)
        self._waits = Waits(self._journal, self.threads)
        self._sampler = Sampler(self._journal, self.threads, self._waits)
        self._sites = Sites(self._journal)
        self.late_results: LateResults | None = None
        self._serials = itertools.count(1)
        self._recording = self._has_started = self._was_recording = False
        #: The latest default group is of this rank alone. Its calls are not recorded: they need no
        #: other rank, and torch takes this one for rank 0 in them.
        self._is_alone = False
        #: By serial, the frames of the latest calls. None unless a post-mortem may need them.
        self._frames: dict[int, list[tuple[FrameType, int, int]]] | None = None

    def start(self) -> None:
        """Intercept calls and waits from now on. Call it in the main thread."""
        if self._has_started:
            return
        self._recording = self._has_started = True
        try:
            operators.intercept("c10d", operators.OPERATORS, self._run_operator)
            self._waits.intercept()
        except (*notices.MOVED, RuntimeError) as error:
            self.stop(error)
            return
        with notices.optional("the naming of DDP models and FSDP units in a diagnosis"):
            self.models.follow_construction()
        self._passes.start()
        self.threads.follow_starts()
        os.register_at_fork(after_in_child=self._leave_to_parent)
        self._sampler.start()

    def take_rank(self, rank: int) -> None:
        """Be another rank than the one that it was made as. It must have seen no group."""
        self._rank, self._groups = rank, Groups(rank)

    def begin_in_fork(self) -> None:
        """Observe a fork of the process, which has none of its other threads."""
        self.threads.main_ident, self.threads.main_native_id = get_ident(), get_native_id()
        self._sampler = Sampler(self._journal, self.threads, self._waits)
        if self._was_recording:
            self._recording = True
            self._sampler.start()

    def stop(self, error: Exception | None = None) -> None:
        """Stop for good, and say so. `error` shows that a private API of torch's has moved."""
        self._recording, self._has_started = False, True
        self._journal.write(events.RecordingStopped(now()))
        if error is not None:
            notices.turn_off(notices.DIAGNOSIS, error)

    def begin_request(self, request: int, *, hurried: bool = False) -> None:
        """Begin a piece of work that all ranks know by this number."""
        self.threads.request = request
        self.models.begin_request(request)
        self._passes.begin_request()
        self._journal.add(events.RequestBegan(now(), request))
        self._sampler.begin_request(hurried=hurried)

    def end_request(self) -> None:
        """Say that the main thread is done, and write out all that is buffered."""
        self._waits.end_request()
        self._sampler.end_request()
        if self._is_alone:
            notices.note("off", _OTHER_WORLD, setting="check_collectives")
        if not self._recording:  # Again, since the reader may have started afresh.
            self._journal.add(events.RecordingStopped(now()))
        self._journal.write(events.RequestEnded(now()))

    @contextmanager
    def owned_by(self, scope: int) -> Iterator[None]:
        """Give the calls made and the threads started meanwhile to an owner that outlives tests."""
        thread = self.threads.current()
        outer, thread.scope = thread.scope, scope
        try:
            yield
        finally:
            thread.scope = outer

    def creating(self, new: NewGroup) -> AbstractContextManager[None]:
        """Record the making of a group as its first collective: it waits for every member."""
        own_world = (new.rank, len(new.members)) == (self._rank, self._world_size)
        self._sites.plain.clear()  # They know a group by its name, which may be an old one's.
        if new.is_default:
            self._is_alone = not own_world and len(new.members) == 1
        if self._is_alone and len(new.members) == 1:
            return nullcontext()
        if self._is_alone or new.backend == "fake" or (new.is_default and not own_world):
            self._lose_track()
        group = self._groups.add(new)
        if self._rank not in new.members:
            return nullcontext()
        kind = "init_process_group" if new.is_default else "new_group"
        return self._blocking_call(kind, group, new.timeout)

    def gathering(self) -> AbstractContextManager[None]:
        """Record `ddp.gather`, whose group bypasses the dispatcher, as one collective."""
        return self._blocking_call("ddp.gather", self._gather_group, None)

    def keep_frames(self) -> None:
        """From now on, keep the latest calls' frames alive. Any that were kept are dropped."""
        self._frames = {}

    def frames_of(self, serial: int) -> list[tuple[FrameType, int, int]]:
        """Return the frames that were kept of a call, or for 0 of the latest."""
        kept = self._frames or {}
        return kept.get(serial or max(kept, default=0), [])

    def forget_groups(self) -> None:
        """Prepare for connecting anew, after every group was destroyed."""
        self._groups.clear()

    def _lose_track(self) -> None:
        """Say that this rank's calls can no longer be paired with those of the others."""
        self._is_alone = False
        notices.note("off", _OTHER_WORLD, setting="check_collectives")
        self._journal.write(events.RecordingStopped(now()))

    def _leave_to_parent(self) -> None:
        """A fork of the process, such as a loader's worker, is no rank."""
        self._was_recording, self._recording = self._recording, False

    def _blocking_call(
        self, kind: str, group: KnownGroup, timeout: float | None
    ) -> AbstractContextManager[None]:
        if not self._recording:
            return nullcontext()
        frames = callers.frames_from(currentframe())
        site = self._sites.of_blocking_call(kind, group, self.threads.current(), frames, timeout)
        return self._waits.inside(self._announce(site, None))

    def _run_operator(
        self, operator: Operator, keyset: Any, args: tuple[Any, ...], caller: FrameType | None
    ) -> Any:
        """Carry out one of torch's `c10d` operators, and record it."""
        __tracebackhide__ = True
        try:
            call = self._begin(operator, keyset, args, caller) if self._recording else None
        except notices.MOVED as error:
            self.stop(error)
            call = None
        if call is None:
            return operator.run(keyset, args)
        if operator.name == "monitored_barrier_":
            with self._waits.inside(call):
                return operator.run(keyset, args)
        serial, _, site = call
        if hooks.before_collective:
            kind = operators.OPERATORS[operator.name][0]
            hooks.before_collective(kind, site.group.id.members, operators.dense_tensors(args[0]))
        site.thread.calling = call
        late = self.late_results
        try:
            result = late.run(site, operator, keyset, args) if late else operator.run(keyset, args)
        except Exception:
            self._journal.write(events.CallRefused(now(), serial))
            raise
        finally:
            site.thread.calling = None
        self._journal.call_returned(serial)
        try:
            self._waits.expect(call, args[0], result)
        except notices.MOVED as error:
            self.stop(error)
        return result

    def _begin(
        self, operator: Operator, keyset: Any, args: tuple[Any, ...], caller: FrameType | None
    ) -> MadeCall | None:
        """Write that a call begins. Return None for one that cannot be paired with any other."""
        if self._is_alone:
            if operator.group(args).size() > 1:  # The rank has kept a group of an earlier world.
                self._lose_track()
            return None
        thread = self.threads.current()
        key = operator.signature(keyset, args), thread, thread.scope, callers.fingerprint(caller)
        site = self._sites.plain.get(key)
        if site is not None and exc_info()[1] is None:
            return self._announce(site, None)
        group = self._groups.find(operator.group(args))
        if group is None or operator.is_traced(keyset):
            return None
        frames = callers.frames_from(caller)
        if thread.native and not frames:  # It is autograd's, and works for the main thread.
            frames = callers.frames_from(stdlib.thread_frames().get(self.threads.main_ident))
        via, model = self.models.identify(frames)
        site = self._sites.of_operator(key, operator, args, group, thread, frames, via)
        if site is None:
            return None
        call = self._announce(site, model)
        varies = via or site.is_on_nccl or exc_info()[1] is not None
        if site.waiting == "native":
            self._waits.file_native(call, frames[0])
        elif not varies and callers.is_plain(caller, frames):
            self._sites.plain[key] = site
        return call

    def _announce(self, site: CallSite, model: Model | None) -> MadeCall:
        at, serial = now(), next(self._serials)
        self._journal.call_began(at, site.thread.id, serial, site.number, site.tag, model)
        if self._frames is not None:
            self._frames[serial] = positions_from(currentframe())
            self._frames.pop(serial - _CALLS_WITH_FRAMES, None)
        return serial, at, site
