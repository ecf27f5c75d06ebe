"""Whether calls that are paired with each other agree."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from pytest_ddp._rules import strides
from pytest_ddp._rules.entries import Entry, Mismatch
from pytest_ddp.trace.calls import Call, Model, Payload, TensorSpec


class Transfer(NamedTuple):
    """What one rank gives to another, and what that one expects."""

    giver: int
    given: Payload
    taker: int
    taken: Payload


def compare(entries: Sequence[Entry], position: int = 0) -> Mismatch | None:
    """Return the first aspect in which calls that are paired with each other differ, if any."""
    aspect = _disagreement(tuple([(entry.rank, entry.call) for entry in entries]))
    # FSDP's units follow each other within one pass, so there the collectives tell more.
    if (model := entries[0].model) is not None and (aspect != "collective" or model.kind == "DDP"):
        aspect = _difference_of_models(entries) or aspect
    return None if aspect is None else Mismatch({e.rank: e for e in entries}, aspect, position)


@lru_cache(maxsize=1024)
def _disagreement(ranked: tuple[tuple[int, Call], ...]) -> str | None:
    calls = [call for _, call in ranked]
    if not calls[0].is_point_to_point:
        for aspect, field in (("collective", "kind"), ("reduce op", "reduce_op"), ("root", "peer")):
            if len({getattr(call, field) for call in calls}) > 1:
                return aspect
    misfit = first_misfit(dict(ranked))
    if misfit is None:
        return strides.fault_in(dict(ranked))
    return "shape" if _dtypes(misfit.given) == _dtypes(misfit.taken) else "dtype"


def _difference_of_models(entries: Sequence[Entry]) -> str | None:
    first, *rest = [entry.model for entry in entries if entry.model is not None]
    if any(_is_other_model(first, model) for model in rest):
        return "model"
    return "gradients" if any(model.gradients != first.gradients for model in rest) else None


def _is_other_model(one: Model, other: Model) -> bool:
    """Say whether two ranks are known to mean different models."""
    if (one.kind, one.path) != (other.kind, other.path):
        return True
    if one.order is None or other.order is None:
        return False
    if one.order.step != other.order.step:
        return True
    # A rank that has wrapped a model more than the others numbers its models differently.
    return one.order.total == other.order.total and one.order.number != other.order.number


def first_misfit(calls: Mapping[int, Call]) -> Transfer | None:
    """Return the first transfer in which one rank gives what another does not expect."""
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
            given = _payload_for(giving.gives, members, taker)
            taken = _payload_for(taking.takes, members, giver)
            if giver != taker and given is not None and taken is not None:
                yield Transfer(giver, given, taker, taken)


def _payload_for(
    payloads: tuple[Payload, ...], members: tuple[int, ...], rank: int
) -> Payload | None:
    """Pick the payload that concerns `rank`, if the call has one."""
    if len(payloads) == 1:
        return payloads[0]
    return payloads[members.index(rank)] if len(payloads) == len(members) else None


def _fits(given: Payload, taken: Payload) -> bool:
    return len(given) == len(taken) and all(map(_same_layout, given, taken))


def _same_layout(one: TensorSpec, other: TensorSpec) -> bool:
    """Shapes fit if one only merges neighbouring dimensions of the other, as flattening does."""
    size = math.prod(one.dims)
    if one.dtype != other.dtype or size != math.prod(other.dims):
        return False
    first, second = ({1, *accumulate(shape.dims, mul)} for shape in (one, other))
    return size == 0 or first <= second or second <= first
