"""Products of bfloat16 and wide softmaxes for the random graphs, and a model of `vdpbf16ps`."""

import contextlib
from unittest import mock

import numpy as np

import ranvier as rv
from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit import terms, tiling
from ranvier.backends.native.target import Target
from ranvier.core import primitives as p
from ranvier.core.dtypes import bfloat16, float32, uint32


def modelled_vdpbf16ps(total, a, b):
    """Intel's pseudocode: each lane adds its odd product and then its even one, with one rounding
    each. Subnormal inputs are read as zero, and subnormal results are flushed."""

    def flushed(x):
        return ir.select(abs(x) < 2.0**-126, ir.copysign(0, x), x)

    def element(words, place):
        return flushed(ir.bitcast(ir.bitcast(words, uint32) >> 16 * place << 16, float32))

    for place in (1, 0):
        total = flushed(ir.fma(element(a, place), element(b, place), flushed(total)))
    return total


@contextlib.contextmanager
def in_words(is_wanted=True):
    """Compile for a CPU with `vdpbf16ps`, for which the model stands in, or for one without it."""
    with (
        mock.patch.object(Target, "sums_pairs", is_wanted),
        mock.patch.object(terms, "vdpbf16ps", modelled_vdpbf16ps),
    ):
        yield


def with_small_caches():
    """Give small products several stacks and bands, and have them pack both factors."""
    sizes = {"_SUMS_BYTES": 4 << 10, "_BAND_BYTES": 9 << 10, "_SCALARS_BYTES": 20 << 10}
    return mock.patch.multiple(tiling, **sizes, _FAR_BYTES=64, _COLUMNS_TO_PACK_FAR=8)


def without_tiny(x):
    """A factor of bfloat16 as a product reads it."""
    return np.where(np.abs(x.astype(np.float32)) < 2.0**-56, np.zeros_like(x), x)


def layer(generator):
    """A dense layer, a softmax of its results, and the products of both of its gradients."""
    choice, dtype = generator.random.choice, generator.random.choice([bfloat16] * 3 + [float32])
    rows, depth = choice([1, 2, 7, 16, 50, 96, 386]), choice([1, 2, 9, 64, 77, 384, 386, 771, 1300])
    columns = choice([1, 2, 5, 16, 67, 128, 192, 331])

    def matrix(shape, dtype):
        is_transposed = choice([False, True])
        stored = generator.fresh(shape[::-1] if is_transposed else shape, dtype)
        return p.matrix_transpose(stored) if is_transposed else stored

    x, weight = p.cast(matrix((rows, depth), float32), dtype), matrix((depth, columns), dtype)
    y = p.cast(p.dot(x, weight), float32)
    powers = rv.exp(y - rv.max(y, axis=-1, keepdims=True))
    gradient = p.cast(powers / rv.sum(powers, axis=-1, keepdims=True), dtype)
    of_x = p.dot(gradient, p.matrix_transpose(weight))
    return [of_x, p.dot(p.matrix_transpose(x), gradient), *[y] * choice([0, 1])]
