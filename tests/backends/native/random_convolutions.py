"""Random layers of a convolutional network and their gradients, as a part of a random graph.

Their shapes reach Winograd's tiles, the depthwise kernels, the images that readers remake, and the
arguments that are padded in strips.
"""

import contextlib
from unittest import mock

import numpy as np

import ranvier as rv
from ranvier.backends.native.compiler.schedule import strip_shape, strips
from ranvier.backends.numpy import NumpyBackend
from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.spec import Spec
from tests.backends.native import reference_sums


def layers(generator):
    """A few results of a convolution of an image that may be normalised first."""
    choice, like = generator.random.choice, generator.like
    dtype = choice([dtypes.float32] * 6 + [dtypes.bfloat16, dtypes.float64])
    size = choice([1, 2, 3, 8, 13, 32]), choice([1, 4, 7, 16, 34])
    padding = tuple((choice([0, 1, 1, 2]), choice([0, 1, 1])) for _ in size)
    padding = choice([padding, ((1, 1), (1, 1))])
    if choice([True, True, False]):
        inputs, outputs = (choice([16, 16, 17, 32, 48, 70, 96, 130]) for _ in "io")
        window, stride = choice([(3, 1)] * 8 + [(3, 2), (5, 2), (7, 3)])
        groups = choice([1, 1, 1, 2])
    else:
        inputs = outputs = 1
        window, stride, groups = choice([2, 3, 3, 5, 9]), choice([1, 2]), choice([3, 16, 41, 520])
    dilation = choice([(1, 1), tuple(choice([1, 1, 2, 3]) for _ in size)])
    geometry = p.Geometry(size, (window,) * 2, (stride,) * 2, padding, dilation, groups)
    most = max(1, 300_000 // (size[0] * size[1] * groups * max(inputs, outputs)))
    image = like((min(most, choice([1, 2, 3, 8, 12])), *size, groups * inputs), dtype)
    kernel, kept = like((window, window, inputs, groups * outputs), dtype), []
    if choice([True, False]):
        image = image - p.reduce(image, op="add", axes=(0, 1, 2)) * 2.0**-8
        image = rv.where(image <= 0, 0, image * like(image.shape[-1:], dtype))
        kept += [image] * choice([0, 0, 1])
    output = p.conv(image, kernel, geometry=geometry)
    cotangent = choice([output, like(output.shape, dtype)])
    if choice([True, False]):  # As far as the padded image of a next layer.
        hidden = output + like(output.shape[-1:], dtype)
        hidden = rv.where(hidden <= 0, 0, hidden)
        parts = choice([[hidden], [hidden], [hidden, like(output.shape, dtype)]])
        kept += [rv.pad(rv.concat(parts, axis=choice([1, 3])), ((0, 0), *padding, (0, 0)))]
    image_gradient = p.conv_image_grad(cotangent, kernel, geometry=geometry)
    return [
        *kept,
        output + like(output.shape, dtype),
        p.conv_kernel_grad(image, cotangent, geometry=geometry) + kernel,
        rv.where(image <= 0, 0, image_gradient),
    ]


def first_layer(generator):
    """A convolution and its kernel's gradient, of a long argument with one to three axes."""
    choice, fresh = generator.random.choice, generator.fresh
    dtype = choice([dtypes.float32] * 4 + [dtypes.float64])
    size = choice([(700,), (1531,), (37, 18), (64, 23), (90, 1), (29, 5, 6)])
    window, strides, dilation = (
        tuple(choice(each) for _ in size) for each in ([1, 2, 3, 3, 5], [1, 1, 2], [1, 1, 2])
    )
    inputs, outputs, groups = choice([(1, 1, 1), (1, 20, 1), (3, 7, 1), (5, 2, 2), (1, 1, 19)])
    if choice([True, False, False, False]):
        size, window, strides, dilation = (96, 16), (3, 3), (1, 1), (choice([1, 1, 2]), 1)
        inputs, outputs, groups = 16, choice([16, 19]), 1
    reaches = [(taps - 1) * gap for taps, gap in zip(window, dilation, strict=True)]
    padding = tuple(choice([(n, 0), (n // 2, n - n // 2), (1, n + 2)]) for n in reaches)
    geometry = p.Geometry(size, window, strides, padding, dilation, groups)
    image = fresh((choice([1, 2, 5]), *size, groups * inputs), dtype)
    image = image[1:] if len(image) > 2 else image
    kernel = fresh((*window, inputs, groups * outputs), dtype)
    output = p.conv(choice([image, image, rv.flip(image, axis=0)]), kernel, geometry=geometry)
    cotangent = choice([output, fresh(output.shape, dtype)])
    gradient = p.conv_kernel_grad(image, cotangent, geometry=geometry)
    place = p.cast(p.iota(spec=Spec(output.shape, dtypes.int32), axis=1), dtype)
    return [choice([output, output + place, output * cotangent]), *choice([[], [gradient]])]


@contextlib.contextmanager
def with_small_strips(size):
    """Pad every argument in strips that can be, of about `size` bytes."""
    limits = {"_CACHED_BYTES": 0, "_SMALL_EXAMPLE_BYTES": 0, "_MOST_REPEATS": 9}
    with (
        mock.patch.dict(vars(strips), limits),
        mock.patch.dict(vars(strip_shape), _WANTED_BYTES=size, _OVERLAPS=2, _LEAST_STRIPS=1),
    ):
        yield


def error_scale(equation, sizes):
    """What the error of a sum goes with, given the magnitudes of its operands.

    That is the sum of those. But in a convolution by tiles, each pixel of a window meets each tap.
    """

    def run(*operands):
        return NumpyBackend().run(equation.primitive, operands, equation.params, "")[0]

    def every_tap(taps):
        return np.broadcast_to(taps.sum((0, 1)), taps.shape)

    if "geometry" not in equation.params or not _goes_by_tiles(equation):
        return run(*sizes)
    is_kernel = equation.primitive is p.conv_kernel_grad
    return every_tap(run(*sizes)) if is_kernel else run(sizes[0], every_tap(sizes[1]))


def _goes_by_tiles(equation):
    steps = reference_sums.simplified(equation).equations
    return any(each.primitive.name.startswith("winograd") for each in steps)
