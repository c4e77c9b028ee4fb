import collections
import dataclasses
import enum

import numpy as np
import pytest

import ranvier as rv
from ranvier.transforms.compiling.patterns import Pattern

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
    leaves, structure = rv.tree.flatten(((tree,), {}))
    pattern = Pattern(structure, [*map(type, leaves)])
    for other in COMMON + RARE:
        operands = pattern.operands((other,), {}, [])
        if other is tree and any(tree is each for each in COMMON):
            assert [x.item() for x in operands] == leaves
        else:
            assert operands is None, other


def test_a_pattern_tells_types_of_arrays_and_ways_of_passing_apart():
    x = np.zeros(3, np.float32)
    pattern = Pattern(rv.tree.flatten(((x,), {"y": x}))[1], [rv.Spec((3,), rv.float32)] * 2)
    borrowed = []
    assert len(pattern.operands((rv.asarray(x),), {"y": x}, borrowed)) == 2 == len(borrowed) + 1
    for other in (x[:2], x.astype(">f4"), x.astype(int), rv.zeros(2), x.tolist(), 0.0):
        assert pattern.operands((other,), {"y": x}, []) is None
    for args, kwargs in (((x, x), {}), ((x,), {"z": x}), ((x,), {})):
        assert pattern.operands(args, kwargs, []) is None
