"""Winograd's convolutions, depthwise ones, and images that each reader makes for itself."""

from functools import partial

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import nn
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import Region, walk
from ranvier.core import primitives as p
from tests.backends.native.random_graphs import SHAPES, assert_same_bits, run, shaped_like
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


@pytest.mark.parametrize("shape", [(0, 4, 4, 16), (2, 2, 4, 16)])
def test_a_constant_kernel_takes_an_image_with_no_output(shape):
    geometry, kernel = geometry_of(shape[1:3], 0), rv.asarray(normal(3, 3, 16, 16))
    bound = rv.jit(lambda x: p.conv(x, kernel, geometry=geometry), backend="native")
    assert bound(np.zeros(shape, np.float32)).shape == (shape[0], shape[1] - 2, 2, 16)


def test_the_phases_of_a_stride_have_the_same_bits_with_a_constant_kernel():
    image, kernel = normal(1, 2, 2, 64), rv.asarray(normal(6, 6, 64, 64))
    spread = partial(rv.conv_transpose, strides=2)
    bound = rv.jit(lambda x: spread(x, kernel), backend="native")
    free = rv.jit(spread, backend="native")
    assert np.asarray(bound(image)).tobytes() == np.asarray(free(image, kernel)).tobytes()


def passes_over(image, graph):
    """The kernels of `graph` with no product that write as many elements as `image` has."""
    body = walk(schedule(graph, 1).body)
    kernels = [k for each in body for k in (each.stages if isinstance(each, Region) else [each])]
    return [k for k in kernels if isinstance(k, Kernel) and not k.is_dot and k.size >= image.size]


def assert_fusing_moves_no_bit(graph, arguments):
    arguments = list(map(rv.asarray, arguments))
    fused = run(graph, arguments, shaped_like(SHAPES[2], 3))
    for actual, expected in zip(fused, run(graph, arguments, TARGETS[0], False), strict=True):
        assert_same_bits(actual, expected, "fused")


@pytest.mark.parametrize(("window", "groups", "channels"), [(3, 1, 17), (3, 17, 1), (2, 1, 17)])
def test_a_layer_writes_straight_into_the_padded_image_of_the_next(window, groups, channels):
    def layers(x, kernel, bias):
        hidden = nn.activations.relu(rv.conv(x, kernel, groups=groups) + bias)
        return rv.conv(hidden, kernel, padding=((1, 1), (2, 2)), groups=groups)

    size = 15 + window
    arguments = normal(1, size, size, 17), normal(window, window, channels, 17), normal(17)
    graph = rv.make_graph(layers)(*arguments)
    assert not passes_over(np.empty((16, 16, 17)), graph)
    assert_fusing_moves_no_bit(graph, arguments)


def test_tiles_read_a_padded_argument_where_it_lies():
    geometry = p.Geometry((5, 1), (3, 3), (1, 1), ((0, 3), (2, 1)), (2, 1), 1)
    arguments = operands(normal, 9, geometry, 33, 17)
    arguments[0][0, 0, 0, 0], arguments[0][1, -1, 0, 1] = np.nan, np.inf
    graph = rv.make_graph(partial(three_views, geometry))(*arguments)
    assert not passes_over(
        arguments[0], rv.make_graph(partial(p.conv, geometry=geometry))(*arguments[:2])
    )
    assert_fusing_moves_no_bit(graph, arguments)


def test_padding_of_another_kind_is_not_taken_for_a_border_of_zeros():
    def padded(x, kernel):
        rim, none = (1, 1, 0), (0, 0, 0)
        ways = [
            ((none, rim, rim, none), 1),
            ((rim, rim, rim, none), 0),
            ((none, (1, 0, 1), rim, none), 0),
        ]
        return [rv.conv(p.pad(x, widths=widths, value=value), kernel) for widths, value in ways]

    arguments = normal(1, 2, 2, 16), normal(3, 3, 16, 16)
    assert_fusing_moves_no_bit(rv.make_graph(padded)(*arguments), arguments)


def test_a_concatenation_is_made_inside_its_padding():
    def joined(a, b):
        return rv.pad(rv.concat([a + 1, b * 2], axis=-1), ((0, 0), (1, 2), (1, 1), (0, 1)))

    arguments = normal(2, 16, 16, 5), normal(2, 16, 16, 4)
    graph = rv.make_graph(joined)(*arguments)
    assert not passes_over(np.empty((2, 16, 16, 9)), graph)
    assert_fusing_moves_no_bit(graph, arguments)


def test_tiles_keep_their_bits_whatever_reads_them():
    def readers(x, kernel):
        y = rv.conv(x, kernel, dilation=(2, 1), groups=2)
        rows = rv.reshape(y, (-1, 12))
        return [
            y * rv.arange(4.0)[:, None, None],
            rv.permute_dims(y, (0, 2, 1, 3)) > 0,
            rv.permute_dims(y, (0, 3, 1, 2)) + 1,
            y + rv.flip(y, axis=1),
            rows * rows[0],
        ]

    arguments = normal(2, 8, 8, 32), normal(3, 3, 16, 36)
    assert_fusing_moves_no_bit(rv.make_graph(readers)(*arguments), arguments)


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
