"""The layers, paddings and masks whose conventions come from Keras: values and gradients."""

import jax
import keras
import numpy as np
import pytest
from keras import layers as K

from ranvier import nn
from ranvier.nn.paths import by_path
from tests.nn.layers.harness import assert_close, normal, random_weights, run

SIGNAL, IMAGE, VIDEO = (2, 7, 3), (2, 7, 6, 3), (2, 3, 5, 4, 2)
MASK = np.array([[0, 1, 1, 0, 1, 0, 0], [1, 1, 1, 1, 1, 1, 0]], bool)
CELL = ("kernel", "recurrent_kernel", "bias")


def named(*names):
    return lambda w: [w[name] for name in names]


def swapped(w):
    return [w["kernel"].swapaxes(-1, -2), w["bias"]]


def gru(w):
    return [w["kernel"], w["recurrent_kernel"], jax.numpy.stack([w["bias"], w["recurrent_bias"]])]


BOTH_WAYS = named(*(f"{side}/{name}" for side in ("forward", "backward") for name in CELL))

# Our layer, Keras's, our weights as Keras's variables, the input's shape, and a mask.
CASES = [
    (
        nn.Conv(4, (2, 3), strides=2, padding="same"),
        lambda: K.Conv2D(4, (2, 3), strides=2, padding="same"),
        named("kernel", "bias"),
        IMAGE,
        None,
    ),
    (
        nn.ConvTranspose(4, (3, 4), strides=2, padding="same"),
        lambda: K.Conv2DTranspose(4, (3, 4), strides=2, padding="same"),
        swapped,
        IMAGE,
        None,
    ),
    (nn.ConvTranspose(4, 2, strides=3), lambda: K.Conv1DTranspose(4, 2, 3), swapped, SIGNAL, None),
    (
        nn.DepthwiseConv(3, multiplier=2, strides=2),
        lambda: K.DepthwiseConv2D(3, depth_multiplier=2, strides=2),
        named("kernel", "bias"),
        IMAGE,
        None,
    ),
    (
        nn.SeparableConv(4, 3, multiplier=2, padding="same", dilation=2),
        lambda: K.SeparableConv1D(4, 3, depth_multiplier=2, padding="same", dilation_rate=2),
        named("depthwise_kernel", "pointwise_kernel", "bias"),
        SIGNAL,
        None,
    ),
    (nn.MaxPool(2, padding="same"), lambda: K.MaxPool2D(2, padding="same"), named(), IMAGE, None),
    (nn.AvgPool(4, padding="same"), lambda: K.AvgPool2D(4, padding="same"), named(), IMAGE, None),
    (nn.LSTM(4, True), lambda: K.LSTM(4, return_sequences=True), named(*CELL), SIGNAL, MASK),
    (nn.GRU(4, activation="relu"), lambda: K.GRU(4, activation="relu"), gru, SIGNAL, MASK),
    (
        nn.Bidirectional(nn.LSTM(4, True, return_state=True)),
        lambda: K.Bidirectional(K.LSTM(4, return_sequences=True, return_state=True)),
        BOTH_WAYS,
        SIGNAL,
        MASK,
    ),
    (
        nn.Bidirectional(nn.LSTM(4), merge="mean"),
        lambda: K.Bidirectional(K.LSTM(4), merge_mode="ave"),
        BOTH_WAYS,
        SIGNAL,
        None,
    ),
    (
        nn.ConvLSTM(3, 2, True, return_state=True),
        lambda: K.ConvLSTM2D(3, 2, return_sequences=True, return_state=True),
        named(*CELL),
        VIDEO,
        None,
    ),
]
_expected = {}


def keras_results(make, variables, own, x, mask, cotangents):
    oracle = make()
    oracle.build(x.shape)
    state = [variable.value for variable in oracle.non_trainable_variables]

    def outputs(own, x):
        masks = {} if mask is None else {"mask": jax.numpy.asarray(mask)}
        return keras.tree.flatten(oracle.stateless_call(variables(own), state, x, **masks)[0])

    @jax.jit
    def both(own, x):
        values, pull = jax.vjp(outputs, own, x)
        return values, pull(cotangents)

    return both(own, x)


# Keras's Bidirectional says this of its own inner layers, which do use the mask.
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(
    ("layer", "make", "variables", "shape", "mask"), CASES, ids=[repr(c[0]) for c in CASES]
)
def test_layer(backend, layer, make, variables, shape, mask):
    inputs = {"x": normal(*shape)} | ({} if mask is None else {"mask": mask})
    model = layer(nn.Input("x"), mask=None if mask is None else nn.Input("mask"))
    weights = random_weights(model, inputs)
    values, cotangents, gradients = run(model, weights, inputs)
    own = {p.partition("/")[2]: np.asarray(v) for p, v in by_path(weights.params).items()}
    if layer not in _expected:  # Keras is slow, and its answer serves every backend.
        _expected[layer] = keras_results(make, variables, own, inputs["x"], mask, cotangents)
    expected, (of_own, of_x) = _expected[layer]
    for value, wanted in zip(values, expected, strict=True):
        assert_close(value, wanted)
    for path, gradient in gradients.items():
        assert_close(gradient, of_x if path == "x" else of_own[path.partition("/")[2]], path)


def test_batch_norm_keeps_the_statistics_that_keras_keeps(backend):
    oracle = K.BatchNormalization(momentum=0.8, epsilon=1e-5)
    init, apply = (nn.Input("x") >> nn.BatchNorm(0.8)).build("train")
    weights = init(normal(*SIGNAL))
    for seed in range(3):
        x = normal(*SIGNAL, seed=seed) * 2 + 1
        oracle(x, training=True)
        _, weights = apply(weights, x, np.zeros(2, np.uint32))
    assert_close(weights.buffers["batch_norm_0"]["mean"], oracle.moving_mean.value)
    assert_close(weights.buffers["batch_norm_0"]["variance"], oracle.moving_variance.value)
