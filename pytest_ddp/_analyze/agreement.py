"""Whether calls that are paired with each other agree."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from pytest_ddp._observe.events import Call, Payload, Shape


class Transfer(NamedTuple):
    """What one rank gives to another, and what that one expects."""

    giver: int
    given: Payload
    taker: int
    taken: Payload


def disagreement(calls: Mapping[int, Call]) -> str | None:
    """The first aspect in which these ranks' calls differ, if any."""
    return _disagreement(tuple(calls.items()))


@lru_cache(maxsize=1024)
def _disagreement(ranked: tuple[tuple[int, Call], ...]) -> str | None:
    calls = [call for _, call in ranked]
    if not calls[0].is_point_to_point:
        for aspect, field in (("collective", "kind"), ("reduce op", "reduce_op"), ("root", "peer")):
            if len({getattr(call, field) for call in calls}) > 1:
                return aspect
    misfit = first_misfit(dict(ranked))
    if misfit is None:
        return None
    return "shape" if _dtypes(misfit.given) == _dtypes(misfit.taken) else "dtype"


def first_misfit(calls: Mapping[int, Call]) -> Transfer | None:
    fitting = set()
    for transfer in _transfers(sorted(calls.items())):
        pair = transfer.given, transfer.taken
        if pair not in fitting and not _fits(*pair):
            return transfer
        fitting.add(pair)
    return None


def _dtypes(payload: Payload) -> set[str]:
    return {shape.dtype for shape in payload}


def _transfers(ranked: list[tuple[int, Call]]) -> Iterator[Transfer]:
    members = ranked[0][1].group.members
    for giver, giving in ranked:
        for taker, taking in ranked:
            given = _entry(giving.gives, members, taker)
            taken = _entry(taking.takes, members, giver)
            if giver != taker and given is not None and taken is not None:
                yield Transfer(giver, given, taker, taken)


def _entry(payloads: tuple[Payload, ...], members: tuple[int, ...], rank: int) -> Payload | None:
    if len(payloads) == 1:
        return payloads[0]
    return payloads[members.index(rank)] if len(payloads) == len(members) else None


def _fits(given: Payload, taken: Payload) -> bool:
    return len(given) == len(taken) and all(map(_same_layout, given, taken))


def _same_layout(one: Shape, other: Shape) -> bool:
    """A flat buffer fits any shape of its size, and dimensions of size 1 move no element."""
    first, second = ([n for n in shape.dims if n != 1] for shape in (one, other))
    size = math.prod(first)
    flat = min(len(first), len(second)) <= 1 or size == 0
    return one.dtype == other.dtype and size == math.prod(second) and (flat or first == second)
