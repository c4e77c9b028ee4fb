"""Python code that treats one batch size unlike the others."""

import functools
import types

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from tests.export.runtime import check, floats

SIZE = 48
SIDES = 17, 23
CONFIG = types.SimpleNamespace(sizes={"train": 96})
TABLES = rv.ones(4), rv.zeros(4)


class Special(nn.Layer):
    rows: int

    def apply(self, scope, x):
        return -x if x.shape[0] == self.rows else x


def negated_at(x, rows=200):
    return -x if len(x) == rows else x


BRANCHES = {
    64: lambda x: -x if len(x) == 64 else x,
    48: lambda x: x * 2 if x.shape[0] == SIZE else x * 3,
    96: lambda x: rv.sin(x) if len(x) == CONFIG.sizes["train"] else x,
    200: negated_at,
    77: functools.partial(negated_at, rows=77),
    72: rv.jit(lambda x: negated_at(x, 72)),
    128: lambda x: -x if len(x) in (128, 256) else x,
    41: lambda x: -x if 40 < len(x) < 43 else x,
    500: lambda x: -x if len(x) % 500 == 0 else x,
    250: lambda x: -x if x.size == 1000 else x,
    4: lambda x: x.T if len(x) == x.shape[1] else x,
    # These do the same amount of the same work in both branches.
    30: lambda x: x[::-1] if len(x) == 30 else x,
    31: lambda x: (lambda y: x - y if len(x) == 31 else y - x)(rv.exp(x)),
    32: lambda x: rv.cumulative_sum(x, axis=0 if len(x) == 32 else 1),
    33: lambda x: x * TABLES[len(x) == 33],
    # No number in the code is the size, which it works out.
    391: lambda x: -x if len(x) == SIDES[0] * SIDES[1] else x,
    392: lambda x: -x if x.shape[0] - 1 == np.prod(SIDES) else x,
    393: rv.jit(lambda x: -x if x.size / 4 - 2 == SIDES[0] * SIDES[1] else x),
    394: lambda x: -x if x.shape[0] > 9 and not (x.shape[0] - 3) % (SIDES[0] * SIDES[1]) else x,
}
LAYERS = {rows: nn.Lambda(fn, name="odd") for rows, fn in BRANCHES.items()}
LAYERS[90] = Special(90, name="odd")


@pytest.mark.parametrize("rows", LAYERS)
def test_a_branch_on_one_size_is_refused(path, rows):
    model, example = nn.Input("x") >> nn.Dense(4) >> LAYERS[rows] >> nn.Dense(2), floats(3)(2)
    with rv.use_backend("numpy"):
        weights = model.init(example)
    for _ in range(2):  # The second time, a jitted function's Python does not run.
        with pytest.raises(rv.Error, match=r"(?s)layer 'odd'.*batched=\(\)"):
            rv.export.to_onnx(path, model, weights, example)


def heads(x):
    assert len(x) <= 4096
    split = rv.moveaxis(rv.reshape(x, (len(x), 2, 4, x.shape[1] // 8)), 1, 0)
    return rv.mean(split, axis=1) + split[:, -1] + rv.roll(split, 1, axis=1)[:, 0] * 64


def test_code_that_only_reads_sizes_exports(path):
    model = nn.Input("x") >> nn.Lambda(heads)
    check(path, model, floats(16), batches=(1, 2, 4, 8, 16, 64))


def test_the_batch_axis_survives_a_squeeze(path):
    model = nn.Input("x") >> nn.Lambda(lambda x: rv.sum(np.e * rv.squeeze(x), axis=-1))
    check(path, model, floats(1, 3), batches=(2, 5))


def through_rows(x):
    def last(w):
        return rv.sum(rv.scan(lambda h, row: (rv.tanh(h * w + row), None), x[0], x)[0])

    return x + rv.grad(last)(rv.ones(x.shape[1]))


# Ranvier itself writes each of these in another way once the batch is large.
ADAPTING = {
    "thin slice": lambda x: x.at[:1, 1:].set(1),
    "jitted thin slice": rv.jit(lambda x: x.at[:1, 1:].add(1)),
    "gradient of a scan": through_rows,
}


@pytest.mark.parametrize("fn", ADAPTING.values(), ids=ADAPTING)
def test_operations_that_adapt_to_sizes_export(path, fn):
    rv.eval_shape(fn, rv.Spec((1009, 3), rv.float32))  # A jitted function keeps this trace.
    check(path, nn.Input("x") >> nn.Lambda(fn), floats(3), batches=(1, 5, 40))
