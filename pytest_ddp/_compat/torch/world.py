"""torch.distributed's table of process groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pytest_ddp._compat.torch.groups import live_groups

_DESCRIPTION = "pytest-ddp world of one"


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return c10d._get_process_group_store(group)


@contextmanager
def alone() -> Iterator[None]:
    """Make torch.distributed believe that this rank is the only one.

    A real group with one member stands in for the default group. To torch that member is rank 0;
    the plugin's record of collectives, which hears of each group as it is made, has the true rank.
    Every rank must enter it for the first time together, since that makes a group.
    """
    world, rank, solo = c10d._get_default_group(), dist.get_rank(), _solo_group()
    make_group = c10d._new_process_group_helper

    def make_subgroup(size: int, place: int, _: list[int], *args: Any, **kwargs: Any) -> Any:
        with _as_default(world):
            return make_group(size, place, [rank], *args, **kwargs)

    members = c10d._world.pg_group_ranks
    true_members, members[solo] = members[solo], {0: 0}
    try:
        with _as_default(solo), mock.patch.object(c10d, "_new_process_group_helper", make_subgroup):
            yield
    finally:
        members[solo] = true_members


def _solo_group() -> dist.ProcessGroup:
    """One for the life of the default group: DTensor's caches hold on to its name."""
    for group in live_groups():
        if group.group_desc == _DESCRIPTION:
            return group
    made: dist.ProcessGroup = dist.new_subgroups(1, group_desc=_DESCRIPTION)[0]
    return made


@contextmanager
def _as_default(group: dist.ProcessGroup) -> Iterator[None]:
    before = c10d._get_default_group()
    c10d._update_default_pg(group)
    try:
        yield
    finally:
        c10d._update_default_pg(before)
