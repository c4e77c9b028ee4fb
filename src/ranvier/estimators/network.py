"""The model that an estimator runs in place of the one that it shows.

It computes the same, but holds nothing that differs between the folds and candidates of a search:
no statistics, no vocabulary, no dropout rate. So they all share one trace and one compilation.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier import nn, ops
from ranvier.core import dtypes
from ranvier.core.tensor import Tensor
from ranvier.nn.layers.features import embedded
from ranvier.nn.paths import by_path, nest
from ranvier.nn.tabular.fields import RowFormat

#: The names of the input, and of the first layer and the last.
INPUT, FEATURES, HEAD = "x", "features", "head"

_QUARTERS = np.array([[0], [16], [32], [48]], np.uint64)
_LEAST_TABLE = 512
_PREDICTED_ROWS = 128


class EncodedRows(nn.Layer):
    """`Features` for any table of one row format."""

    numbers: int
    slots: tuple[int, ...]
    rows: int
    width: int

    def apply(self, scope: nn.Scope, x: Tensor) -> Tensor:
        return embedded(scope, x, RowFormat(self.numbers, self.slots, self.rows), self.width)


class TunedDropout(nn.Layer):
    """`Dropout` whose rate is among the weights, and so is an argument of compiled code."""

    keeps_positions = True

    def apply(self, scope: nn.Scope, x: Tensor) -> Tensor:
        kept = 1 - scope.buffer("rate", (), "zeros")
        if not scope.training:
            return x
        x = scope.floating(x)
        # With 32 bits for each element, the cipher would take half of a small model's step.
        words = ops.random.bits(scope.key(), (1, -(-x.size // 4)), dtypes.uint64)
        chances = ops.astype(words >> _QUARTERS, dtypes.uint16)
        chances = ops.reshape(ops.reshape(chances, (-1,))[: x.size], x.shape)
        return ops.where(scope.floating(chances) < kept * 2**16, x * (1 / kept), 0)


def stand_in(model: nn.Model, rows: NDArray[Any], seed: int) -> tuple[nn.Model, nn.Weights]:
    """The model to run for `model` on encoded `rows`, and its first weights."""
    rates = {}

    def general(path: str, layer: nn.Layer) -> nn.Layer:
        if type(layer) is nn.Dropout:
            rates[f"{path}/rate"] = np.float32(layer.rate)
            return TunedDropout(name=layer.name)
        if isinstance(layer, nn.Features):
            numbers, slots, needed = layer.encoder.row_format
            room = _LEAST_TABLE
            while room < needed:
                room *= 4
            return EncodedRows(numbers, slots, room, layer.width, name=layer.name)
        return layer

    network = model.map_layers(general)
    return network, network.init(rows[:2], seed).merge(buffers=rates)


def weights_for(model: nn.Model, trained: nn.Weights) -> nn.Weights:
    """The weights of `model`, from those of its stand-in."""
    layers, params = model.layers, by_path(trained.params)
    features = layers[FEATURES]
    assert isinstance(features, nn.Features)
    if (table := f"{FEATURES}/kernel") in params:
        params[table] = ops.asarray(np.asarray(params[table])[: features.encoder.row_format.rows])
    rates = {f"{path}/rate" for path, layer in layers.items() if type(layer) is nn.Dropout}
    buffers = {path: x for path, x in by_path(trained.buffers).items() if path not in rates}
    names = trained.names.filled(inputs={INPUT: features.input_columns})
    return dataclasses.replace(trained, params=nest(params), buffers=nest(buffers), names=names)


def outputs_of(network: nn.Model, weights: nn.Weights, rows: NDArray[Any]) -> NDArray[np.float64]:
    """The outputs for encoded `rows`, in blocks of one size."""
    blocks = [rows[at : at + _PREDICTED_ROWS] for at in range(0, len(rows), _PREDICTED_ROWS)]
    blocks[-1] = blocks[-1].take(np.arange(_PREDICTED_ROWS), axis=0, mode="clip")
    outputs = [network.predict(weights, block) for block in blocks]
    return np.concatenate(outputs, dtype=np.float64)[: len(rows)]
