"""Putting a loader back as it was, so that looking at it does not change the run."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch

from pytest_ddp._common.random_state import RandomState

_INNER = ("base_dataloader", "batch_sampler", "sampler", "dataset")


def components(loader: Any) -> list[Any]:
    """Return the loader, its samplers and its data set, and those nested within them."""
    found = [loader]
    for component in found:  # The list grows as the loop runs.
        for inner in (getattr(component, name, None) for name in _INNER):
            if inner is not None and all(inner is not known for known in found):
                found.append(inner)
    return found


@contextmanager
def preserved(loader: Any) -> Iterator[None]:
    """Restore the attributes of the loader's components, their generators and the global ones."""
    with ExitStack() as stack:
        stack.callback(RandomState.now().restore)
        for component in components(loader):
            attributes = getattr(component, "__dict__", None)
            if isinstance(attributes, dict):
                stack.callback(_reset, attributes, dict(attributes))
                for value in attributes.values():
                    _preserve_generator(value, stack)
        yield


def _reset(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)


def _preserve_generator(value: Any, stack: ExitStack) -> None:
    if type(value) in (torch.Generator, numpy.random.RandomState):
        stack.callback(value.set_state, value.get_state())
    elif isinstance(value, numpy.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        stack.callback(value.setstate, value.getstate())
