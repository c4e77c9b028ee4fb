"""An example's result has the same bits alone and bare as it has padded and in company."""

import random

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.backends.native.panels import panel_dot
from tests.backends.native.targets import TARGETS, compiled_for

F = nn.functional
WIDTH, ROWS, LONGEST = 20, 5, 600


def weight(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def steps_last(x):
    return rv.permute_dims(x, (0, 2, 1))


def masked_softmax(x, kept):
    return nn.activations.softmax(rv.where(kept[..., None], x, -np.inf), axis=1)


def row_softmax(x, kept):
    return nn.activations.log_softmax(rv.where(kept, x[..., 0], -np.inf))


def packed_product(x, _):
    panels = rv.asarray(weight(2, 4200, 32)[:, : x.shape[1]])
    return panel_dot(x[..., 0], panels)


def sum_by_parity(x):
    return rv.segment_sum(x, rv.arange(len(x)) % 2, 2)


def softmax_gradient(x, kept):
    return rv.grad(lambda y: rv.sum(masked_softmax(y, kept) * x))(x)


# Each takes `(rows, steps, WIDTH)` with zeros after an example's end, and the mask of its steps.
CASES = {
    "sum of rows": lambda x, _: rv.sum(steps_last(x), -1),
    "sum of columns": lambda x, _: rv.sum(x, 1),
    "sum of one column": lambda x, _: rv.sum(x[..., :1], 1),
    "steps, then channels": lambda x, _: rv.sum(x, (1, 2)),
    "channels, then steps": lambda x, _: rv.sum(steps_last(x), (1, 2)),
    "inner axes": lambda x, _: rv.sum(steps_last(x[..., :3])[..., None] * weight(2), (1, 2)),
    "minus zero": lambda x, _: rv.sum(-abs(x[..., 0]) * 0, 1),
    "half type": lambda x, _: rv.sum(rv.astype(x, rv.float16), 1),
    "product of ones": lambda x, _: rv.prod(1 + x[..., 0] / 9, 1),
    "norm": lambda x, _: rv.linalg.vector_norm(steps_last(x), axis=(1, 2)),
    "group norm": lambda x, kept: F.group_norm(x, 4, mask=kept),
    "softmax of columns": masked_softmax,
    "softmax of rows": row_softmax,
    "softmax's gradient": softmax_gradient,
    "running sum": lambda x, _: rv.cumulative_sum(x, axis=1),
    "segment sum": lambda x, _: rv.vmap(sum_by_parity)(x),
    "window sum": lambda x, _: rv.window_sum(x, (1, 9, 2), padding=(0, (0, 8), 0)),
    "dot over steps": lambda x, _: steps_last(x) @ x,
    "dot of rows": lambda x, _: steps_last(x)[:, :, None] @ steps_last(x)[..., None],
    "dot that underflows": lambda x, _: steps_last(abs(x) * 1e-30) @ (abs(x) * -1e-30),
    "dot with a weight": lambda x, _: x[..., 0] @ weight(4200, 33)[: x.shape[1]],
    "dot with panels": packed_product,
    "dense": lambda x, _: rv.tile(x, (1, 1, 21)) @ weight(21 * WIDTH, 7),
    "convolution": lambda x, _: rv.conv(x, weight(23, WIDTH, 6), padding="same"),
    "transposed convolution": lambda x, _: rv.conv_transpose(x, weight(3, 16, WIDTH)),
}


def check(case, lengths, padded_length, seed):
    generator = np.random.default_rng(seed)
    batch = generator.standard_normal((ROWS, padded_length, WIDTH), np.float32)
    kept = np.ones(batch.shape[:2], bool)
    in_company = compiled_for(TARGETS[seed % 2], case, batch, kept)
    for number, length in enumerate(lengths):
        row, padded = number % ROWS, batch.copy()
        kept[:] = True
        padded[row, length:], kept[row, length:] = 0, False
        bare = padded[row : row + 1, :length], kept[row : row + 1, :length]
        (alone,) = compiled_for(TARGETS[(seed + number) % 4], case, *bare)(*bare)
        (found,) = in_company(padded, kept)
        part = found[row : row + 1][tuple(map(slice, alone.shape))]
        assert part.tobytes() == alone.tobytes(), f"{length} of {padded_length}"


@pytest.mark.parametrize("name", CASES)
def test_padding_and_company_change_no_bit(name):
    draw = random.Random(name).randint
    check(CASES[name], [1, draw(3, 7), draw(8, 384), draw(385, LONGEST)], LONGEST, draw(0, 99))


@pytest.mark.parametrize("name", ["sum of rows", "sum of columns", "dot with a weight"])
def test_nor_do_they_where_blocks_are_summed_apart(name):
    check(CASES[name], [129, 1100, 2049], 4200, 1)


def test_a_segments_sum_does_not_depend_on_how_many_rows_the_others_have():
    x, ids = weight(20_000, 2), np.minimum(np.arange(20_000) // 300, 1)
    total = rv.jit(lambda x, ids: rv.segment_sum(x, ids, 2)[0], backend="native")
    assert total(x, ids).tolist() == total(x[:300], ids[:300]).tolist()


def test_a_mean_is_the_masked_mean():
    x = weight(2, 37, WIDTH)
    padded, kept = np.pad(x, ((0, 0), (0, 300), (0, 0))), np.tile(np.arange(337) < 37, (2, 1))
    bare = rv.jit(lambda x: F.group_norm(x, 4), backend="native")(x)
    masked = rv.jit(lambda x, kept: F.group_norm(x, 4, mask=kept), backend="native")(padded, kept)
    assert np.asarray(masked)[:, :37].tobytes() == np.asarray(bare).tobytes()
