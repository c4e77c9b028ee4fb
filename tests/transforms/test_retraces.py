"""The warning of a function that keeps compiling."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn


def test_a_function_that_keeps_compiling_says_so_once_with_the_argument():
    def total(scale, batch):
        return rv.sum(batch["ids"]) * rv.sum(scale)

    jitted = rv.jit(total, backend="numpy")
    with pytest.warns(RuntimeWarning, match=r"jit\(.*total\).*ids.*\(11,\) and \(12,\)") as caught:
        totals = [jitted(np.ones(2), {"ids": np.ones(length)}).item() for length in range(1, 30)]
    assert totals == list(range(2, 60, 2))
    assert [warning.filename for warning in caught] == [__file__]


def test_nothing_is_said_of_shapes_that_ranvier_chose_or_compiles_for():
    model = nn.Input("x") >> nn.Lambda(lambda x: x / len(x))
    weights, first = model.init(np.ones((1, 1))), rv.jit(lambda x: x.values[0, 0])
    with rv.use_backend("numpy"):
        for size in range(1, 15):
            assert first(data.Padded.of([[size]], size)).item() == size
            assert model.predict(weights, np.ones((size, 1))).sum() == pytest.approx(1)
            assert nn.Normalize.from_data(np.ones((size, 1))).mean.tolist() == [1]
