"""Reading and changing the private table of process groups in `distributed_c10d`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pytest_ddp._compat.torch.groups import live_groups

#: The `group_desc` by which the group of one rank is found again.
_DESCRIPTION = "pytest-ddp world of one"


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """Return the key-value store through which the members of `group` found each other."""
    return c10d._get_process_group_store(group)


@contextmanager
def single_rank_default_group() -> Iterator[dist.ProcessGroup]:
    """Make torch.distributed believe that this rank is the only one.

    A real group with one member replaces the default group. To torch that member is rank 0. The
    plugin's record of collectives, which is told of each group as it is made, has the true rank.
    All ranks must enter it together the first time, because that creates a group.
    """
    true_default, true_rank = c10d._get_default_group(), dist.get_rank()
    single = _single_rank_group()
    make_group = c10d._new_process_group_helper

    def make_subgroup(size: int, group_rank: int, _: list[int], *args: Any, **kwargs: Any) -> Any:
        """Create a group that the block asks for, such as a device mesh's, for the true rank.

        Every rank asks for the members [0], and each must get a group of its own.
        """
        with _as_default(true_default):
            return make_group(size, group_rank, [true_rank], *args, **kwargs)

    # For each group, this table maps its members' global ranks to their ranks in the group.
    members = c10d._world.pg_group_ranks
    true_members = members[single]
    members[single] = {0: 0}
    try:
        with (
            _as_default(single),
            mock.patch.object(c10d, "_new_process_group_helper", make_subgroup),
        ):
            yield single
    finally:
        members[single] = true_members


def _single_rank_group() -> dist.ProcessGroup:
    """Return the group whose only member is this rank, creating it on first use.

    It lasts as long as the default group, because DTensor's caches keep its name.
    """
    for group in live_groups():
        if group.group_desc == _DESCRIPTION:
            return group
    made: dist.ProcessGroup = dist.new_subgroups(1, group_desc=_DESCRIPTION)[0]
    return made


@contextmanager
def _as_default(group: dist.ProcessGroup) -> Iterator[None]:
    """Make `group` the default process group within the block."""
    before = c10d._get_default_group()
    c10d._update_default_pg(group)
    try:
        yield
    finally:
        c10d._update_default_pg(before)
