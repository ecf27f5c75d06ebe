"""Telling from the records which ranks train one model together."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pytest_ddp.checks.loops.record import LoopRecord

Records = Mapping[int, LoopRecord]


class Partners(NamedTuple):
    """Two ranks, and the model that both have trained."""

    model: str
    first: int
    second: int
    #: How many ranks are in their group.
    size: int

    def __str__(self) -> str:
        return f"ranks {self.first} and {self.second}"


def data_parallel(records: Records) -> Iterator[Partners]:
    """Yield the pairs of ranks that should train on different samples."""
    any_wrapped = any(m.is_wrapped for record in records.values() for m in record.models.values())
    for first, second, name in _common_models(records):
        own, other = records[first].models[name], records[second].models[name]
        if second in own.data_ranks and first in other.data_ranks:
            yield Partners(name, first, second, len(own.data_ranks))
        elif not any_wrapped and own.reduced_to == other.reduced_to != "":
            yield Partners(name, first, second, len(records))


def tensor_parallel(records: Records) -> Iterator[Partners]:
    """Yield the pairs of ranks that compute one batch together."""
    for first, second, name in _common_models(records):
        if second in (ranks := records[first].models[name].model_ranks):
            yield Partners(name, first, second, len(ranks))


def _common_models(records: Records) -> Iterator[tuple[int, int, str]]:
    for first, second in itertools.combinations(sorted(records), 2):
        shared = (name for name in records[first].models if name in records[second].models)
        yield from ((first, second, name) for name in shared)
