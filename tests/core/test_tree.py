import collections
import dataclasses

import jax
import pytest

import ranvier as rv

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Layer:
    kernel: float
    name: str

    def __post_init__(self):
        assert self.kernel > 0


rv.tree.register_dataclass(Layer, static=["name"])


@pytest.mark.parametrize(
    "tree",
    [1, None, (), "text", [1, (2, None), {"b": 3, "a": [4]}], Pair(1, {2: 5, 1: 6})],
)
def test_leaves_are_in_jaxs_order_and_go_back(tree):
    leaves, structure = rv.tree.flatten(tree)
    assert leaves == jax.tree.leaves(tree)
    assert repr(rv.tree.unflatten(structure, leaves)) == repr(tree)


def test_dataclasses_are_rebuilt_without_their_checks():
    slopes = rv.jit(rv.grad(lambda layer: -layer.kernel * len(layer.name)))
    results = [slopes(Layer(1.0, name)) for name in ("a", "bc")]
    assert [(x.kernel.item(), x.name) for x in results] == [(-1, "a"), (-2, "bc")]
    assert rv.tree.flatten_with_paths([Layer(1.0, "a")])[0] == [(0, "kernel")]


def test_map_takes_the_first_trees_structure():
    assert rv.tree.map(lambda a, b: (a, b), [1, None], [[2], None]) == [(1, [2]), None]
    assert rv.tree.map(len, {"a": [1, 2]}, is_leaf=lambda x: isinstance(x, list)) == {"a": 2}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: rv.tree.map(max, {"a": 1}, {"b": 1}), "one structure"),
        (lambda: rv.tree.unflatten(rv.tree.flatten([1, 2])[1], [1]), "2 leaves, but got 1"),
        (lambda: rv.tree.leaves(Layer(1.0, ["mutable"])), "must be hashable"),
        (lambda: rv.tree.register_dataclass(Pair), "not a dataclass"),
        (lambda: rv.tree.register_dataclass(Layer, static=["nme"]), "no field 'nme'"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(rv.Error, match=words):
        mistake()
