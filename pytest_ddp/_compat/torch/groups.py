"""Private parts of torch."""

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def preload() -> None:
    """Import what the first DDP step and the first optimizer import, which takes seconds."""
    with suppress(ImportError):
        importlib.import_module("torch._dynamo")


def groups_named() -> int:
    """Ranks must agree on it, since a new group's name is the next number."""
    return c10d._world.group_count


def live_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


@dataclass(frozen=True)
class NewGroup:
    name: str
    backend: str
    members: tuple[int, ...]
    #: This process's rank in it.
    rank: int | None
    is_default: bool


def around_group_creation(context: Callable[[NewGroup], AbstractContextManager[object]]) -> None:
    """Enter `context` while any process group connects, however it was asked for."""
    original = c10d._new_process_group_helper
    parameters = list(inspect.signature(original).parameters)
    for name in {"global_ranks_in_group", "group_size", "group_name", "group_rank", "backend"}:
        if name not in parameters:
            raise TypeError(f"{original.__name__} takes no {name}")

    @functools.wraps(original)
    def helper(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False), **kwargs)
        ranks = tuple(given["global_ranks_in_group"])
        members = ranks or tuple(range(given["group_size"]))
        name, backend = str(given["group_name"]), str(given["backend"])
        with context(NewGroup(name, backend, members, given["group_rank"], not ranks)):
            return original(*args, **kwargs)

    c10d._new_process_group_helper = helper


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
