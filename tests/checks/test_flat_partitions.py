"""FSDP1, and DeepSpeed's ZeRO where that is installed, whose optimizers update flat partitions."""

import itertools
import math

import pytest
import torch

from pytest_ddp._compat.partitions import Partition, Span
from pytest_ddp._state.pieces import pieces_of


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 1, 3), (3, 2, 2, 2)])
def test_the_pieces_of_a_span_are_boxes_of_its_parameter(shape):
    whole = torch.arange(math.prod(shape)).view(shape)
    for start, end in itertools.combinations_with_replacement(range(whole.numel() + 1), 2):
        padding = torch.full([2], -1)
        flat = torch.cat([padding, whole.flatten()[start:end], padding])
        span = Span("weight", shape, start, len(padding), end - start)
        pieces = list(pieces_of(Partition(flat, [span], [], [0])))
        for piece in pieces:
            box = tuple(slice(at, at + n) for at, n in zip(piece.offsets, piece.shape, strict=True))
            assert torch.equal(piece.of(flat), whole[box])
        held = [number for piece in pieces for number in piece.of(flat).flatten().tolist()]
        assert held == list(range(start, end))
        assert len(pieces) <= max(1, 2 * len(shape) - 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "which", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)]
)
def test_scenarios(project, which):
    project.add("flat_partitions").run("--ddp-strict", "-m", which).expect_all_passed()
