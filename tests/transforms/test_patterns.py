import collections
import dataclasses
import enum

import pytest

import ranvier as rv
from ranvier.transforms.patterns import Pattern

Pair = collections.namedtuple("Pair", "a b")
Name = enum.StrEnum("Name", ["a"])


@dataclasses.dataclass
class Box:
    value: object
    label: object


rv.tree.register_dataclass(Box, static=["label"])

COMMON = [
    1.0,
    (1, 2),
    [1, 2],
    Pair(1, 2),
    (1, (2,)),
    (1, [2]),
    (1, None),
    (None, 1),
    {"a": 1, "b": 2},
    {"b": 2, "a": 1},
    {"a": {"b": 1}},
    {"a": 1},
    {1: 1},
    {},
    Box(1, 1),
    Box(1, 1.0),
    Box(1, (0.0,)),
    Box(1, (-0.0,)),
    Box((1,), 1),
]
RARE = [{True: 1}, {Name.a: 1}, collections.OrderedDict(a=1), collections.deque([1, 2]), (1, "b")]


@pytest.mark.parametrize("tree", COMMON + RARE[:-1], ids=repr)
def test_a_pattern_matches_its_own_tree_at_most_and_gives_the_flattened_leaves(tree):
    leaves, structure = rv.tree.flatten(tree)
    pattern = Pattern(structure)
    for other in COMMON + RARE:
        is_match = other is tree and any(tree is each for each in COMMON)
        assert pattern.leaves(other) == (leaves if is_match else None), other
