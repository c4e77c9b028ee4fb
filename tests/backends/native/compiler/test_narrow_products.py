"""Products whose weights stay narrow: widened in registers, or multiplied as bytes."""

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler.emit.driver import ProgramCode
from ranvier.backends.native.compiler.machine import assemble
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.target import make_target
from ranvier.core import primitives as p
from ranvier.core.primitives.quantized import MATRICES
from tests.backends.native.random_graphs import NARROW, narrow_targets, run, run_packed


def quantized(x, kernel):
    return p.quantized_product(x, kernel, geometry=MATRICES)


def packed(fn, target, *arrays):
    arguments = [*map(rv.asarray, arrays)]
    return run_packed(rv.make_graph(fn)(*arguments), arguments, target)[0]


@pytest.mark.parametrize("target", narrow_targets(2), ids=range(6))
def test_every_way_to_multiply_bytes_is_exact_at_the_extremes(target):
    random = np.random.default_rng(0)
    x = random.integers(-127, 128, (7, 700))
    kernel = random.integers(-128, 128, (700, 70), dtype=np.int8)
    x[:, ::64], x[0], x[1], kernel[:, 0], kernel[:, 1] = 127, 127, -127, -128, 127
    assert np.float32(127) * np.float32(1 / 127) == 1  # So each scale is 1, and nothing rounds.
    found = packed(quantized, target, x.astype(np.float32), kernel)
    np.testing.assert_array_equal(found, x @ kernel.astype(int))


def test_a_row_has_the_same_bits_alone_and_spoils_no_other():
    random = np.random.default_rng(1)
    x = random.normal(size=(20, 200)) * 10.0 ** random.integers(-20, 20, (20, 1))
    x[1], x[2, 70], x[3, 199], x[4] = 0, np.inf, np.nan, 1e-42
    x, kernel = x.astype(np.float32), rv.asarray(random.integers(-128, 128, (200, 48), np.int8))
    product = rv.jit(lambda x: quantized(x, kernel), backend="native")
    tall = np.asarray(product(x))
    np.testing.assert_array_equal(tall, np.concatenate([product(row[None]) for row in x]))
    assert np.isnan(tall[2:4]).all() and not tall[[1, 4]].any() and np.isfinite(tall[5:]).all()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_narrow_weight_gives_the_bits_of_its_float32_copy(dtype):
    random, target = np.random.default_rng(2), make_target(None, 2)
    x = random.normal(size=(25, 400)).astype(np.float32)
    weight = (random.normal(size=(400, 130)) * 30).astype(dtype)
    if dtype != rv.int8:
        weight[0, :4] = [np.inf, np.nan, 1e-7, -0.0]
    wide = [rv.asarray(x), rv.asarray(weight.astype(np.float32))]
    (expected,) = run(rv.make_graph(rv.matmul)(*wide), wide, target)
    for rows in (1, 25):
        found = packed(lambda x, w: x @ w.astype(rv.float32), target, x[:rows], weight)
        np.testing.assert_array_equal(found, expected[:rows])


@pytest.mark.parametrize("rows", [1, 8, 50])
def test_fetching_ahead_changes_nothing_in_a_weight_too_large_for_the_cache(rows):
    random = np.random.default_rng(3)
    x = random.integers(-9, 10, (rows, 1100)).astype(np.float32)
    x[:, ::64] = 127
    kernel = random.integers(-128, 128, (1100, 1000), dtype=np.int8)
    for fn in (quantized, lambda x, w: x @ w.astype(rv.float32)):
        np.testing.assert_array_equal(packed(fn, make_target(None, 3), x, kernel), x @ kernel)


def test_no_wide_copy_of_a_tied_table_is_kept():
    table = rv.ones((256, 64), dtype=rv.bfloat16)

    def tied(ids):
        wide = rv.stop_gradient(table.astype(rv.float32))
        return wide[ids] @ wide.T

    text = rv.jit(tied, backend="native").explain(np.arange(3))
    kept = text.rpartition("made once from the constants: ")[2]
    assert kept.startswith("bfloat16[") and "float32" not in kept


@pytest.mark.skipif(not make_target(None, 1).is_x86, reason="LLVM compiles for its own machine")
def test_avx_vnni_gets_its_own_encoding():
    changes = {"cpu": "alderlake", "features": "+avx2,+avxvnni", "vector_bytes": 32}
    target = make_target(None, 1)._replace(**changes, registers=16)
    graph = rv.make_graph(quantized)(rv.ones((4, 64)), rv.ones((64, 64), dtype=rv.int8))
    code = bytes(
        assemble(str(ProgramCode(schedule(graph, 1), target, timed=False).module), target).code
    )
    # A prefix of three bytes for the map 0F38, 256 bits and 66, and then vpdpbusd's opcode.
    windows = zip(code, code[1:], code[2:], code[3:], strict=False)
    assert any((a, b & 31, c & 135, d) == (0xC4, 2, 5, 0x50) for a, b, c, d in windows)
