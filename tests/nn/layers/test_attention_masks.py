"""An additive mask with no padding is all zeros, and must not be read as hiding everything."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn

X = np.random.default_rng(0).normal(size=(2, 3, 4))


@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 1, 3)])
@pytest.mark.parametrize(
    "layer", [nn.MultiHeadAttention(2), nn.LayerNorm() >> nn.MultiHeadAttention(2)]
)
def test_a_float_mask_of_zeros_is_refused(layer, shape):
    model = layer(nn.Input("x"), mask=nn.Input("mask"))
    batch = {"x": X, "mask": np.zeros(shape, np.float32)}
    weights = model.init(batch)
    with rv.use_backend("numpy"):
        with pytest.raises(rv.Error, match="all zeros"):
            model.predict(weights, batch)
        assert not model.predict(weights, {"x": X, "mask": np.zeros(shape, bool)}).any()
        batch["mask"][0] = 1
        assert model.predict(weights, batch).any(axis=(1, 2)).tolist() == [True, False]


def test_the_function_refuses_it_too():
    x = rv.ones((2, 3, 1, 4))
    with pytest.raises(rv.Error, match="all zeros"):
        nn.functional.attention(x, x, x, mask=rv.zeros((2, 3)))
