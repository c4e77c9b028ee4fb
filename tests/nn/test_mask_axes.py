"""A mask for all examples is never read as padding because the batch happens to have its size."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.nn.layers.harness import assert_close, normal

pytestmark = pytest.mark.usefixtures("on_numpy")

T = 4
X = nn.Input("x")
STEPS = normal(T, T, 6)
HEADS = normal(T, T, T, 2)
AHEAD = np.arange(T) - np.arange(T)[:, None]
TRIL = AHEAD <= 0
PATTERNS = {
    "causal": TRIL,
    "as floats": np.float32(TRIL),
    "inverted": AHEAD > 0,
    "window": TRIL & (AHEAD > -2),
    "band": abs(AHEAD) < 2,
    "documents": np.kron(np.eye(2, dtype=int), np.ones((2, 2), int)),
}
REFUSAL = r"looks like one of \(queries, keys\).*causal=True.*\(1, 4, 4\)"


def attending(shape=None):
    block = nn.LayerNorm() >> nn.MultiHeadAttention(2)
    model = block(X, mask=nn.Input("mask", shape))
    return model, model.init({"x": STEPS[:1], "mask": TRIL[:1]})


def alone(model, weights, x, mask):
    rows = [{"x": x[i : i + 1], "mask": mask[i : i + 1]} for i in range(len(x))]
    return np.concatenate([model.predict(weights, row) for row in rows])


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_of_positions_is_refused(name):
    model, weights = attending()
    inputs = {"x": STEPS, "mask": PATTERNS[name]}
    apply = model.build()[1]
    for run in (model.predict, apply, rv.jit(apply), rv.jit(model.predict)):
        with pytest.raises(rv.Error, match=REFUSAL):
            run(weights, inputs)
    with pytest.raises(rv.Error, match=REFUSAL):
        nn.functional.attention(HEADS, HEADS, HEADS, mask=PATTERNS[name])


@pytest.mark.parametrize("bias", [np.where(TRIL, 0, -np.inf), -abs(AHEAD) / 2, normal(T, T)])
def test_a_bias_of_queries_by_keys_is_refused(bias):
    with pytest.raises(rv.Error, match=REFUSAL):
        nn.functional.attention(HEADS, HEADS, HEADS, bias=bias)


def test_fewer_queries_than_keys():
    with pytest.raises(rv.Error, match="looks like one of"):
        nn.functional.attention(HEADS[:2, :2], HEADS[:2], HEADS[:2], mask=TRIL[2:])


class Learned(nn.Layer):
    shape: tuple

    def apply(self, scope, x):
        bias = scope.param("bias", self.shape, nn.initializers.normal(1))
        return nn.functional.attention(x, x, x, bias=bias)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Lambda(lambda x: nn.functional.attention(x, x, x, mask=rv.tril(rv.ones((T, T))))),
        nn.Lambda(lambda x: nn.functional.attention(x, x, x, mask=TRIL | (np.arange(T) < 2))),
        Learned((T, T)),
        Learned((T, T, T)),
    ],
)
def test_what_a_layer_makes_without_the_data_is_refused(layer):
    model = X >> layer
    with pytest.raises(rv.Error, match="looks like one of"):
        model.predict(model.init(HEADS), HEADS)


@pytest.mark.parametrize("lengths", [[4, 2, 3, 1], [3, 4, 4, 4], [2, 2, 3, 4], [4] * 4])
def test_square_padding_works_as_it_is(lengths):
    model, weights = attending()
    right = np.arange(T) < np.array(lengths)[:, None]
    for mask in (right, right[::-1, ::-1][[1, 0, 2, 3]]):
        wanted = alone(model, weights, STEPS, mask)
        for run in (model.predict, model.build()[1]):
            assert_close(run(weights, {"x": STEPS, "mask": mask}), wanted)
    assert_close(
        nn.functional.attention(HEADS, HEADS, HEADS, bias=np.where(right, 0, -1e9)),
        nn.functional.attention(HEADS, HEADS, HEADS, mask=right[:, None]),
    )


@pytest.mark.parametrize("mask", [TRIL, np.float64(TRIL)])
def test_a_triangle_that_is_declared_or_cut_into_rows_is_padding(mask):
    model, weights = attending((None, None))
    wanted = alone(model, weights, STEPS, mask)
    for run in (model.predict, model.build()[1], rv.jit(model.build()[1])):
        assert_close(run(weights, {"x": STEPS, "mask": mask}), wanted)
    twice = {"x": np.tile(STEPS, (2, 1, 1)), "mask": np.tile(mask, (2, 1))}
    assert_close(attending()[0].predict(weights, twice, batch_size=T)[:T], wanted)


def test_a_triangle_that_ranvier_made_or_carried_is_padding():
    def own(x, mask):
        return nn.functional.attention(*[x[:, :, None]] * 3, mask=mask)[:, :, 0]

    layers = nn.MultiHeadAttention(2) >> nn.Lambda(own)
    model, carried = X >> layers, nn.Dense(6)(X, mask=nn.Input("mask")) >> layers
    weights = model.init(STEPS)
    wanted = [model.predict(weights, STEPS[i : i + 1, : i + 1])[0] for i in range(T)]
    found = model.build()[1](weights, data.Padded(STEPS, TRIL)).unpadded()
    assert_close(np.concatenate(found), np.concatenate(wanted))
    inputs = {"x": STEPS, "mask": TRIL}
    weights = carried.init(inputs)
    assert_close(carried.predict(weights, inputs), alone(carried, weights, STEPS, TRIL))


def test_a_triangle_that_is_made_from_the_ids_is_padding():
    ids = nn.Input("ids")
    model = nn.MultiHeadAttention(2)(ids >> nn.Embedding(2, 4), mask=ids >> nn.Lambda(rv.sign))
    x = np.int64(TRIL)
    weights = model.init(x)
    assert_close(rv.jit(model.build()[1])(weights, x)[:2], model.predict(weights, x[:2]))


def test_a_loop_stops_only_for_a_first_batch_of_the_users_own():
    model, weights = attending()
    loop = train.trainer(model, "mean_squared_error", optim.sgd(0.1))
    causal, padded = (({"x": STEPS, "mask": mask}, STEPS) for mask in (TRIL, TRIL[::-1]))
    with pytest.raises(rv.Error, match=REFUSAL):
        loop.run([causal], weights, progress=False)
    assert loop.run([padded, causal], weights, progress=False).step == 2
    assert loop.run(data.batches(causal, T), weights, progress=False).step == 1


class Summaries(nn.Layer):
    """`T` multiples of each sequence's sum, whatever its length."""

    def apply(self, scope, x, mask=None):
        y = rv.sum(x, axis=1, keepdims=True) * rv.arange(T)[:, None]
        scope.add_loss(y[..., 0])
        return y


@pytest.mark.parametrize("steps", [T, T + 1])
def test_a_result_that_happens_to_be_as_long_as_the_padding_gets_no_mask(steps):
    model = Summaries()(X, mask=nn.Input("mask")) >> nn.GlobalAvgPool()
    inputs = {"x": np.ones((1, steps, 1)), "mask": np.arange(steps)[None] < 2}
    output, added = model.build(auxiliary_loss=True)[1](model.init(inputs), inputs)
    assert (output.item(), added.item()) == (3, 3)
