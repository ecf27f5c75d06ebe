"""`assert_gatherable`, on outputs written by hand.

The tests of `model_outputs` also compare it with torch's own gather, on generated outputs.
"""

from collections import deque
from dataclasses import dataclass

import pytest
import torch

from pytest_ddp.checks import assert_gatherable


def test_the_check_lists_every_place():
    with pytest.raises(AssertionError) as caught:
        assert_gatherable({"name": "a", "loss": torch.ones(()), "log": {"lr": 0.1}})
    assert str(caught.value).splitlines() == [
        "DataParallel's gather would raise on this output [not-gatherable]",
        "  silently wrong: output['name'] is a str, which becomes '<map object at ...>'; "
        "leave it out of forward's output",
        "  TypeError: output['log']['lr'] is a float, not a tensor; "
        "return a tensor on the input's device",
    ]


def test_the_check_finds_per_sample_lists_given_the_batch_size():
    boxes = list(torch.ones(5, 4))
    assert_gatherable(boxes, batch_size=3)
    with pytest.raises(AssertionError, match="output has an item per sample"):
        assert_gatherable(boxes, batch_size=5)


def test_the_check_finds_a_tensor_left_on_the_cpu():
    with pytest.raises(AssertionError, match=r"output\[0\] is on the CPU"):
        assert_gatherable([torch.tensor(1), torch.ones(2, device="meta")])


def test_the_check_on_types_that_it_does_not_know():
    @dataclass
    class Lazy:
        items: object

        def __iter__(self):
            return iter(self.items)

    class Eager(Lazy):
        def __init__(self, items):
            self.items = list(items)

    tensors, loop = [torch.ones(2), torch.ones(2)], []
    loop.append(loop)
    assert_gatherable([deque(tensors), Eager(tensors), torch.ones(2, 2).max(1)])
    for bad in (Lazy(tensors), set(tensors), object(), b"a", loop, (t for t in tensors)):
        with pytest.raises(AssertionError, match="DataParallel's gather would"):
            assert_gatherable(bad)


def test_bad_batch_size():
    with pytest.raises(ValueError, match="batch_size must be"):
        assert_gatherable([], batch_size=0)
