"""`native` against `numpy`, and against itself unfused and on another CPU, on random graphs."""

import pytest

from ranvier.core import dtypes
from ranvier.core.primitive import PRIMITIVES
from tests.backends.native.random_graphs import check, random_graph

SEEDS = range(520, 800)


@pytest.mark.parametrize("first", SEEDS[::20])
def test_random_graphs_match_numpy_and_keep_their_bits(first):
    for seed in range(first, first + 20):
        check(seed)


def test_the_seeds_cover_every_primitive_and_dtype():
    equations = [each for seed in SEEDS for each in random_graph(seed).graph.walk()]
    assert set(PRIMITIVES.values()) - {each.primitive for each in equations} == set()
    assert {var.spec.dtype for each in equations for var in each.outputs} == set(dtypes.ALL)
