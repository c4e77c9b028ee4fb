import collections
import copy
import dataclasses
import enum
import pickle
import random

import jax
import pytest
import scipy.stats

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


def random_tree(chance, depth):
    if not depth or chance.random() < 0.25:
        return chance.choice([None, chance.random()])
    children = [random_tree(chance, depth - 1) for _ in range(chance.randrange(4))]
    named = dict(zip(chance.sample("abcd", 4), children, strict=False))
    pair = Pair(*[*children, 0.5, None][:2])
    ordered, defaulted = collections.OrderedDict(named), collections.defaultdict(list, named)
    return chance.choice([children, tuple(children), pair, named, named, ordered, defaulted])


def key_of(entry):
    if isinstance(entry, jax.tree_util.GetAttrKey):
        return Pair._fields.index(entry.name)
    return entry.key if isinstance(entry, jax.tree_util.DictKey) else entry.idx


def test_random_trees_agree_with_jax():
    chance = random.Random(0)
    trees = [random_tree(chance, chance.randrange(1, 5)) for _ in range(300)]
    for tree in trees:
        paths, leaves, structure = rv.tree.flatten_with_paths(tree)
        theirs, _ = jax.tree.flatten_with_path(tree)
        assert list(zip(paths, leaves, strict=True)) == [
            (tuple(map(key_of, path)), leaf) for path, leaf in theirs
        ]
        for same in (structure, copy.deepcopy(structure), pickle.loads(pickle.dumps(structure))):
            assert repr(rv.tree.unflatten(same, leaves)) == repr(tree)
            assert same == structure
            assert hash(same) == hash(structure)
        deeper = jax.tree.map(lambda leaf: [leaf, leaf], tree)
        assert rv.tree.map(lambda _, whole: whole, tree, deeper) == deeper
    ours, jaxs = [rv.tree.flatten(t)[1] for t in trees], list(map(jax.tree.structure, trees))
    assert list(map(ours.index, ours)) == list(map(jaxs.index, jaxs))


def test_the_order_of_a_dict_is_kept_but_is_no_part_of_its_structure():
    first, second = {"b": 1, "a": 2}, {"a": 3, "b": 4}
    assert rv.tree.flatten(first)[1] == rv.tree.flatten(second)[1]
    for other in (second, collections.OrderedDict(second)):
        assert list(rv.tree.map(max, first, other).items()) == [("b", 4), ("a", 3)]


def test_keys_need_no_common_order():
    assert rv.tree.leaves({"b": 3, 2: 1, "a": 2, 1: 0}) == [0, 1, 2, 3]
    assert rv.tree.leaves({2j: 0, 1j: 1}) == [0, 1]
    a, b = enum.Enum("Part", "a b")
    assert rv.tree.leaves({b: 1, a: 0}) == rv.tree.leaves({a: 0, b: 1}) == [0, 1]


def test_a_deque_is_a_container_that_keeps_its_limit():
    window = collections.deque([rv.asarray(2**24 + 1), rv.asarray(0.5)], 3)
    doubled = rv.jit(lambda q: rv.tree.map(rv.add, q, q))(window)
    assert ([x.item() for x in doubled], doubled.maxlen) == ([2**25 + 2, 1], 3)
    assert str(rv.tree.flatten(window)[1]) == "deque([*, *], 3)"


def test_a_tuple_with_more_than_its_fields_is_a_leaf():
    fit = scipy.stats.linregress([1, 2, 3], [1, 2, 4.0])
    assert rv.tree.map(lambda x: x, [fit])[0] is fit


def test_a_structure_prints_as_its_tree():
    tree = [(1,), None, {"a": Pair(1, ())}, collections.OrderedDict(b=1), Layer(1.0, "x")]
    assert str(rv.tree.flatten(tree)[1]) == (
        "[(*,), None, {'a': Pair(left=*, right=())}, OrderedDict({'b': *}), "
        "Layer(kernel=*, name='x')]"
    )


@pytest.mark.parametrize(
    ("one", "another"),
    [
        ([1], (1,)),
        ([1], [1, 2]),
        ([1], 1),
        (None, 1),
        (Pair(1, 2), (1, 2)),
        ({"a": 1}, {"b": 1}),
        ({"a": 1}, {"a": 1, "b": 1}),
        ({"a": 1}, collections.defaultdict(int, b=1)),
        (Layer(1.0, "a"), Layer(1.0, "b")),
    ],
)
def test_map_says_where_two_trees_differ(one, another):
    with pytest.raises(rv.Error, match=r"At x/1, one tree has .* must have one structure"):
        rv.tree.map(max, {"x": [0, one]}, {"x": [0, another]})


def test_a_mismatch_of_large_dicts_names_the_key():
    many = {f"layer_{n}": n for n in range(300)}
    with pytest.raises(rv.Error, match=r"^At the root, one tree has the key 'extra' and .{,70}$"):
        rv.tree.map(max, many, many | {"extra": 0})


@pytest.mark.parametrize("use", [rv.tree.leaves, rv.jit(len)])
def test_a_tree_cannot_hold_itself(use):
    ring = []
    ring.append(ring)
    with pytest.raises(rv.Error, match="list holds itself"):
        use(ring)


def test_the_deepest_tree_prints():
    tree = 0
    for _ in range(500):
        tree = [tree]
    assert str(rv.tree.flatten(tree)[1]) == "[" * 500 + "*" + "]" * 500


def test_a_functions_own_recursion_is_not_blamed_on_the_tree():
    def endless(x):
        return rv.tree.map(endless, [x])

    with pytest.raises(RecursionError):
        endless(1)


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
        (lambda: rv.tree.register_dataclass(Layer), "registered already"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(rv.Error, match=words):
        mistake()
