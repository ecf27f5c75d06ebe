"""Telling from the records which ranks train one model together."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pytest_ddp.trace import Finding, Trace
from pytest_ddp.trace.codes import UNCHECKED
from pytest_ddp.trace.records import LoopRecord

_NO_PAIRS = (
    "no rank trains a model together with another; wrap the model for a group of several ranks, "
    "or leave the check off"
)
_NO_TRAINING = (
    "no backward pass went through a module, outside compiled code; train a model that is not "
    "compiled, or leave the check off"
)

Records = Mapping[int, LoopRecord]


class Partners(NamedTuple):
    """Two ranks, and the model that both have trained."""

    model: str
    first: int
    second: int
    #: How many ranks are in their group.
    size: int

    @property
    def ranks(self) -> tuple[int, int]:
        return self.first, self.second

    def __str__(self) -> str:
        return f"ranks {self.first} and {self.second}"


def records_of(trace: Trace) -> Records:
    """Return each rank's record of its loop. A rank that was killed has left none."""
    return {rank.rank: record for rank in trace.ranks for record in rank.records_of(LoopRecord)}


def unless_any(records: Records) -> Iterator[Finding]:
    """Yield the reason that no two ranks can be compared, if that is so."""
    if not any(itertools.chain(data_parallel(records), tensor_parallel(records))):
        has_trained = any(record.models for record in records.values())
        yield Finding(UNCHECKED, _NO_PAIRS if has_trained else _NO_TRAINING)


def data_parallel(records: Records) -> Iterator[Partners]:
    """Yield the pairs of ranks that should train on different samples."""
    any_wrapped = any(m.is_wrapped for record in records.values() for m in record.models.values())
    for first, second, name in _common_models(records):
        own, other = records[first].models[name], records[second].models[name]
        if second in own.data_ranks and first in other.data_ranks:
            yield Partners(name, first, second, len(own.data_ranks))
        elif not any_wrapped and own.reduced_to == other.reduced_to != "":
            models = (record.models.get(name) for record in records.values())
            size = sum(model is not None and model.reduced_to == own.reduced_to for model in models)
            yield Partners(name, first, second, size)


def tensor_parallel(records: Records) -> Iterator[Partners]:
    """Yield the pairs of ranks that compute one batch together."""
    for first, second, name in _common_models(records):
        if second in (ranks := records[first].models[name].model_ranks):
            yield Partners(name, first, second, len(ranks))


def _common_models(records: Records) -> Iterator[tuple[int, int, str]]:
    for first, second in itertools.combinations(sorted(records), 2):
        shared = (name for name in records[first].models if name in records[second].models)
        yield from ((first, second, name) for name in shared)
