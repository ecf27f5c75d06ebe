"""Private parts of torch."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def preload() -> None:
    """Import what the first DDP step and the first optimizer import, which takes seconds."""
    importlib.import_module("torch._dynamo")


def subgroup_counts() -> tuple[int, int]:
    """How many groups were ever named, which ranks must agree on, and how many are alive."""
    return c10d._world.group_count, len(c10d._world.pg_map)


def around_group_creation(
    context: Callable[[str, list[int]], AbstractContextManager[object]],
) -> None:
    """Enter `context(name, ranks)` while any process group connects, however it was asked for."""
    original = c10d._new_process_group_helper

    @functools.wraps(original)
    def helper(size: int, rank: int, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        name = kwargs["group_name"] if "group_name" in kwargs else args[2]
        with context(str(name), list(ranks) or list(range(size))):
            return original(size, rank, ranks, *args, **kwargs)

    c10d._new_process_group_helper = helper  # type: ignore[assignment]


def serve_rendezvous(port: int, make_store: Callable[[], dist.Store]) -> None:
    """Answer `env://` and `tcp://` rendezvous at `port` with a store of ours.

    torch's own would listen on every interface.
    """
    module: Any = importlib.import_module("torch.distributed.rendezvous")
    original = module._create_c10d_store

    def create_store(hostname: str, asked_port: int, *args: Any, **kwargs: Any) -> Any:
        if asked_port == port:
            return make_store()
        return original(hostname, asked_port, *args, **kwargs)

    module._create_c10d_store = create_store
