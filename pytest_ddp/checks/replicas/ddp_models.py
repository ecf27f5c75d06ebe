"""Knowing the DDP models of this process, also those whose wrapper the test has dropped."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._compat.torch import replicas
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._state.state_entries import state_entries

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
#: Who is told of a new model. Only the last one is.
_listeners: list[Callable[["DdpModel"], None]] = []
#: While a test is followed, one list: the models that it has wrapped outside Hypothesis examples.
_followed: list[list["DdpModel"]] = []


class DdpModel:
    """A module that DDP has wrapped. This keeps the module alive, but not the wrapper."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._module, self.wrapper = wrapper.module, weakref.ref(wrapper)
        self.group: Any = getattr(wrapper, "process_group", None)

    def parameters(self) -> dict[str, Tensor]:
        """Return the parameters as they are now: replacing one after wrapping is a common fault."""
        entries = state_entries(self._module, ["parameter"], replicated_only=True)
        return {entry.name: entry.value for entry in entries}

    def parallelism(self) -> Parallelism:
        if (wrapper := self.wrapper()) is None:
            return Parallelism()
        return Parallelism("DDP", replicas.communication_hook(wrapper))

    def is_replica(self) -> bool:
        """Say whether it is still meant to equal the other ranks' models."""
        wrapper = self.wrapper()
        return wrapper is None or not replicas.in_local_sgd_phase(wrapper)


def existing() -> list[DdpModel]:
    """Return the models that have a wrapper, and those that the test's fixtures have wrapped."""
    _follow_construction()
    dropped = [model for models in _followed for model in models if model.wrapper() is None]
    return [*map(DdpModel, _wrappers), *dropped]


@contextmanager
def following_fixtures() -> Iterator[None]:
    """Remember the models that are wrapped during a test, from before its fixtures are set up."""
    _follow_construction()
    _followed.append([])
    try:
        yield
    finally:
        _followed.pop()


@contextmanager
def on_construction(listener: Callable[[DdpModel], None]) -> Iterator[None]:
    """Tell `listener`, in place of any earlier one, of each model that the block wraps."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


@functools.cache
def _follow_construction() -> None:
    """Keep every wrapper, present and future, in `_wrappers`. It runs once in a process."""

    def add(wrapper: DistributedDataParallel) -> None:
        _wrappers.add(wrapper)
        if _followed and len(_listeners) <= 1:  # An example's listener comes after its test's.
            _followed[-1].append(DdpModel(wrapper))
        if _listeners:
            _listeners[-1](DdpModel(wrapper))

    _wrappers.update(
        one for one in replicas.live(DistributedDataParallel) if hasattr(one, "module")
    )
    replicas.after_each_construction(add)
