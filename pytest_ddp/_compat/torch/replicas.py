"""Private parts of DistributedDataParallel, and of torch's other model wrappers."""

import functools
import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")

#: Under these names a wrapper of torch's or Lightning's holds the user's module.
_INNER = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")


def is_wrapper_attribute(parent: nn.Module, child: str) -> bool:
    """Whether the name of this child only stands for a wrapper in the parameters' names."""
    data_parallel = isinstance(parent, DistributedDataParallel | nn.DataParallel)
    return child in _INNER or (data_parallel and child == "module")


def ignored_by_ddp(module: nn.Module) -> set[int]:
    """The ids of the parameters and buffers that DDP was told to leave to each rank."""
    found = set()
    for owner in module.modules():
        if names := vars(owner).get("_ddp_params_and_buffers_to_ignore"):
            tensors: list[tuple[str, Tensor]] = [*owner.named_parameters(), *owner.named_buffers()]
            # The reducer spells a top-level parameter with a leading dot.
            found |= {id(tensor) for name, tensor in tensors if {name, f".{name}"} & {*names}}
    return found


def live(base: type[T]) -> list[T]:
    """Every instance of a class in this process. It scans the heap, so it is slow."""
    kinds: list[type] = [base]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    # An instance refers to its class. `isinstance` would run the code of lazy proxies.
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


def after_each_construction(notify: Callable[[DistributedDataParallel], None]) -> None:
    """From now on, tell of each DDP model that is built, copied or unpickled."""
    original = DistributedDataParallel._ddp_init_helper

    @functools.wraps(original)
    def helper(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        notify(self)

    DistributedDataParallel._ddp_init_helper = helper  # type: ignore[method-assign]


def in_local_sgd_phase(model: DistributedDataParallel) -> bool:
    """Whether the post-local-SGD hook has stopped reducing over the whole group."""
    states = [state for _, state in getattr(model, "_comm_hooks", ())]
    return any(
        state.iter >= state.start_localSGD_iter
        for state in states
        if hasattr(state, "start_localSGD_iter")
    )


def fixed_buckets() -> AbstractContextManager[object]:
    """Keep DDP from rearranging its buckets after the first step.

    The arrangement decides the order in which three or more ranks add, and so the rounding.
    """

    def check_only(reducer: Any) -> bool:
        reducer._check_reducer_finalized()
        return False

    return mock.patch.object(dist.Reducer, "_rebuild_buckets", check_only)
