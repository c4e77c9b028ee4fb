"""Two references for a sum: its true value, and what the order in the manual makes of it.

NumPy's own sum is neither. It adds term by term along all axes but the last, and so does BLAS.

The true value serves almost always. But in a long sum of equal terms every rounding leans the same
way, and a chain of 384 can then be 64 eps out. Such a result must have the very bits of that order.
"""

import itertools
import math
from unittest import mock

import numpy as np

from ranvier.backends.native.compiler.schedule.simplify import simplify
from ranvier.backends.numpy import KERNELS
from ranvier.core.graph import Graph, Var

PRODUCTS = {"dot", "conv", "conv_image_grad", "conv_kernel_grad"}
LONGEST_CHAIN = 384


def true_value(equation, operands):
    """A real sum or product in the widest type that NumPy has for it, or None for anything else."""
    name, params = equation.primitive.name, equation.params
    kernel = KERNELS[name]
    if name == "quantized_product":  # Its operand is rounded to bytes in float32.

        def wide_conv(x, weight, *, geometry):
            return KERNELS["conv"](x.astype(np.float64), weight, geometry=geometry)

        with mock.patch.dict(kernel.__globals__, conv=wide_conv):
            return kernel(*operands, **params)
    if name not in PRODUCTS and (name, params.get("op")) != ("reduce", "add"):
        return None
    if name in ("reduce", "dot") and operands[0].dtype == np.float64:
        longest = [x.astype(np.longdouble) for x in operands]
        return np.matmul(*longest) if name == "dot" else longest[0].sum(params["axes"])
    return kernel(*[x.astype(np.float64) for x in operands], **params)


def simplified(equation):
    """The graph that the compiler makes of `equation` alone."""
    inputs = tuple(Var(var.spec) for var in equation.inputs)
    return simplify(Graph(inputs, [equation._replace(inputs=inputs)], equation.outputs))


def in_stated_order(equation, operands):
    """The result that docs/determinism.md defines, or None where it goes by Winograd's tiles.

    The compiler says only which convolutions and products make up an image's gradient.
    """
    graph = simplified(equation)
    values, kernels = dict(zip(graph.inputs, operands, strict=True)), KERNELS | _ORDERED
    for primitive, sources, (result,), params, _ in graph.equations:
        if primitive.name not in kernels:
            return None
        values[result] = kernels[primitive.name](*[values[var] for var in sources], **params)
    return values[graph.outputs[0]]


def _reduce(x, *, op, axes, first=False):
    assert op == "add"
    for axis in reversed(axes):
        x = _sum(np.moveaxis(x, axis, 0), 16 if axis == x.ndim - 1 else 1)
    return x


def _sum(x, lanes):
    """Along the first axis, in blocks of 128 terms for each lane."""
    block = 128 * lanes
    if len(x) > block:
        return _sum(
            np.stack([_sum(x[n : n + block], lanes) for n in range(0, len(x), block)]), lanes
        )
    partial = np.zeros((lanes, *x.shape[1:]), x.dtype)
    for start in range(0, len(x), lanes):
        partial[: len(x) - start] += x[start : start + lanes]
    while half := len(partial) // 2:
        partial = partial[:half] + partial[half:]
    return partial[0]


def _dot(a, b):
    return _contract(a.shape[-1:], lambda k: (a[..., :, k, None], b[..., None, k, :]))


def _windows(image, geometry):
    """An unpadded image as `(batch, *positions, group, channel, *window)`."""
    axes = tuple(range(1, image.ndim - 1))
    reach = [(n - 1) * gap + 1 for n, gap in zip(geometry.window, geometry.dilation, strict=True)]
    grouped = image.reshape(*image.shape[:-1], geometry.groups, -1)
    windows = np.lib.stride_tricks.sliding_window_view(grouped, reach, axes)
    steps = [1, *geometry.strides, 1, 1, *geometry.dilation]
    return windows[tuple(slice(None, None, step) for step in steps)]


def _conv(image, kernel, *, geometry):
    windows = _windows(image, geometry)

    def factors(*index):
        *tap, channel = index
        return windows[..., channel, *tap, None], kernel[index].reshape(geometry.groups, -1)

    output = _contract(kernel.shape[:-1], factors)
    return output.reshape(*output.shape[:-2], -1)


def _conv_kernel_grad(image, output, *, geometry):
    windows = _windows(image, geometry)

    def factors(*place):
        pixels = np.moveaxis(windows[place], (0, 1), (-1, -2))
        return pixels[..., None], output[place].reshape(geometry.groups, -1)

    kernel = _contract(output.shape[:-1], factors)
    return kernel.reshape(*kernel.shape[:-2], -1)


def _contract(shape, factors):
    """The sum of the products of `factors(*index)`, in blocks of as many whole rows as fit."""
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= LONGEST_CHAIN)
    rows, total = LONGEST_CHAIN // math.prod(shape[axis + 1 :]), 0
    for _, block in itertools.groupby(np.ndindex(shape), lambda i: (*i[:axis], i[axis] // rows)):
        chain = 0
        for index in block:
            chain = _fma(*factors(*index), chain)
        total = total + chain
    return total


def _fma(a, b, c):
    """`a * b + c` with one rounding, unless a part overflows or underflows."""
    product = a * b
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    lost = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    high, low = _two_sum(c, product)
    # The small parts are rounded to odd, so that the last rounding cannot see a false tie.
    rest, error = _two_sum(low, lost)
    is_even = rest.view(f"u{rest.itemsize}") & 1 == 0
    odd = np.nextafter(rest, np.copysign(np.inf, error))
    return high + np.where(is_even & (error != 0), odd, rest)


def _halves(x):
    scaled = x * (2.0 ** (np.finfo(x.dtype).nmant // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _two_sum(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


_ORDERED = {"reduce": _reduce, "dot": _dot, "conv": _conv, "conv_kernel_grad": _conv_kernel_grad}
