"""Winograd's convolutions, depthwise ones, and images that each reader makes for itself."""

from functools import partial

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import nn
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.compiler.schedule.program import Region
from ranvier.core import primitives as p
from tests.backends.native.random_graphs import SHAPES, shaped_like
from tests.backends.native.targets import TARGETS, compiled_for

F = nn.functional


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def three_views(geometry, image, kernel, output):
    return [
        p.conv(image, kernel, geometry=geometry),
        p.conv_image_grad(output, kernel, geometry=geometry),
        p.conv_kernel_grad(image, output, geometry=geometry),
    ]


def operands(make, batch, geometry, inputs, outputs):
    groups = geometry.groups
    return (
        make(batch, *geometry.size, groups * inputs),
        make(*geometry.window, inputs, groups * outputs),
        make(batch, *geometry.positions, groups * outputs),
    )


def geometry_of(size, padding=1, dilation=(1, 1), groups=1, window=3, stride=1):
    widths = ((padding, padding),) * 2
    return p.Geometry(size, (window, window), (stride, stride), widths, dilation, groups)


CASES = {
    "paired rows": (4, geometry_of((16, 32)), 16, 16),
    "short pieces": (3, geometry_of((11, 13), 0), 77, 70),
    "panels, parts of an image": (1, geometry_of((64, 32)), 17, 96),
    "dilated groups": (2, geometry_of((9, 7), 3, (2, 1), 2), 16, 19),
    "one pixel": (1, geometry_of((1, 1)), 32, 16),
    "phases of a stride": (2, geometry_of((9, 12), 2, window=5, stride=2), 48, 16),
    "depthwise": (3, geometry_of((13, 29), groups=35), 1, 1),
    "depthwise in bands": (2, geometry_of((7, 9), 2, groups=530, window=5, stride=2), 1, 1),
}


@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)))
def test_whole_numbers_come_out_exactly(number, name):
    arguments = operands(lambda *shape: np.round(2 * normal(*shape)), *CASES[name])
    views = partial(three_views, CASES[name][1])
    found = compiled_for(shaped_like(SHAPES[number % 3], 3), views, *arguments)(*arguments)
    for actual, expected in zip(found, rv.jit(views, backend="numpy")(*arguments), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_tiles_have_the_same_bits_everywhere_and_the_stated_error():
    geometry = geometry_of((12, 12))
    arguments, views = operands(normal, 2, geometry, 80, 16), partial(three_views, geometry)
    assert rv.jit(views, backend="native").explain(*arguments).count("16 x dot") == 3
    first, second = (compiled_for(t, views, *arguments)(*arguments) for t in TARGETS[::3])
    exact = rv.jit(views, backend="numpy")(*[x.astype(np.float64) for x in arguments])
    for one, other, expected in zip(first, second, map(np.asarray, exact), strict=True):
        assert one.tobytes() == other.tobytes()
        assert (one - expected).std() < 3e-7 * expected.std()


@pytest.mark.parametrize("convolve", [rv.conv, rv.conv_transpose])
def test_padding_and_company_change_no_bit_of_a_tile(convolve):
    batch, kernel = normal(3, 10, 9, 16), normal(3, 3, 16, 16)
    batch[1, 5:], batch[1, :, 4:] = 0, 0
    apply = rv.jit(lambda x: convolve(x, kernel, padding=1), backend="native")
    alone, in_company = np.asarray(apply(batch[1:2, :5, :4])), np.asarray(apply(batch))
    assert alone.tobytes() == in_company[1:2, :5, :4].tobytes()


def test_an_output_depends_on_its_own_window_alone():
    image, kernel = normal(1, 12, 12, 16), normal(3, 3, 16, 16)
    image[0, 7:10, 6:9] = 0
    apply = rv.jit(rv.conv, backend="native")
    clean = np.asarray(apply(image, kernel))[0]
    assert clean[7, 6].tobytes() == bytes(64)
    image[0, 3, 4, 5], image[0, 4, 9, 0] = np.nan, np.inf
    spoilt, reached = np.asarray(apply(image, kernel))[0], np.zeros((10, 10), bool)
    reached[1:4, 2:5] = reached[2:5, 7:10] = True
    assert not np.isfinite(spoilt[reached]).any()
    np.testing.assert_array_equal(spoilt[~reached], clean[~reached])


@pytest.mark.parametrize("dtype", [rv.float32, rv.bfloat16])
def test_a_constant_kernel_is_transformed_once_with_the_same_bits(dtype):
    image, kernel = (rv.astype(x, dtype) for x in (normal(1, 6, 6, 16), normal(3, 3, 16, 128)))
    bound = rv.jit(lambda x: rv.conv(x, kernel), backend="native")
    free = rv.jit(rv.conv, backend="native")
    assert "mul" in free.explain(image, kernel) and "mul" not in bound.explain(image)
    assert np.asarray(bound(image)).tobytes() == np.asarray(free(image, kernel)).tobytes()


def test_a_decoder_keeps_its_steps_in_their_places_in_the_tiles():
    model = nn.Input("x") >> nn.Conv(16, 3, padding=((4, 0), (1, 1)), dilation=(2, 1))
    x = normal(2, 9, 3, 16)
    with rv.use_backend("native"):
        weights = model.init(x)
        whole, decoder = np.asarray(model.predict(weights, x)), nn.Decoder(model, weights)
        _, state = decoder.prefill([x[0, :2], x[1, :5]])
        for step in range(4):
            places = [0, 1], [2 + step, 5 + step]
            output, state = decoder.step(x[places], state)
            np.testing.assert_array_equal(output, whole[places])


def test_batch_norm_keeps_only_its_input_for_the_gradient():
    def loss(x, scale, kernel):
        y = F.batch_norm(x, *F.batch_statistics(x), scale)
        return rv.sum(rv.conv(nn.activations.relu(y), kernel, padding=1)[..., 0] ** 2)

    arguments = normal(32, 32, 32, 8) + 100, normal(8), normal(3, 3, 8, 1)
    gradient = rv.jit(rv.grad(loss, (1, 2)), backend="native")
    arena = gradient.explain(*arguments).split("arena of ")[1].split()[0]
    assert int(arena.replace(",", "")) < 1.5 * arguments[0].nbytes
    x, scale, kernel = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arguments)
    y = torch.nn.functional.batch_norm(x.permute(0, 3, 1, 2), None, None, scale, training=True)
    torch.conv2d(
        y.relu(), kernel.permute(3, 2, 0, 1).clone(memory_format=torch.contiguous_format), padding=1
    ).square().sum().backward()
    for found, expected in zip(gradient(*arguments), (scale.grad, kernel.grad), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * float(expected.abs().max()))


def test_a_chunk_goes_through_both_gradients_and_fetches_for_the_next():
    def loss(x, kernel):
        y = rv.conv(x, kernel, padding=1)
        return rv.sum(rv.square(F.batch_norm(y, *F.batch_statistics(y))) * x)

    arguments = np.zeros((32, 32, 32, 16), np.float32), normal(3, 3, 16, 16)
    program = schedule(rv.make_graph(rv.grad(loss, (0, 1)))(*arguments), 2)
    regions = [each.stages for each in program.body if isinstance(each, Region)]
    tiled = [[kernel for kernel in stages if "16 x dot" in str(kernel)] for stages in regions]
    assert [len(kernels) for kernels in tiled if kernels] == [1, 2]
    assert all(kernel.steps[-1].op == "prefetch" for kernels in tiled for kernel in kernels)


def test_batch_statistics_have_the_second_derivatives_of_their_definition():
    x, direction = (normal(3, 4, 5, 2 + n)[..., :2].astype(np.float64) for n in range(2))

    def curvature(statistics):
        gradient = rv.grad(lambda x: rv.sum(rv.sin(rv.multiply(*statistics(x)))))
        return rv.grad(lambda x: rv.sum(gradient(x) * direction))(x)

    with rv.use_backend("numpy"):
        plain = curvature(lambda x: (rv.mean(x, (0, 1, 2)), rv.var(x, axis=(0, 1, 2))))
        np.testing.assert_allclose(curvature(F.batch_statistics), plain, atol=1e-14)
