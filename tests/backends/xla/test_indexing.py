"""Reads and writes along any axis, which must not transpose the tensor that they index."""

import re

import numpy as np
import pytest

import ranvier as rv


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[:, i],
        lambda x, i: x[i, :, i + 1],
        lambda x, i: x.mT[:, :, i],
        lambda x, i: x.at[:, i].set(rv.arange(3.0)[:, None]),
        lambda x, i: x.at[1:, ::2, i].add(1.0),
        lambda x, i: rv.dynamic_update_slice(x, rv.ones((4, 2, 5)), (0, i[0], 0)),
    ],
)
def test_indexing_transposes_no_whole_tensor(fn):
    x, i = np.arange(4 * 999 * 5, dtype=np.float32).reshape(4, 999, 5), np.array([2, 0, 2])
    jitted = rv.jit(fn, backend="xla")
    np.testing.assert_array_equal(jitted(x, i), rv.jit(fn, backend="numpy")(x, i))
    transposed = re.findall(r"f32\[([\d,]+)\]\S* transpose\(", jitted.explain(x, i))
    assert all(np.prod(list(map(int, shape.split(",")))) < x.size for shape in transposed)


def test_a_few_rows_of_a_large_array_are_gathered_by_one_thread():
    take = rv.jit(lambda x, rows: x[rows], backend="xla:cpu")
    program = take.explain(np.zeros((1 << 18, 2), np.float32), np.arange(25))
    assert "gather" in program
    assert "outer_dimension_partitions" not in program
