import numpy as np
import pytest

import ranvier as rv
from ranvier import nn

X = nn.Input("x")
RNG = np.random.default_rng(0)
SEQUENCES = [RNG.normal(size=(length, 4)).astype(np.float32) for length in (3, 1, 6)]


@pytest.fixture(autouse=True)
def _interpreted():
    with rv.use_backend("numpy"):
        yield


def test_the_token_comes_before_each_sequence():
    model = X >> nn.ClassToken(name="class")
    weights = model.init(SEQUENCES)
    for x, y in zip(SEQUENCES, model.predict(weights, SEQUENCES), strict=True):
        np.testing.assert_array_equal(y, np.vstack([weights.params["class"]["token"], x]))


def test_the_token_sees_no_padding():
    model = X >> nn.ClassToken() >> nn.MultiHeadAttention(2) >> nn.FirstStep()
    weights = model.init(SEQUENCES)
    alone = [model.predict(weights, x[None])[0] for x in SEQUENCES]
    np.testing.assert_allclose(model.predict(weights, SEQUENCES), alone, atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.ClassToken(), (2, 4)), (nn.FirstStep(), (2,)), (nn.FirstStep(), (2, 0, 4))],
)
def test_an_input_without_steps_is_refused(layer, shape):
    with pytest.raises(rv.ShapeError, match="steps"):
        (X >> layer).init(np.zeros(shape))
