"""Recording which thread waits for which call.

Python waits through a handle: a `Work`, a future made from one, or the result of a functional
collective. Those waits are intercepted. C++ that makes a call and waits for it, as DDP's reducer
does, cannot be; its calls are filed under the instruction that entered the C++, for the sampler.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from inspect import currentframe
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from pytest_ddp._common.text import first_line
from pytest_ddp._compat.torch import dispatcher, files
from pytest_ddp._compat.torch import work as compat
from pytest_ddp._observe import callers, events
from pytest_ddp._observe.journal import JournalWriter, now
from pytest_ddp._observe.threads import MadeCall, OpenWait, ThreadNotes, Threads

#: Handles that Python never waits for are forgotten, oldest first, beyond this many.
_MAX_HANDLES = 8192
_MAX_NATIVE_CALLS = 256


class Waits:
    """Knows the call behind each handle, and writes the events of waits."""

    def __init__(self, journal: JournalWriter, threads: Threads) -> None:
        self._journal = journal
        self._threads = threads
        self._by_work: dict[int, MadeCall] = {}
        self._by_storage: dict[int, MadeCall] = {}
        self._by_future: weakref.WeakKeyDictionary[Any, tuple[MadeCall, ...]]
        self._by_future = weakref.WeakKeyDictionary()
        self._by_instruction: dict[tuple[str, int, int], deque[MadeCall]] = {}

    def intercept(self) -> None:
        """From now on, see every wait that Python begins."""
        compat.replace_waits(
            work_wait=self._work_wait,
            get_future=self._get_future,
            future_wait=self._future_wait,
            future_then=self._future_then,
            collect_futures=self._collect_futures,
        )
        dispatcher.intercept("_c10d_functional", ["wait_tensor"], self._wait_tensor)

    def file_work(self, call: MadeCall, work: dist.Work) -> None:
        """Remember the handle that a call returned."""
        _remember(self._by_work, compat.address_of(work), call)

    def file_results(self, call: MadeCall, tensors: Iterable[torch.Tensor]) -> None:
        """Remember the tensors on which `wait_tensor` would wait for a call."""
        for tensor in tensors:
            _remember(self._by_storage, compat.storage_address(tensor), call)

    def file_native(self, call: MadeCall, frame: FrameType) -> None:
        """Remember that the native function which `frame` is calling may wait for this call."""
        key = _instruction(frame)
        if key not in self._by_instruction:
            self._by_instruction[key] = deque(maxlen=_MAX_NATIVE_CALLS)
        self._by_instruction[key].append(call)

    def native_calls(self, thread: ThreadNotes, frame: FrameType) -> tuple[MadeCall, ...]:
        """Return the calls made by the native function that `thread` is calling from `frame`."""
        calls = tuple(self._by_instruction.get(_instruction(frame), ()))
        return tuple(call for call in calls if call.thread is thread or call.thread.native)

    def end_step(self) -> None:
        """Tell of native calls that have outlasted their timeout, and forget the main thread's."""
        filed, self._by_instruction = self._by_instruction, {}
        for key, calls in filed.items():
            timeouts: dict[object, float | None] = {}
            for call in tuple(calls):
                if call.thread.name:
                    self._by_instruction.setdefault(key, deque(maxlen=calls.maxlen)).append(call)
                    continue
                if call.group not in timeouts:
                    timeouts[call.group] = call.group.timeout(call.device)
                timeout = timeouts[call.group]
                if timeout is not None and (expiry := call.time + int(timeout * 1e9)) < now():
                    self._journal.add(events.CallExpired(expiry, call.serial))

    @contextmanager
    def inside(self, call: MadeCall) -> Iterator[None]:
        """Record a call that waits for its partners before it returns."""
        __tracebackhide__ = True
        thread = call.thread
        self._journal.write(events.WaitBegan(call.time, thread.id, (call.serial,), True))
        thread.waits.append(OpenWait((call,), call.time))
        try:
            yield
        except Exception as error:
            self._failed((call,), error, final=True)
            raise
        finally:
            thread.waits.pop()
            self._journal.wait_ended(thread.id)

    def _work_wait(self, original: Any, work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        address = compat.address_of(work)
        call = self._by_work.get(address)
        if call is None:
            return original(work, *args, **kwargs)
        timeout = _seconds(*args, *kwargs.values()) if args or kwargs else None
        result = self._wait((call,), lambda: original(work, *args, **kwargs), timeout, work)
        self._by_work.pop(address, None)
        if call.is_point_to_point and not call.group.backend(call.device).queues:
            from_any = call.operator == "recv_any_source_"
            source = call.group.id.members[compat.source_of(work)] if from_any else None
            self._journal.add(events.MessagePassed(now(), call.serial, source))
        return result

    def _wait_tensor(self, _: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        tensor = arguments["tensor"]
        if tensor.layout is not torch.strided:
            return proceed()
        call = self._by_storage.pop(compat.storage_address(tensor), None)
        return proceed() if call is None else self._wait((call,), proceed)

    def _get_future(self, original: Any, work: dist.Work) -> Any:
        __tracebackhide__ = True
        future = original(work)
        if call := self._by_work.get(compat.address_of(work)):
            self._by_future[future] = (call,)
            # DDP's reducer waits for the future that a communication hook returns.
            frames = callers.trace(currentframe()).frames
            engine = [frame for frame in frames if frame.f_code.co_filename == files.AUTOGRAD]
            if engine:
                self.file_native(call, engine[0])
        return future

    def _future_wait(self, original: Any, future: Any) -> Any:
        __tracebackhide__ = True
        calls = self._by_future.get(future)
        return self._wait(calls, lambda: original(future)) if calls else original(future)

    def _future_then(self, original: Any, future: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._depends_on([future], original(future, *args, **kwargs))

    def _collect_futures(self, original: Any, futures: list[Any]) -> Any:
        __tracebackhide__ = True
        return self._depends_on(futures, original(futures))

    def _depends_on(self, earlier: list[Any], future: Any) -> Any:
        if calls := tuple(call for one in earlier for call in self._by_future.get(one, ())):
            self._by_future[future] = calls
        return future

    def _wait(
        self,
        calls: tuple[MadeCall, ...],
        block: Callable[[], Any],
        timeout: float | None = None,
        work: dist.Work | None = None,
    ) -> Any:
        """Run `block`, which returns once the calls have completed, and record it as a wait."""
        __tracebackhide__ = True
        journal, thread, began = self._journal, self._threads.current(), now()
        if len(calls) == 1:
            journal.wait_began(began, thread.id, calls[0].serial)
        else:
            journal.add(events.WaitBegan(began, thread.id, tuple(call.serial for call in calls)))
        for call in calls:
            if call.group.backend(call.device).queues:
                stream = compat.current_stream(call.device)
                journal.add(events.StreamWaits(began, stream, call.serial))
        thread.waits.append(OpenWait(calls, began, timeout))
        try:
            return block()
        except Exception as error:
            self._failed(calls, error, final=work is None or work.is_completed())
            raise
        finally:
            thread.waits.pop()
            journal.wait_ended(thread.id)

    def _failed(self, calls: tuple[MadeCall, ...], error: Exception, *, final: bool) -> None:
        if isinstance(error, RuntimeError):  # Anything else comes from a bad argument or a signal.
            for call in calls:
                failure = events.CallFailed(now(), call.serial, first_line(str(error)), final)
                self._journal.write(failure)


def _remember(table: dict[int, MadeCall], key: int, call: MadeCall) -> None:
    table.pop(key, None)  # An address that is used again moves to the end.
    table[key] = call
    if len(table) > _MAX_HANDLES:
        for old in list(table)[: _MAX_HANDLES // 4]:
            table.pop(old, None)


def _instruction(frame: FrameType) -> tuple[str, int, int]:
    return frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti


def _seconds(timeout: object = None, *_: object) -> float | None:
    """Read the argument of `Work.wait`, where zero means no timeout."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if isinstance(seconds, float) and seconds > 0 else None
