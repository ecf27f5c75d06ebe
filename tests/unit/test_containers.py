"""Walking and rebuilding nested containers."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest

from pytest_ddp._common.containers import children_of, map_leaves, walk_leaves

Pair = namedtuple("Pair", ["left", "right"])


@dataclass(frozen=True)
class Box:
    content: object


class Row(list):
    pass


def double(leaf):
    return leaf * 2


def children_except_of_tuples(value):
    return None if isinstance(value, tuple) else children_of(value)


def test_leaves_come_depth_first_with_their_paths():
    nested = {"a": [1, Pair(2, Box(3))], "empty": {}, 7: "text"}
    assert list(walk_leaves(nested)) == [
        (("a", 0), 1),
        (("a", 1, 0), 2),
        (("a", 1, 1, "content"), 3),
        ((7,), "text"),
    ]


@pytest.mark.parametrize("leaf", [None, "text", b"bytes", range(2), {1, 2}, Box])
def test_anything_else_is_a_leaf(leaf):
    assert list(walk_leaves(leaf)) == [((), leaf)]
    assert map_leaves(leaf, lambda value: [value]) == [leaf]


def test_a_cycle_is_skipped_but_a_repeated_container_is_not():
    repeated = [1]
    nested = [repeated, repeated]
    nested.append(nested)
    assert list(walk_leaves(nested)) == [((0, 0), 1), ((1, 0), 1)]


def test_the_caller_decides_what_a_leaf_is():
    nested = [1, (2, 3)]
    assert list(walk_leaves(nested, children_except_of_tuples)) == [((0,), 1), ((1,), (2, 3))]
    assert map_leaves(nested, double, children_except_of_tuples) == [2, (2, 3, 2, 3)]


@pytest.mark.parametrize(
    "build",
    [
        lambda leaf: [leaf],
        lambda leaf: (leaf,),
        lambda leaf: Row([leaf]),
        lambda leaf: Pair(leaf, [leaf]),
        lambda leaf: {"key": leaf},
        lambda leaf: OrderedDict(key=leaf),
        lambda leaf: defaultdict(list, key=leaf),
        lambda leaf: UserDict(key=leaf),
        Box,
    ],
)
def test_mapping_keeps_the_type_and_leaves_the_original_alone(build):
    original = build(1)
    mapped = map_leaves(original, double)
    assert (type(mapped), mapped) == (type(original), build(2))
    assert original == build(1)


def test_a_read_only_mapping_becomes_a_dict():
    mapped = map_leaves(MappingProxyType({"key": 1}), double)
    assert (type(mapped), mapped) == (dict, {"key": 2})


def test_mapping_visits_the_leaves_in_the_order_of_the_walk():
    nested, visited = {"b": [1, Box(2)], "a": Pair(3, 4)}, []
    map_leaves(nested, visited.append)
    assert visited == [leaf for _, leaf in walk_leaves(nested)] == [1, 2, 3, 4]


def test_unchanged_containers_are_copied_unless_reuse_is_asked_for():
    def double_numbers(leaf):
        return double(leaf) if isinstance(leaf, int) else leaf

    nested = {"numbers": [1], "words": ["one"]}
    assert map_leaves(nested, double_numbers)["words"] is not nested["words"]
    reused = map_leaves(nested, double_numbers, reuse_unchanged=True)
    assert reused == {"numbers": [2], "words": ["one"]}
    assert reused["words"] is nested["words"]
