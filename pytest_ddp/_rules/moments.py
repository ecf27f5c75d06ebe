"""Choosing the moments in a job's file operations at which a kill would leave something new."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from pytest_ddp._rules.races import changes_files, folded, name_pattern
from pytest_ddp.trace.events import FileAccessed

#: The most moments from one line of one rank, as when it writes or deletes a hundred files.
_MOST_FOR_A_SITE = 12


class Moment(NamedTuple):
    """Just before an access, or in the middle of it."""

    rank: int
    access: FileAccessed
    halfway: bool


def distinct_moments(accesses: Iterable[tuple[int, FileAccessed]]) -> list[Moment]:
    """Return the moments in the order of their times, with repeated saves folded."""
    alike: defaultdict[Hashable, list[Moment]] = defaultdict(list)
    #: The kind of each thread's latest change to each file.
    latest: dict[Hashable, str] = {}
    for rank, access in accesses:
        if not changes_files(access):
            continue
        before = latest.get((rank, access.thread, access.path))
        latest[rank, access.thread, access.path] = access.kind
        # A file's first write is the moment just after its creation, which has its own.
        is_first_write = access.kind == "write" and before == "create"
        for halfway in [False] * (not is_first_write) + [True] * access.has_middle:
            key = rank, access.site, name_pattern(access.path), is_first_write, halfway
            alike[key].append(Moment(rank, access, halfway))
    by_site: defaultdict[Hashable, list[Moment]] = defaultdict(list)
    # One moment of each save is enough to resume from the middle, as at the end of an epoch.
    of_each_save = max(alike.values(), key=len, default=[])
    kept = (repeats if repeats is of_each_save else folded(repeats) for repeats in alike.values())
    for moment in itertools.chain.from_iterable(kept):
        by_site[moment.rank, moment.access.site, moment.halfway].append(moment)
    chosen = (one for moments in by_site.values() for one in _spread(sorted(moments, key=_time)))
    return sorted(chosen, key=_time)


def _time(moment: Moment) -> tuple[int, bool]:
    return moment.access.time, moment.halfway


def _spread(moments: list[Moment]) -> list[Moment]:
    """Keep a limited number, evenly spaced, with the first and the last among them."""
    last, most = len(moments) - 1, _MOST_FOR_A_SITE
    return [moments[n] for n in sorted({round(k * last / (most - 1)) for k in range(most)})]
