"""Products of bfloat16: one definition, by FMAs and by `vdpbf16ps` or a model of it."""

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native import cpu, pairs_check, target
from ranvier.backends.native.compiler import compile_graph, explain
from ranvier.backends.native.target import make_target
from tests.backends.native.random_graphs import (
    SHAPES,
    assert_same_bits,
    run,
    run_packed,
    shaped_like,
)
from tests.backends.native.random_products import in_words, without_tiny

ON_X86 = pytest.mark.skipif(not make_target(None, 1).is_x86, reason="LLVM compiles for its own CPU")


@pytest.fixture(params=[False, True], ids=["fma", "words"])
def either_way(request):
    with in_words(request.param):
        yield


def defined(a, b):
    """The definition, in NumPy. A product of two bfloat16 is exact in float32."""
    a, b = (without_tiny(x).astype(np.float32) for x in (a, b))
    total, depth = np.float32(0), a.shape[-1]
    for first in range(0, depth, 384):
        chain = np.float32(0)
        for term in sorted(range(first, min(first + 384, depth)), key=lambda term: term ^ 1):
            chain = chain + a[..., term, None] * b[..., None, term, :]
        total = total + chain
    return total.astype(rv.bfloat16)


def factors(shape, columns):
    """Factors whose sums cancel, so that their order shows even when rounded to bfloat16."""
    random, depth = np.random.default_rng(0), shape[-1]
    a, b = random.normal(size=shape), random.normal(size=(*shape[:-2], depth, columns))
    a[..., 0], a[..., -1], b[..., -1, :] = 2.0**20, -(2.0**20), b[..., 0, :]
    return a.astype(rv.bfloat16), b.astype(rv.bfloat16)


def compiled(fn, *arrays, runner=run, shape=SHAPES[0]):
    arguments = [*map(rv.asarray, arrays)]
    return runner(rv.make_graph(fn)(*arguments), arguments, shaped_like(shape, 3))


@pytest.mark.parametrize(
    ("shape", "columns", "registers"),
    [
        ((13, 771), 70, SHAPES[1]),  # A short tile, strip, block and pair.
        ((3, 1300), 5, SHAPES[2]),  # Threads share the blocks.
        ((2, 7, 10), 2, SHAPES[0]),  # Vectors too narrow for the instruction.
        ((9, 1, 22), 1, SHAPES[0]),  # Rows in pairs, with one left over.
        ((20, 386), 1, SHAPES[0]),
    ],
)
def test_every_layout_gives_the_defined_bits(either_way, shape, columns, registers):
    a, b = factors(shape, columns)
    expected = defined(a, b)
    assert (expected != defined(a[..., ::-1], b[..., ::-1, :])).any()
    for found in compiled(
        lambda a, b, at, bt: [a @ b, a @ bt.mT, at.mT @ b], a, b, a.mT, b.mT, shape=registers
    ):
        assert_same_bits(found, expected, "product")


@pytest.mark.parametrize("rows", [1, 25])
def test_a_packed_weight_gives_the_defined_bits(either_way, rows):
    a, b = factors((rows, 401), 192)
    (found,) = compiled(
        lambda a, b: a.astype(b.dtype) @ b, a.astype(np.float32), b, runner=run_packed
    )
    assert_same_bits(found, defined(a, b), "product")


def test_both_gradients_are_such_products(either_way):
    x, weight = factors((6, 10), 4)
    cotangent = factors((6, 4), 1)[0]
    of_x, of_weight = compiled(lambda x, w, g: rv.vjp(rv.matmul, x, w)[1](g), x, weight, cotangent)
    assert_same_bits(of_x, defined(cotangent, weight.T), "input")
    assert_same_bits(of_weight, defined(x.T, cotangent), "weight")


def test_zeros_at_the_end_change_nothing(either_way):
    a, b = factors((3, 383), 4)

    def padded(a, b):
        return [rv.pad(a, ((0, 0), (0, n))) @ rv.pad(b, ((0, n), (0, 0))) for n in (1, 2, 918)]

    for found in compiled(padded, a, b):
        assert_same_bits(found, defined(a, b), "product")


def test_tiny_factors_are_zero_so_that_no_sum_is_subnormal(either_way):
    least, next_up = 2.0**-56, 2.0**-56 * (1 + 2.0**-7)
    a = np.array([[least * (1 - 2.0**-8), 0, 0, 0], [0, next_up, -least, -(2.0**-56)]])
    b = np.array([[2.0**60], [next_up], [least * (1 + 2.0**-6)], [0]])
    (found,) = compiled(rv.matmul, a.astype(rv.bfloat16), b.astype(rv.bfloat16))
    assert found.astype(float).tolist() == [[0], [2.0**-126]]


def test_with_the_instruction_no_factor_is_kept_wide():
    x = rv.ones((64, 64), dtype=rv.bfloat16)
    with in_words():
        text = explain(rv.make_graph(lambda x, w: (x @ w) @ w.T)(x, x), make_target(None, 1))
    stored = [line.strip().split("[")[0] for line in text.splitlines()[1:]]
    # The one wide buffer holds the weight's rows in pairs.
    assert text.count("word_dot[32]") == 2 and stored.count("float32") == 1


@ON_X86
@pytest.mark.parametrize("name", ["znver4", "sapphirerapids"])
def test_code_for_a_cpu_with_the_instruction_has_it_and_no_fma(name):
    features = "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16"
    chosen = shaped_like(SHAPES[1], 1)._replace(cpu=name, features=features)
    graph = rv.make_graph(rv.matmul)(*map(rv.asarray, factors((6, 64), 64)))
    code = bytes(compile_graph(graph, chosen).code)
    # After a prefix of four bytes for the map 0F38 comes the opcode.
    windows = zip(code, code[1:], code[2:], code[4:], strict=False)
    found = [(c & 7, opcode) for a, b, c, opcode in windows if (a, b & 15) == (0x62, 2)]
    assert found.count((6, 0x52)) == 24 and (5, 0xB8) not in found


def by_numpy(order, rounds_between=True):
    def add(vectors):
        total = vectors[0].view(np.float32).astype(np.float64)
        for place in order:
            a, b = (vectors[1:] >> 16 * place << 16).view(np.float32).astype(np.float64)
            total = total + a * b
            total = total.astype(np.float32).astype(np.float64) if rounds_between else total
        vectors[0] = total.astype(np.float32).view(np.uint32)

    return add


@ON_X86
@pytest.mark.parametrize(
    ("add", "is_right"),
    [(by_numpy((1, 0)), True), (by_numpy((0, 1)), False), (by_numpy((1, 0), False), False)],
    ids=["defined", "even first", "one rounding"],
)
def test_an_instruction_that_rounds_otherwise_is_not_used(add, is_right, monkeypatch):
    import llvmlite.binding as llvm

    features = {**cpu.host_cpu().features, "avx512bf16": True, "amx-bf16": False}
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(pairs_check, "run_instruction", lambda: add)
    described = cpu.Cpu("x86_64", **cpu._ask_llvm().facts)
    monkeypatch.setattr(target, "host_cpu", lambda: described)
    assert make_target(None, 1).sums_pairs == is_right
    described.features["amx-bf16"] = True
    assert not make_target(None, 1).sums_pairs
