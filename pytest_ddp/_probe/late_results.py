"""Keeping the results of async calls back until the program has waited for them.

The call runs at once, but on copies of the tensors that it would write to. They are copied back at
the first moment at which the program may count on them. Until then it sees the old values, as it
would if the network were slow.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from inspect import currentframe
from typing import Any

import torch
import torch.distributed as dist

from pytest_ddp._compat.torch import files, operators
from pytest_ddp._compat.torch import work as compat
from pytest_ddp._compat.torch.operators import Operator
from pytest_ddp._probe import callers
from pytest_ddp._probe.threads import CallSite
from pytest_ddp.trace import events
from pytest_ddp.trace.journal import JournalWriter, now


@dataclass(eq=False)
class _Result:
    """The tensors that one call was given for its result, and the copies that it got instead."""

    site: CallSite
    pairs: list[tuple[torch.Tensor, torch.Tensor]]

    def show(self) -> None:
        for given, copy in self.pairs:
            with torch.inference_mode(given.is_inference()):
                given.data.copy_(copy)  # Like Gloo, this leaves the tensor's version alone.


class LateResults:
    """Holds back the results of the calls from one site. Its hooks stay in place for good."""

    def __init__(self, journal: JournalWriter) -> None:
        self.site = ""
        self._journal = journal
        self._held: list[_Result] = []
        #: What to do once a `Work`, known by its address, or a future has been seen to complete.
        self._by_work: dict[int, Callable[[], None]] = {}
        self._by_future: weakref.WeakKeyDictionary[Any, Callable[[], None]]
        self._by_future = weakref.WeakKeyDictionary()
        compat.replace_completions(
            work_ends=self._ask_work,
            get_future=self._get_future,
            future_ends=self._ask_future,
            future_is_chained=self._chain,
            collect_futures=self._collect,
        )

    def run(self, site: CallSite, operator: Operator, keyset: Any, args: tuple[Any, ...]) -> Any:
        """Carry an operator out, and hold its result back if it is from the site."""
        __tracebackhide__ = True
        outputs = operators.dense_tensors(args[0]) if site.async_site == self.site else []
        on_end: Callable[[], None] | None = None
        if outputs and all(tensor.is_contiguous() for tensor in outputs):
            result = _Result(site, [(tensor, tensor.detach().clone()) for tensor in outputs])
            args = _with_copies(args[0], {id(own): copy for own, copy in result.pairs}), *args[1:]
            self._held.append(result)
            self._journal.add(events.ResultHeld(now(), site.label))
            on_end = functools.partial(self._deliver, result)
        elif operator.name == "barrier":  # Gloo's waits for the group's earlier collectives.
            earlier = [held for held in self._held if held.site.group is site.group]
            on_end = functools.partial(self._pass_barrier, earlier)
        returned = operator.run(keyset, args)
        if (work := operators.unbox_work(returned)) is not None:
            self._by_work.pop(compat.address_of(work), None)  # An address is used again.
            if on_end is not None:
                self._by_work[compat.address_of(work)] = on_end
        return returned

    def _deliver(self, result: _Result) -> None:
        if result in self._held:
            result.show()
            self._held.remove(result)
            result.pairs.clear()

    def _pass_barrier(self, earlier: list[_Result]) -> None:
        for result in earlier:
            if result.site.is_point_to_point:  # Its message may have come, or may still come.
                result.show()
            else:
                self._deliver(result)

    def _ask_work(self, original: Any, work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        answer = original(work, *args, **kwargs)
        if answer is not False and (on_end := self._by_work.pop(compat.address_of(work), None)):
            on_end()
        return answer

    def _get_future(self, original: Any, work: dist.Work) -> Any:
        __tracebackhide__ = True
        future = original(work)
        if on_end := self._by_work.get(compat.address_of(work)):
            self._by_future[future] = on_end
            frames = callers.frames_from(currentframe())
            if any(frame.f_code.co_filename == files.AUTOGRAD for frame in frames):
                self._deliver_on_completion(future)  # DDP's reducer may wait for it, unseen.
        return future

    def _ask_future(self, original: Any, future: Any) -> Any:
        __tracebackhide__ = True
        answer = original(future)
        if answer is not False and (on_end := self._by_future.pop(future, None)):
            on_end()
        return answer

    def _chain(self, original: Any, future: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._deliver_on_completion(future)
        return original(future, *args, **kwargs)

    def _collect(self, original: Any, futures: list[Any]) -> Any:
        __tracebackhide__ = True
        collected = original(futures)
        due = [self._by_future[future] for future in futures if future in self._by_future]

        def deliver_all() -> None:
            for on_end in due:
                on_end()

        self._by_future[collected] = deliver_all
        return collected

    def _deliver_on_completion(self, future: Any) -> None:
        """Callbacks run in the order in which they were added, so later ones see the result."""
        if on_end := self._by_future.pop(future, None):
            future.add_done_callback(lambda _: on_end())


def _with_copies(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    if type(value) is list:
        return [_with_copies(part, copies) for part in value]
    return copies.get(id(value), value)
