"""The observer: it sees each call that its process makes, and writes the journal."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import currentframe
from typing import Any

from pytest_ddp._compat import notices, stdlib
from pytest_ddp._compat.torch import dispatcher, files, operators, wrappers
from pytest_ddp._compat.torch import work as work_compat
from pytest_ddp._compat.torch.groups import NewGroup
from pytest_ddp._observe import callers, events, handling
from pytest_ddp._observe.calls import GATHER_GROUP, Call, GroupId, Payload, TensorSpec
from pytest_ddp._observe.groups import Groups, KnownGroup
from pytest_ddp._observe.journal import JournalWriter, now
from pytest_ddp._observe.models import Models
from pytest_ddp._observe.sampler import Sampler
from pytest_ddp._observe.threads import MadeCall, ThreadNotes, Threads
from pytest_ddp._observe.waits import Waits

_FEATURE = "the diagnosis of collectives"


class Observer:
    """There is one in a process, and it lasts as long as the process does."""

    def __init__(self, journal_fd: int, rank: int, world_size: int) -> None:
        self._journal = JournalWriter(journal_fd)
        self._rank, self._world_size = rank, world_size
        self._groups = Groups()
        self._gather_group = KnownGroup(GroupId(GATHER_GROUP, 0, tuple(range(world_size))))
        self._threads = Threads()
        self._models = Models()
        self._waits = Waits(self._journal, self._threads)
        self._sampler = Sampler(self._journal, self._threads, self._waits)
        self._serials = itertools.count(1)
        self._recording = True

    def start(self) -> None:
        """Intercept calls and waits from now on. Call it in the main thread."""
        try:
            dispatcher.intercept("c10d", operators.OPERATORS, self._run_operator)
            self._waits.intercept()
        except (*notices.MOVED, RuntimeError) as error:
            self.stop(error)
            return
        with notices.optional("the naming of DDP models and FSDP units in a diagnosis"):
            wrappers.before_each_reduction(self._note_reduction)
            self._models.follow_construction()
        self._threads.follow_starts()
        os.register_at_fork(after_in_child=self._leave_to_parent)
        self._sampler.start()

    def stop(self, error: Exception | None = None) -> None:
        """Stop for good, and say so. `error` shows that a private API of torch's has moved."""
        self._recording = False
        self._journal.write(events.RecordingStopped(now()))
        if error is not None:
            notices.turn_off(_FEATURE, error)

    def begin_step(self, step: int) -> None:
        """Begin a piece of work that all ranks know by this number."""
        self._threads.step = step
        self._models.begin_step(step)
        self._journal.add(events.StepBegan(now(), step))
        self._sampler.begin_step()

    def end_step(self) -> None:
        """Say that the main thread is done, and write out all that is buffered."""
        self._waits.end_step()
        self._sampler.end_step()
        if not self._recording:  # Again, since the reader may have started afresh.
            self._journal.add(events.RecordingStopped(now()))
        self._journal.write(events.StepEnded(now()))

    @contextmanager
    def owned_by(self, scope: int) -> Iterator[None]:
        """Give the calls made and the threads started meanwhile to an owner that outlives tests."""
        thread = self._threads.current()
        outer, thread.scope = thread.scope, scope
        try:
            yield
        finally:
            thread.scope = outer

    def creating(self, new: NewGroup) -> AbstractContextManager[None]:
        """Record the making of a group as its first collective: it waits for every member."""
        own_world = (new.rank, len(new.members)) == (self._rank, self._world_size)
        if new.backend == "fake" or (new.is_default and not own_world):
            self._journal.write(events.RecordingStopped(now()))
        group = self._groups.add(new)
        if self._rank not in new.members:
            return nullcontext()
        kind = "init_process_group" if new.is_default else "new_group"
        return self._blocking(kind, group, new.timeout)

    def gathering(self) -> AbstractContextManager[None]:
        """Record `ddp.gather`, whose group bypasses the dispatcher, as one collective."""
        return self._blocking("ddp.gather", self._gather_group, None)

    def forget_groups(self) -> None:
        """Prepare for connecting anew, after every group was destroyed."""
        self._groups.clear()

    def _leave_to_parent(self) -> None:
        """A fork of the process, such as a loader's worker, is no rank."""
        self._recording = False
        self._journal.disown()

    def _note_reduction(self) -> None:
        self._journal.add(events.ReductionPrepared(now()))

    def _blocking(
        self, kind: str, group: KnownGroup, timeout: float | None
    ) -> AbstractContextManager[None]:
        if not self._recording:
            return nullcontext()
        thread = self._threads.current()
        call = MadeCall(next(self._serials), now(), thread, group, kind, "cpu", timeout)
        self._announce(call, operators.Request(kind), self._caller(thread), None)
        return self._waits.inside(call)

    def _run_operator(
        self, name: str, arguments: dict[str, Any], proceed: Callable[[], Any]
    ) -> Any:
        """Carry out one of torch's `c10d` operators, and record it."""
        __tracebackhide__ = True
        try:
            call = self._begin(name, arguments) if self._recording else None
        except notices.MOVED as error:
            self.stop(error)
            call = None
        if call is None:
            return proceed()
        if name == "monitored_barrier_":
            with self._waits.inside(call):
                return proceed()
        call.thread.calling = call
        try:
            result = proceed()
        except Exception:
            self._journal.write(events.CallRefused(now(), call.serial))
            raise
        finally:
            call.thread.calling = None
        try:
            self._finish(call, arguments, result)
        except notices.MOVED as error:
            self.stop(error)
        return result

    def _begin(self, name: str, arguments: dict[str, Any]) -> MadeCall | None:
        """Write that a call begins. Return None for one that cannot be paired with any other."""
        group = self._groups.find(dispatcher.unbox_group(arguments["process_group"]))
        request = None if group is None else operators.read(name, arguments, group.id.members)
        if group is None or request is None:
            return None
        thread, device = self._threads.current(), operators.device_type(arguments)
        timeout = operators.timeout(arguments)
        call = MadeCall(next(self._serials), now(), thread, group, name, device, timeout)
        caller, stream, tag = self._caller(thread), None, arguments.get("tag", 0)
        if group.backend(device).queues:
            stream, tag = work_compat.current_stream(device), 0  # NCCL ignores tags.
        self._announce(call, request, caller, stream, tag)
        if caller.frames:
            self._file_for_waits(call, arguments, caller)
        return call

    def _finish(self, call: MadeCall, arguments: dict[str, Any], result: Any) -> None:
        self._journal.call_returned(call.serial)
        if call.group.backend(call.device).queues and not arguments.get("async_op", True):
            stream = work_compat.current_stream(call.device)
            self._journal.write(events.StreamWaits(now(), stream, call.serial))
        if (work := dispatcher.unbox_work(result)) is not None:
            self._waits.file_work(call, work)

    def _file_for_waits(
        self, call: MadeCall, arguments: dict[str, Any], caller: callers.Caller
    ) -> None:
        """Prepare for the waits that do not go through the call's `Work`."""
        path = caller.frames[0].f_code.co_filename
        if path != files.COLLECTIVES:
            self._waits.file_results(call, operators.result_tensors(arguments))
            if path not in files.C10D:
                self._waits.file_native(call, caller.frames[0])

    def _caller(self, thread: ThreadNotes) -> callers.Caller:
        caller = callers.trace(currentframe())
        if thread.native and not caller.frames:  # It is autograd's, and works for the main thread.
            return callers.trace(stdlib.thread_frames().get(self._threads.main_ident))
        return caller

    def _announce(
        self,
        call: MadeCall,
        request: operators.Request,
        caller: callers.Caller,
        stream: int | None,
        tag: int = 0,
    ) -> None:
        """Write the `CallBegan`. Most calls repeat an earlier one, and reuse its description."""
        thread, error = call.thread, sys.exc_info()[1]
        via, model = self._models.identify(caller.frames) if caller.in_wrapper else ("", None)
        handled = "" if error is None else handling.describe(error)
        key = request, call.group, caller.key, via, stream, handled, thread, thread.scope
        number = self._journal.number_of(key)
        if number is None:
            stack = callers.stack_of(caller)
            described = Call(
                kind=request.kind,
                group=call.group.id,
                gives=_payloads(request.gives),
                takes=_payloads(request.takes),
                reduce_op=request.reduce_op,
                peer=request.peer,
                stack=callers.without_plumbing(stack),
                site=callers.users_frame(stack) or thread.started_at or next(iter(stack), None),
                direct=callers.is_direct(stack),
                via=via or callers.object_collective(stack),
                thread_name=thread.name,
                scope=thread.scope,
                stream=stream,
                handling=handled,
                exception_escapes=error is not None and handling.escapes(error, caller.frames),
            )
            number = self._journal.define(key, described)
        self._journal.call_began(call.time, thread.id, call.serial, number, tag, model)


def _payloads(side: operators.Side) -> tuple[Payload, ...]:
    return tuple(
        tuple(TensorSpec(str(dtype).replace("torch.", ""), tuple(dims)) for dtype, dims in payload)
        for payload in side
    )
