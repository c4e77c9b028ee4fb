"""Convolutions that pad a large argument a strip at a time."""

from functools import partial

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler import compile_graph
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.runtime.executable import NativeExecutable
from ranvier.core import primitives as p
from tests.backends.native import paths_reached
from tests.backends.native.compiler.test_convolutions import normal, operands
from tests.backends.native.random_convolutions import with_small_strips
from tests.backends.native.random_graphs import (
    SHAPES,
    assert_same_bits,
    run,
    run_in_place,
    shaped_like,
)
from tests.backends.native.targets import TARGETS
from tests.backends.native.test_guards import fenced


def same_size(size, window, stride=1, dilation=1, groups=1):
    rank, reach = len(size), (window - 1) * dilation
    padding = ((reach // 2, reach - reach // 2),) * rank
    return p.Geometry(size, (window,) * rank, (stride,) * rank, padding, (dilation,) * rank, groups)


def both(geometry, image, kernel, output):
    return [
        p.conv(image, kernel, geometry=geometry),
        p.conv_kernel_grad(image, output, geometry=geometry),
    ]


def zeros(*shape):
    return np.zeros(shape, np.float32)


def has_strips(graph, overwrites=()):
    return "padding in strips" in paths_reached.paths_of(schedule(graph, 2, overwrites=overwrites))


LARGE = {
    "first layer": (1, same_size((640, 640), 7, 2), 3, 16),
    "one channel": (2, same_size((901, 901), 3), 1, 8),
    "stride": (1, same_size((160, 160), 3, 2), 64, 32),
    "dilation": (1, same_size((512, 128), 3, dilation=6), 16, 8),
    "depthwise": (3, same_size((112, 112), 3, 2, groups=96), 1, 1),
    "one axis": (1, same_size((32000,), 5), 32, 16),
    "three axes": (1, same_size((128, 32, 32), 3), 8, 2),
    "Winograd with few channels": (1, same_size((256, 256), 3), 16, 16),
}


@pytest.mark.parametrize("threads", [1, 2, 16])
@pytest.mark.parametrize("name", LARGE)
def test_a_large_argument_is_not_copied(name, threads):
    arguments = operands(zeros, *LARGE[name])
    program = schedule(rv.make_graph(partial(both, LARGE[name][1]))(*arguments), threads)
    assert "copy" not in str(program)
    assert program.arena_size < arguments[0].nbytes


def test_small_examples_are_padded_a_chunk_at_a_time():
    geometry = same_size((32, 32), 3, groups=64)
    arguments = operands(zeros, 32, geometry, 1, 1)
    program = schedule(rv.make_graph(partial(both, geometry))(*arguments), 2)
    assert program.arena_size < arguments[0].nbytes / 4 and not program.strip_size


def assert_strips_move_no_bit(fn, arguments, target=TARGETS[1]):
    """The first argument lies against a page that faults, at each of its ends in turn."""
    graph, (image, *others) = rv.make_graph(fn)(*arguments), map(rv.asarray, arguments)
    assert has_strips(graph)
    executable = NativeExecutable(graph, target, compile_graph(graph, target))
    copied = run(graph, [image, *others], TARGETS[0], fused=False)
    for at_end in (0, 1):
        results = executable([fenced(image, at_end), *others], None)
        for actual, expected in zip(results, copied, strict=True):
            assert_same_bits(np.asarray(actual), expected, "in strips")


def test_strips_of_their_real_size_have_the_bits_of_a_copy():
    geometry = same_size((131, 120), 3, groups=70)
    assert_strips_move_no_bit(partial(both, geometry), operands(normal, 1, geometry, 1, 1))


SMALL = [
    (3, same_size((47, 29), 3), 3, 5),
    (1, same_size((3001,), 4), 1, 1),
    (2, same_size((23, 6, 7), 2, groups=2), 2, 3),
    (1, same_size((128, 32), 3), 16, 16),
]


@pytest.mark.parametrize("number", range(len(SMALL)))
def test_the_border_is_multiplied_like_any_pixel(number):
    image, kernel, output = operands(normal, *SMALL[number])
    kernel.flat[0] = output.flat[-1] = np.inf
    with with_small_strips(256):
        target = shaped_like(SHAPES[number % 3], 1 + number)
        assert_strips_move_no_bit(partial(both, SMALL[number][1]), (image, kernel, output), target)


def test_a_loop_takes_strips_from_its_row_of_an_argument():
    def scanned(images, kernel):
        def step(total, image):
            return total + rv.conv(image[1:], kernel, padding=1), None

        return rv.scan(step, rv.zeros((1, 40, 5, 4), rv.float64), images)[0]

    arguments = [normal(*shape).astype(np.float64) for shape in ((3, 2, 40, 5, 2), (3, 3, 2, 4))]
    with with_small_strips(256):
        assert_strips_move_no_bit(scanned, arguments)


def test_an_argument_that_is_overwritten_is_copied_first():
    arguments = normal(1, 40, 5, 2), normal(3, 3, 2, 2)
    graph = rv.make_graph(partial(rv.conv, padding=1))(*arguments)
    with with_small_strips(256):
        assert has_strips(graph) and not has_strips(graph, ((0, 0),))
        (in_place,) = run_in_place(graph, arguments, TARGETS[1], ((0, 0),))
    (expected,) = run(graph, list(map(rv.asarray, arguments)), TARGETS[0], fused=False)
    assert_same_bits(in_place, expected, "in place")


@pytest.mark.parametrize(("value", "gap"), [(1.0, 0), (-0.0, 0), (0.0, 1)])
def test_padding_of_another_kind_is_copied(value, gap):
    def padded(value, gap, x, kernel):
        widths = (0, 0, 0), (1, 1, gap), (0, 0, 0)
        return rv.conv(p.pad(x, widths=widths, value=value), kernel)

    arguments = normal(1, 500, 2), normal(3, 2, 4)
    with with_small_strips(256):
        assert has_strips(rv.make_graph(partial(padded, 0.0, 0))(*arguments))
        assert not has_strips(rv.make_graph(partial(padded, value, gap))(*arguments))
