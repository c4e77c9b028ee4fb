"""What lies under a mask reaches no result and no gradient, and masks travel with values."""

import functools

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import nn
from ranvier.nn.graph.execution import forward
from tests.nn.layers.harness import assert_close, normal, random_weights

X, Y, MASK = nn.Input("x"), nn.Input("y"), nn.Input("mask", optional=True)
KEY = np.array([0, 7], np.uint32)
# Odd and even lengths, with padding behind, in front and on both sides.
SPANS = [(0, 7), (3, 9), (1, 6)]
STEPS = np.array([[start <= i < stop for i in range(10)] for start, stop in SPANS])


@pytest.fixture(autouse=True)
def eager():
    with rv.use_backend("numpy"):
        yield


def padded(x, mask):
    junk = np.resize(np.float32([np.nan, np.inf, -3e38, 5]), x.shape)
    return np.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, junk)


def value_and_gradients(model, weights, inputs):
    """The output, and the gradients of a sum over it, of the parameters and of `x`."""

    def total(params, x):
        y = model.build()[1](weights.merge(params=params), inputs | {"x": x})
        return rv.sum(rv.sin(y)), y

    gradients, y = rv.grad(lambda both: total(*both), has_aux=True)((weights.params, inputs["x"]))
    return y, *gradients


class Cosine(nn.Layer):
    """It takes no mask, and would give NaN at zeros."""

    def apply(self, scope, x):
        return scope.apply("dense", nn.Dense(3), x / rv.linalg.vector_norm(x, axis=-1)[..., None])


class Centre(nn.Layer):
    def apply(self, scope, x, mask=None):
        return x - scope.apply("mean", nn.GlobalAvgPool(), x, mask=mask)[:, None]


class Reverse(nn.Layer):
    def apply(self, scope, x):
        mask = scope.mask_of(x)
        return scope.masked(x[:, ::-1], None if mask is None else mask[:, ::-1])


def total(x, mask):
    return rv.sum(x, axis=1) / (x.shape[1] if mask is None else rv.sum(mask, axis=1)[:, None])


MEAN = nn.GlobalAvgPool()
BLOCKS = [
    nn.Dense(3, "tanh") >> nn.Bias() >> nn.LayerNorm() >> nn.RMSNorm() >> nn.Dropout(0.5) >> MEAN,
    nn.Conv(3, 3) >> nn.Conv(2, 2, padding="same") >> nn.GlobalMaxPool(),
    nn.Conv(3, 3, strides=2, padding="same") >> nn.LSTM(2),
    nn.Conv(3, 4, strides=3, padding="same") >> nn.GlobalLpPool(),
    nn.Conv(3, 2, strides=2, dilation=2, padding="causal") >> MEAN,
    nn.DepthwiseConv(3, strides=2, padding=2) >> nn.SeparableConv(2, 2) >> MEAN,
    nn.ConvTranspose(2, 3, strides=2) >> nn.ConvTranspose(2, 3, strides=2, padding="same") >> MEAN,
    nn.MaxPool(2) >> nn.Bidirectional(nn.GRU(2)),
    nn.MaxPool(3, strides=2, padding="same") >> MEAN,
    nn.AvgPool(3, strides=2, padding="same") >> nn.LpPool(2, strides=1) >> MEAN,
    nn.AvgPool(3, strides=1, padding=1, count_padding=True) >> MEAN,
    nn.AdaptiveAvgPool(3) >> nn.Flatten(),
    nn.AdaptiveMaxPool(2) >> nn.Flatten(),
    nn.AdaptiveLpPool(4) >> nn.Flatten(),
    nn.GroupNorm(2) >> nn.Activation("relu") >> nn.InstanceNorm() >> nn.GlobalMaxPool(),
    nn.Pad(((2, 1),), value=3) >> nn.GRU(2),
    nn.Residual(nn.LayerNorm() >> nn.MultiHeadAttention(2, causal=True)) >> nn.Dense(2) >> MEAN,
    nn.Residual(nn.Conv(3, 3, padding="same"), shortcut=nn.Dense(3)) >> MEAN,
    nn.Reshape((-1, 2, 2)) >> nn.Conv(3, (3, 1), strides=(2, 1)) >> MEAN,
    nn.Reshape((-1, 2)) >> nn.GRU(2),
    nn.Reshape((-1, 4, 1)) >> nn.ConvLSTM(2, 2) >> nn.Flatten(),
    Cosine() >> Centre() >> nn.GlobalMaxPool(),
    Reverse() >> nn.GRU(2),
    nn.Dense(2) >> nn.Lambda(lambda x: x[:, 0]) >> nn.Dense(2),
    nn.GRU(2, True) >> nn.Lambda(lambda x: x[:, -1]),
    nn.Dense(2) >> nn.Lambda(total),
    nn.Lambda(lambda x: rv.take_along_axis(x, rv.argmax(x, axis=2, keepdims=True), axis=2)) >> MEAN,
    nn.Lambda(lambda x: rv.cond(True, rv.sin, rv.cos, rv.sort(x, axis=-1)[..., 1:])) >> MEAN,
]


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: repr(block)[13:90])
def test_an_example_is_treated_as_if_it_were_alone(block):
    model, x = block(X, mask=MASK), normal(3, 10, 4)
    weights = random_weights(model, x)
    y, of_params, of_x = value_and_gradients(model, weights, {"x": padded(x, STEPS), "mask": STEPS})
    bare = [
        value_and_gradients(model, weights, {"x": x[row : row + 1, start:stop]})
        for row, (start, stop) in enumerate(SPANS)
    ]
    assert_close(y, np.concatenate([each[0] for each in bare]))
    rv.tree.map(lambda got, *parts: assert_close(got, sum(parts)), of_params, *[b[1] for b in bare])
    assert_close(np.asarray(of_x)[STEPS], np.concatenate([each[2][0] for each in bare]))
    assert not np.asarray(of_x)[~STEPS].any()


def test_a_mask_travels_on_from_where_it_is_given_also_when_compiled(backend):
    steps = nn.Conv(4, 3, strides=2, padding="same")(X, mask=MASK) >> nn.MaxPool(2, strides=1)
    left, right = steps >> nn.MultiHeadAttention(2) >> nn.Split(2)
    model = nn.Concatenate()(nn.Multiply()(left, right), steps) >> nn.Lambda(rv.tanh) >> nn.GRU(2)
    x = normal(3, 10, 4)
    with rv.use_backend("numpy"):
        weights = random_weights(model, x)
    got = model.predict(weights, {"x": padded(x, STEPS), "mask": STEPS.astype(np.float32)})
    with rv.use_backend("numpy"):
        for row, (start, stop) in enumerate(SPANS):
            assert_close(got[row], model.build()[1](weights, x[row : row + 1, start:stop])[0])


def test_a_mask_holds_for_the_layers_that_lead_only_to_where_it_is_given():
    before = nn.Dense(4) >> nn.Conv(4, 3, padding="same") >> nn.InstanceNorm()
    model = (nn.Residual(nn.MultiHeadAttention(2)) >> MEAN)(X >> before, mask=MASK)
    x = normal(1, 10, 3)
    weights = random_weights(model, x)
    got = value_and_gradients(model, weights, {"x": padded(x, STEPS[:1]), "mask": STEPS[:1]})
    rv.tree.map(assert_close, got[:2], value_and_gradients(model, weights, {"x": x[:, :7]})[:2])


def test_a_mask_of_whole_examples_outlives_the_steps():
    block = nn.Conv(2, 2) >> nn.MultiHeadAttention(1) >> nn.GRU(2) >> nn.BatchNorm()
    model, x, rows = block(X, mask=MASK), normal(3, 4, 2), np.array([True, False, True])
    weights, apply = random_weights(model, x), model.build("train")[1]
    y, after = apply(weights, {"x": padded(x, rows), "mask": rows}, KEY)
    rv.tree.map(assert_close, (y[::2], after), apply(weights, x[::2], KEY))


def test_a_split_of_the_steps_splits_the_mask():
    model, x = (nn.Dense(2)(X, mask=MASK) >> nn.Split((4, 6), axis=1))[1] >> MEAN, normal(1, 10, 3)
    weights = random_weights(model, x)
    got = model.build()[1](weights, {"x": padded(x, STEPS[:1]), "mask": STEPS[:1]})
    assert_close(got, (X >> nn.Dense(2) >> MEAN).build()[1](weights, x[:, 4:7]))


def test_an_empty_batch_passes_through():
    model, x = (nn.Reshape((-1, 2)) >> nn.MaxPool(2) >> nn.GRU(3))(X, mask=MASK), normal(0, 10, 4)
    assert model.predict(model.init(x), {"x": x, "mask": STEPS[:0]}).shape == (0, 3)


def test_pictures_of_several_sizes():
    block = nn.Conv(2, 3, strides=2, padding="same") >> nn.AvgPool(2, padding="same")
    model = (block >> nn.AdaptiveMaxPool(2))(X, mask=MASK)
    x, mask = normal(2, 8, 8, 1), np.zeros((2, 8, 8), bool)
    mask[0, :7, :6] = mask[1, :4, :5] = True
    weights, apply = random_weights(model, x), model.build()[1]
    got = apply(weights, {"x": padded(x, mask), "mask": mask})
    assert_close(
        got, np.concatenate([apply(weights, x[:1, :7, :6]), apply(weights, x[1:, :4, :5])])
    )


def test_two_sequences_keep_their_own_masks():
    own, other = nn.Dense(4)(X, mask=MASK), nn.Dense(4)(Y, mask=nn.Input("m", optional=True))
    joined = nn.Concatenate(1)(nn.MultiHeadAttention(2)(own, other), other)
    model = joined.hook("concatenate_0", lambda _: None, on="backward") >> nn.GRU(2)
    x, y = normal(1, 10, 3), normal(1, 10, 2)
    inputs = {"x": padded(x, STEPS[:1]), "mask": STEPS[:1], "y": padded(y, STEPS[1:2])}
    weights, apply = random_weights(model, {"x": x, "y": y}), model.build()[1]
    wanted = apply(weights, {"x": x[:, :7], "y": y[:, 3:9]})
    assert_close(apply(weights, inputs | {"m": STEPS[1:2]}), wanted)


def test_the_mask_of_a_context_is_not_taken_for_that_of_the_queries():
    block = nn.Residual(nn.MultiHeadAttention(2), shortcut=nn.Dense(4)) >> nn.InstanceNorm()
    model, x, y = block(X, Y, mask=MASK), normal(1, 10, 4), normal(1, 10, 2)
    weights = random_weights(model, {"x": x, "y": y})
    got = value_and_gradients(
        model, weights, {"x": x, "y": padded(y, STEPS[:1]), "mask": STEPS[:1]}
    )
    rv.tree.map(assert_close, got, value_and_gradients(model, weights, {"x": x, "y": y[:, :7]}))


def test_a_mask_for_each_query_goes_to_attention_alone():
    x, allowed = normal(2, 4, 4), np.tril(np.ones((2, 4, 4), bool))
    masked = (nn.LayerNorm() >> nn.MultiHeadAttention(2) >> nn.Conv(2, 2))(X, mask=MASK)
    causal = X >> nn.LayerNorm() >> nn.MultiHeadAttention(2, causal=True) >> nn.Conv(2, 2)
    weights = random_weights(causal, x)
    assert_close(
        masked.build()[1](weights, {"x": x, "mask": allowed}), causal.build()[1](weights, x)
    )


@pytest.mark.parametrize(
    "end", [nn.Flatten(), nn.Reshape((-1,)), nn.Unmask() >> nn.Transpose((0, 2, 1))], ids=repr
)
def test_masked_positions_are_flattened_as_zeros(end):
    model, x = (end >> nn.Dense(2))(X, mask=MASK), normal(3, 10, 4)
    weights = random_weights(model, x)
    got = value_and_gradients(model, weights, {"x": padded(x, STEPS), "mask": STEPS})
    wanted = value_and_gradients(model, weights, {"x": x * STEPS[..., None]})
    rv.tree.map(assert_close, got[:2], wanted[:2])


def test_ids_under_a_mask_need_not_be_in_range():
    model = (nn.Embedding(5, 2) >> nn.PositionEmbedding(4) >> MEAN)(X, mask=MASK)
    ids = np.array([[3, 1, -1, 99]])
    weights, apply = model.init(ids), model.build()[1]
    assert_close(apply(weights, {"x": ids, "mask": [[1, 1, 0, 0]]}), apply(weights, ids[:, :2]))


@pytest.mark.parametrize(
    ("shape", "mask_shape"), [((1, 4, 1), (1, 4)), ((4, 1), (4,)), ((2, 2, 1), (2, 2, 1))]
)
def test_batch_norm_counts_only_what_is_kept(shape, mask_shape):
    init, apply = nn.Block([nn.BatchNorm()])(X, mask=MASK).build("train")
    x = np.reshape([2, 6, np.nan, np.inf], shape)
    y, weights = apply(init(x), {"x": x, "mask": np.reshape([1, 1, 0, 0], mask_shape)}, KEY)
    assert_close(np.ravel(y)[:2], [-1, 1])
    rv.tree.map(
        assert_close,
        weights.buffers["batch_norm_0"],
        {"mean": rv.asarray([0.4]), "variance": rv.asarray([1.3])},
    )
    _, after = apply(weights, {"x": x, "mask": np.zeros(mask_shape, bool)}, KEY)
    rv.tree.map(np.testing.assert_array_equal, after.buffers, weights.buffers)


def test_a_mask_ends_with_its_axis_though_another_is_as_long():
    model = (nn.GlobalMaxPool() >> nn.Dense(10) >> nn.LayerNorm())(X, mask=MASK)
    x = normal(1, 10, 10)
    weights, apply = random_weights(model, x), model.build()[1]
    assert_close(apply(weights, {"x": x, "mask": STEPS[:1]}), apply(weights, x[:, :7]))


def test_a_function_that_is_given_the_mask_answers_for_it():
    model = nn.Lambda(total)(nn.GRU(2, True)(X, mask=MASK), MASK)
    x = normal(1, 10, 4)
    weights, apply = random_weights(model, x), model.build()[1]
    assert_close(apply(weights, {"x": x, "mask": STEPS[:1]}), apply(weights, x[:, :7]))


def test_logits_are_still_known_behind_a_mask_and_mixed_precision():
    block = nn.Conv(2, 3, padding="same") >> nn.Dense(3, "softmax") >> nn.Dropout(0.1)
    model = nn.outputs({"tags": block(X, mask=MASK)}).mixed_precision(rv.bfloat16)
    inputs = {"x": normal(3, 10, 4), "mask": STEPS}
    result = forward(model.plan, model.init(inputs), inputs)
    assert_close(nn.activations.softmax(result.logits["tags"].values), result.output["tags"])


class Running(nn.Layer):
    def apply(self, scope, x):
        return rv.cumulative_sum(x, axis=1)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Resize(5), "resize_0"),
        (nn.BlurPool(), "blur_pool_0"),
        (nn.Pad(1, mode="reflect"), "pad_0"),
        (nn.Transpose((0, 2, 1)), "transpose_0"),
        (nn.Reshape((5, 8)), "reshape_0"),
        (nn.Activation(functools.partial(nn.activations.softmax, axis=1)), "activation_0"),
        (nn.Lambda(lambda x: x - rv.mean(x, axis=0)), "lambda_0"),
        (nn.Lambda(lambda x: x[:, 1:] - x[:, :-1]), "lambda_0"),
        (nn.Lambda(lambda x: x @ rv.matrix_transpose(x)), "lambda_0"),
        (Running(), "running_0"),
    ],
)
def test_a_layer_that_cannot_honour_a_mask_is_named(layer, name):
    inputs = {"x": normal(3, 10, 4), "mask": STEPS}
    with pytest.raises(rv.Error, match=f"{name}.*Unmask"):
        (nn.Dense(4)(X, mask=MASK) >> layer).init(inputs)
    (nn.Dense(4) >> nn.Unmask() >> layer)(X, mask=MASK).init(inputs)


def test_a_mask_that_fits_no_layer_is_refused():
    model = (nn.Dense(4) >> nn.BatchNorm())(X, mask=MASK)
    with pytest.raises(rv.Error, match=r"\(3, 9\) does not fit.*dense_0"):
        model.init({"x": normal(3, 10, 4), "mask": STEPS[:, :9]})


@pytest.mark.parametrize("values", [[0, 0, -np.inf], [0, 0, -1e9], [0, 0, -10_000], [1, 0.5, 0]])
@pytest.mark.parametrize(
    "layer", [nn.MultiHeadAttention(1), nn.GRU(2), MEAN, nn.Dense(2)], ids=repr
)
def test_an_additive_mask_is_refused(layer, values):
    model, inputs = layer(X, mask=MASK), {"x": normal(1, 3, 2), "mask": np.array([values])}
    with pytest.raises(rv.Error, match="additive mask"):
        model.predict(model.init(inputs), inputs)


def reference(q, k, v, scores):
    heads = (torch.tensor(x).transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads, torch.tensor(scores)).transpose(
        1, 2
    )


def test_a_bias_is_added_to_attentions_scores():
    q, k, v = (normal(2, 3, 2, 4, seed=seed) for seed in range(3))
    bias = normal(2, 2, 3, 3) + np.float32([0, 0, -np.inf])
    got = nn.functional.attention(
        q, *(padded(x, np.isfinite(bias[:, 0, 0])) for x in (k, v)), bias=bias
    )
    assert_close(got, reference(q, k, v, bias))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_causal_queries_are_the_last_steps(count):
    q, k, v = (normal(2, 5, 2, 4, seed=seed) for seed in range(3))
    whole = reference(q, k, v, np.tril(np.ones((5, 5), bool)))
    assert_close(nn.functional.attention(q[:, -count:], k, v, causal=True), whole[:, -count:])
    early = nn.functional.attention(q, k[:, :count], v[:, :count], causal=True)
    assert not np.any(early[:, : 5 - count]) and np.isfinite(np.asarray(early)).all()


def test_a_square_mask_is_refused_with_the_ways_to_give_it():
    x = normal(2, 3, 1, 4)
    with pytest.raises(rv.Error, match=r"causal=True.*\(1, 3, 3\)"):
        nn.functional.attention(x, x, x, mask=np.tril(np.ones((3, 3), bool)))
