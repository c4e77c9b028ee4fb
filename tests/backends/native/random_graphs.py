"""Random graphs of every primitive, and the checks made on them.

`python -m tests.backends.native.random_graphs 0 20000` checks that many seeds, and with
`4 6000 20` only those that end in convolutional layers, or with `14 6000 20` in dense ones.
With `0 6000 19` they end in a convolution of a padded argument.

Each graph is checked in two ways. Compiled whole, it must give the same bits as when compiled one
primitive at a time for another CPU and thread count, even if its outputs overwrite its inputs. And
each primitive's result must match what NumPy makes of the very same operands, so that rounding
differences cannot grow along a chain. A sum is held to `reference_sums` instead. Some graphs have a
convolution or a product with a narrow weight, and must keep their bits when that is a constant, and
so is packed. Half of the graphs multiply bfloat16 in words, with a model of the instruction.
"""

import collections
import contextlib
import functools
import gc
import math
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import scipy.linalg

import ranvier as rv
from ranvier.backends.native.compiler import compile_graph
from ranvier.backends.native.compiler.schedule import (
    lower_layout,
    prefetch,
    recompute,
    remake,
    systems,
)
from ranvier.backends.native.compiler.schedule.partition import cost, grid, partition, rows
from ranvier.backends.native.compiler.schedule.regroup import regroup
from ranvier.backends.native.compiler.schedule.simplify import has_kernel
from ranvier.backends.native.panels import with_packing
from ranvier.backends.native.runtime.executable import NativeExecutable
from ranvier.backends.native.target import current_target, make_target
from ranvier.backends.numpy import NumpyBackend
from ranvier.bench.cases import case_for
from ranvier.core import dtypes, hoisting, tracing
from ranvier.core import primitives as p
from ranvier.core.graph import Graph, Roles
from ranvier.core.primitive import PRIMITIVES
from ranvier.core.primitives.elementwise import Elementwise
from ranvier.core.primitives.sliding import window_counts
from tests.backends.native import (
    paths_reached,
    random_convolutions,
    random_products,
    reference_sums,
)

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 64, 67, 131]
LONG = [257, 331, 700, 1300, 2053, 4100]
MOST_ELEMENTS = 300_000
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, 2.5, 1e-40, 6e4, 3e9, -1e19]
ELEMENTWISE = [each for each in PRIMITIVES.values() if isinstance(each, Elementwise)]
LOOPS = {"scan", "while", "cond"}
SOLVERS = {each.name for each in systems.REWRITES}
KERNELLESS = {name for name, each in PRIMITIVES.items() if not has_kernel(each)} - LOOPS
FROM_CASES = sorted(KERNELLESS | SOLVERS)
COMMON = [p.add, p.sub, p.mul, p.max_, p.neg]
SUMS = reference_sums.PRODUCTS | {"reduce", "cumulative", "overlap_add", "scatter"}
SUMS |= {"quantized_product"}
ROUNDED = {"exp", "expm1", "log", "log1p", "log2", "log10", "sigmoid", "cbrt", "pow", "atan2"}
ROUNDED |= {"sin", "cos", "tan", "asin", "acos", "atan", "erf", "erfc", "erfinv"}
ROUNDED |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
# The host's own registers, those of AVX-512, and those of NEON.
SHAPES = [{}, {"vector_bytes": 64, "registers": 32}, {"vector_bytes": 16, "registers": 32}]
THREADS = [2, 3, 2, 16, 3, 2, 64]


@contextlib.contextmanager
def eagerly_cut():
    """Make sharing seem free and packing dear, so that small kernels get grids and share panels."""
    with (
        mock.patch.dict(partition.__globals__, LEAST_CYCLES=8),
        mock.patch.multiple(rows, LEAST_CYCLES=8, _CACHED_BYTES=512, _DOT_ROWS=2),
        mock.patch.multiple(rows, _ROWS_TO_DIVIDE=2, _BYTES_TO_DIVIDE=1024),
        mock.patch.multiple(cost, hand_over=lambda *_: 0, CLAIM_CYCLES=0, _CALL_CYCLES=0),
        mock.patch.multiple(cost, _TRANSPOSE_CYCLES=999, _COPY_CYCLES=999, _FAR_ELEMENTS=8),
        mock.patch.object(grid, "_best_chunk", grid._best_chunk.__wrapped__),
    ):
        yield


_AVX2_SHAPE = {"vector_bytes": 32, "registers": 16}
NARROW = [dtypes.bfloat16, dtypes.float16, dtypes.int8]


def other_cpu():
    """A CPU with narrower vectors than the host's, which the host can stand in for."""
    host = make_target(None, 1)
    return "generic" if not host.is_x86 else "haswell" if host.vector_bytes > 32 else "x86-64"


def shaped_like(shape, threads):
    """The host, with tiles and vectors laid out for another CPU's registers. LLVM fits them in."""
    return make_target(None, threads)._replace(**shape)


def narrow_targets(threads):
    """Each width of vector, with the host's instructions for bytes and halves and without them."""
    targets = [shaped_like(shape, threads) for shape in (SHAPES[1], SHAPES[2], _AVX2_SHAPE)]
    lacking = ("avx512vnni", "avxvnni", "dotprod", "f16c")
    plain = ",".join(x for x in targets[0].features.split(",") if x[1:] not in lacking)
    return targets + [target._replace(features=plain) for target in targets]


class Generator:
    """Applies random primitives to a pool of traced values."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.pool = []
        self.depth = 0
        # Small integers make every sum exact, so that a missed term cannot hide in rounding.
        self.style = self.random.choice(["whole", "normal", "normal", "special"])

    def shape(self, rank=None):
        rank = self.random.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]) if rank is None else rank
        while True:
            shape = tuple(self.size() for _ in range(rank))
            if math.prod(shape) <= MOST_ELEMENTS // 3:
                return shape

    def size(self):
        chance = self.random.random()
        return 0 if chance < 0.02 else self.random.choice(LONG if chance < 0.1 else SIZES)

    def dtype(self, kinds="biufc"):
        if "f" in kinds and self.random.random() < 0.5:
            return dtypes.float32
        return self.random.choice([d for d in dtypes.ALL if dtypes.KINDS[d] in kinds])

    def fresh(self, shape, dtype):
        kind = dtypes.KINDS[dtype]
        if kind in "iu" and self.style == "special":
            info = np.iinfo(dtype)
            choices = np.array([info.min, info.max, 0, 1, 7, 64, max(info.min, -1)], dtype)
            values = self.numbers.choice(choices, shape)
        elif kind in "biu" or self.style == "whole":
            values = self.numbers.integers(
                0 if kind in "bu" else -3, 2 if kind == "b" else 4, shape
            )
        else:
            values = self.numbers.normal(size=shape) * 2
            if self.style == "special":
                chosen = self.numbers.random(shape) < 0.2
                values = np.where(chosen, self.numbers.choice(SPECIAL, shape), values)
        with np.errstate(all="ignore"):
            return rv.asarray(np.asarray(values).astype(dtype))

    def pick(self, kinds="biufc", rank=0):
        """A recent value of one of `kinds`, with at least `rank` axes."""
        fitting = [x for x in self.pool[-5:] if x.ndim >= rank]
        if not fitting or self.random.random() < 0.1:
            shape = self.shape()
            return self.fresh(shape if len(shape) >= rank else self.shape(rank), self.dtype(kinds))
        x = self.random.choice(fitting[-2:] + fitting)
        return x if dtypes.KINDS[x.dtype] in kinds else p.cast(x, self.dtype(kinds))

    def like(self, shape, dtype):
        """A value of this type: from the pool, broadcast, transposed or new."""
        same = [x for x in self.pool if x.size == math.prod(shape) and x.ndim]
        chance = self.random.random()
        if same and chance < 0.5:
            return p.cast(p.reshape_to(self.random.choice(same), shape), dtype)
        if chance < 0.7:
            small = tuple(self.random.choice([1, size]) for size in shape)
            return p.broadcast_to(self.fresh(small, dtype), shape)
        if chance < 0.85 and len(shape) > 1:
            return p.matrix_transpose(self.fresh((*shape[:-2], shape[-1], shape[-2]), dtype))
        return self.fresh(shape, dtype)

    def axes(self, x):
        return tuple(axis for axis in range(x.ndim) if self.random.random() < 0.5)

    def grow(self, count):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        moves += [self.do_elementwise] * 8 + [self.do_dot, self.do_reduce] * 2
        for _ in range(count):
            results = self.random.choice(moves)()
            results = results if isinstance(results, list) else [results]
            self.pool += [x for x in results if x is not None and x.size <= MOST_ELEMENTS]

    def do_elementwise(self, primitive=None):
        primitive = primitive or self.random.choice(self.random.choice([COMMON, ELEMENTWISE]))
        x = self.pick(primitive.kinds)
        x = p.cast(x, dtypes.uint64) if primitive is p.threefry else x
        return primitive(x, *[self.like(x.shape, x.dtype) for _ in range(primitive.arity - 1)])

    def do_select(self):
        x = self.pick()
        return p.select(self.like(x.shape, dtypes.bool_), x, self.like(x.shape, x.dtype))

    def do_convert(self):
        return p.convert(self.pick(), dtype=self.dtype())

    def do_bitcast(self):
        # From integers only: a NaN's bits are unspecified.
        x = self.pick("iu")
        fitting = [d for d in dtypes.ALL if dtypes.KINDS[d] in "iuf"]
        return p.bitcast(
            x, dtype=self.random.choice([d for d in fitting if d.itemsize == x.dtype.itemsize])
        )

    def do_constant(self):
        spec = self.pick(rank=1).spec
        if dtypes.is_integer(spec.dtype):
            return p.iota(spec=spec, axis=self.random.randrange(spec.ndim))
        return p.filled(self.random.choice([0, 1, 2]), spec)

    def do_broadcast(self):
        x = self.pick()
        shape = (self.random.choice(SIZES[:9]), *[n if n != 1 else 3 for n in x.shape])
        is_modest = x.ndim < 5 and math.prod(shape) <= 100 * MOST_ELEMENTS
        return p.broadcast(x, shape=shape) if is_modest else None

    def do_reshape(self):
        x, shape = self.pick(), []
        left = x.size
        for _ in range(self.random.randrange(3)):
            shape.append(self.random.choice([n for n in range(1, 40) if left % n == 0]))
            left //= shape[-1]
        return p.reshape(x, shape=(*shape, left))

    def do_permute(self):
        x = self.pick(rank=2)
        return p.permute(x, axes=tuple(self.random.sample(range(x.ndim), x.ndim)))

    def do_slice(self):
        x, parts = self.pick(rank=1), []
        for size in x.shape:
            step = self.random.choice([1, 1, 1, 2, 3, 5, -1, -2])
            chosen = range(size)[self.random.choice([0, 0, 1]) :][::step]
            parts.append((chosen.start if chosen else 0, step, len(chosen)))
        start, step, shape = zip(*parts, strict=True)
        return p.slice_(x, start=start, step=step, shape=shape)

    def do_pad(self):
        x = self.pick(rank=1)
        widths = tuple(tuple(self.random.choice([0, 0, 0, 1, 2]) for _ in "abc") for _ in x.shape)
        return p.pad(x, widths=widths, value=self.random.choice([0, 1])) if x.size < 9999 else None

    def do_concatenate(self):
        x = self.pick(rank=1)
        parts = [x, self.like(x.shape, x.dtype), x][: self.random.randint(1, 3)]
        return p.concatenate(*parts, axis=self.random.randrange(x.ndim))

    def do_split(self):
        x = self.pick(rank=1)
        axis = self.random.randrange(x.ndim)
        first = self.random.choice([x.shape[axis] // 2, self.random.randint(0, x.shape[axis])])
        return p.split.bind([x], {"sizes": (first, x.shape[axis] - first), "axis": axis})

    def do_windows(self):
        x = self.pick("iuf", rank=1)
        if x.ndim > 3 or x.size > MOST_ELEMENTS // 27:
            return None
        window, strides, dilation = (
            tuple(self.random.choice(choices) for _ in x.shape)
            for choices in ([1, 2, 3], [1, 2, 3], [1, 1, 2])
        )
        windows = p.windows(x, window=window, strides=strides, dilation=dilation)
        shape = window + window_counts(x.shape, window, strides, dilation)
        parts = windows + self.like(shape, x.dtype)
        return [
            p.reduce(windows, op=self.random.choice(["add", "max"]), axes=tuple(range(x.ndim))),
            p.overlap_add(parts, shape=x.shape, strides=strides, dilation=dilation),
        ]

    def do_gather_and_scatter(self):
        x = self.pick(rank=1)
        count, shape = self.random.randint(1, x.ndim), self.shape(self.random.randrange(3))
        if not x.size or math.prod(shape + x.shape[count:]) > MOST_ELEMENTS:
            return None
        indices = []
        for size in x.shape[:count]:
            raw = rv.asarray(self.numbers.integers(-size, size, shape).astype(np.int32))
            checked = p.check_index(raw, size=size, wrap=True, what="index")
            # Unchecked indices are clamped, however wild.
            indices.append(
                checked if self.random.random() < 0.7 else self.like(shape, dtypes.int64)
            )
        taken = p.gather(x, *indices)
        op = "set" if x.dtype == dtypes.bool_ else self.random.choice(["set", "add"])
        return [p.scatter(x, self.like(taken.shape, x.dtype), *indices, op=op), taken]

    def do_update_along_any_axes(self):
        x = self.pick(rank=1)
        if not x.size:
            return None
        shape, picked = (
            self.random.choice([(), (), (1,), (3,), (2, 2)]),
            self.random.randrange(x.ndim),
        )
        index = []
        for axis, size in enumerate(x.shape):
            pick = rv.asarray(self.numbers.integers(-size, size, shape))
            others = [pick, size // 2, *[slice(None)] * 3, slice(1, None, 2), slice(None, None, -1)]
            index.append(pick if axis == picked else self.random.choice(others))
        place = x.at[tuple(index)]
        write = place.set if x.dtype == dtypes.bool_ or self.random.random() < 0.5 else place.add
        selected = np.broadcast_to(0, x.shape)[
            tuple(np.zeros(shape, int) if isinstance(i, rv.Tensor) else i for i in index)
        ]
        return [write(self.like(selected.shape, x.dtype)), x[tuple(index)]]

    def do_argsort(self):
        x = self.pick("biuf", rank=1)
        return p.top_k(x, k=-(-x.shape[-1] // 12)) if x.shape[-1] % 2 else p.argsort(x)

    def combiner(self):
        op = self.random.choice(["add", "add", "add", "max", "min", "mul"])
        x = self.pick("iufc" if op in ("add", "mul") else "biuf", rank=1)
        # A long product of floats overflows in one order and not in another.
        return ("add" if op == "mul" and dtypes.is_inexact(x.dtype) and x.size > 12 else op), x

    def do_reduce(self):
        op, x = self.combiner()
        axes = self.axes(x)
        reduced = p.reduce(x, op=op, axes=axes)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return [reduced, p.broadcast_to(p.reshape_to(reduced, kept), x.shape)]

    def do_cumulative(self):
        op, x = self.combiner()
        return p.cumulative(x, op=op, axis=self.random.randrange(x.ndim))

    def do_dot(self):
        a, size = self.pick("iufc", rank=2), self.size()
        if size * max(a.size // 60, a.size // max(1, min(a.shape[-2:]))) > MOST_ELEMENTS:
            return None
        if not a.size and size * math.prod(filter(None, a.shape)) > 100 * MOST_ELEMENTS:
            return None  # An empty factor may have a huge partner.
        if self.random.random() < 0.3:
            return p.dot(self.like((*a.shape[:-2], size, a.shape[-2]), a.dtype), a)
        return p.dot(a, self.like((*a.shape[:-2], a.shape[-1], size), a.dtype))

    def do_convolution(self):
        choice, rank, dtype = self.random.choice, self.random.randint(1, 3), self.dtype("iuf")
        sizes = [1, 2, 5, 8, 9] + [17, 30] * (rank < 3)
        size, window, strides, dilation = (
            tuple(choice(choices) for _ in range(rank))
            for choices in (sizes, [1, 2, 3], [1, 1, 2, 3], [1, 1, 2])
        )
        padding = tuple((choice([0, 0, 1, 2]), choice([0, 0, 1])) for _ in size)
        groups = choice([1, 1, 1, 2, 17])
        inputs, outputs = (choice([1, 1, 2, 3] + [16, 19, 40] * (groups < 17)) for _ in "io")
        geometry = p.Geometry(size, window, strides, padding, dilation, groups)
        image = self.like((choice([0, 1, 2, 3, 9]), *size, groups * inputs), dtype)
        kernel = self.like((*window, inputs, groups * outputs), dtype)
        output = p.conv(image, kernel, geometry=geometry)
        primitive, operands = choice(
            [(p.conv_image_grad, (output, kernel)), (p.conv_kernel_grad, (image, output))]
        )
        return [primitive(*operands, geometry=geometry), output]

    def narrow_product(self):
        """A product with a weight of int8 or a half type, in floats or in integers."""
        choice, dtype = self.random.choice, self.random.choice(NARROW)
        if choice([True, False]):
            depth, columns = choice([*SIZES[-3:], *LONG[:4]]), choice([48, 128, 131, 192, 331])
            x = self.like((choice(SIZES), depth), dtypes.float32)
            weight = self.fresh(choice([(depth, columns), (columns, depth)]), dtype)
            wide = p.cast(weight, x.dtype)
            return p.dot(x, wide if wide.shape[0] == depth else p.matrix_transpose(wide))
        depth, columns = choice([*SIZES, *LONG[:4]]), choice([1, 10, 48, 128, 131, 192, 331])
        rank = choice([0, 0, 1, 2]) if depth < 200 else 0
        size, window, strides, dilation = (
            tuple(choice(choices) for _ in range(rank))
            for choices in ([1, 5, 8], [1, 2, 3], [1, 1, 2], [1, 1, 2])
        )
        padding = tuple((choice([0, 1, 2]), choice([0, 1])) for _ in size)
        x = self.like((choice([0, *SIZES[: 5 if rank else None]]), *size, depth), dtypes.float32)
        kernel = self.numbers.integers(-128, 128, (*window, depth, columns), dtype=np.int8)
        geometry = p.Geometry(size, window, strides, padding, dilation, 1)
        return p.quantized_product(x, rv.asarray(kernel), geometry=geometry)

    def from_case(self, name):
        """A call, barrier, solver or NumPy's work, on well-conditioned operands from kernels."""
        while (case := case_for(name, self.dtype())) is None:
            pass
        operands = [rv.asarray(x) for x in case.operands]
        operands = [p.add(x, x) if dtypes.is_inexact(x.dtype) else x for x in operands]
        return tracing.evaluate(case.graph, operands)

    def body(self, inputs, wanted):
        """A few operations on `inputs`, and then values with the types of `wanted`."""
        outer, self.pool = self.pool, [*self.pool[-2:], *inputs]
        self.depth += 1
        self.grow(self.random.randrange(4))
        results = tuple(self.like(x.shape, x.dtype) for x in wanted)
        self.pool, self.depth = outer, self.depth - 1
        return results

    def do_control_flow(self):
        if self.depth > 1:
            return None
        carry = (self.pick(), self.pick())
        carry += (self.like(carry[0].shape, carry[0].dtype),)
        kind = self.random.choice(["scan", "while", "cond"])
        if kind == "cond":
            branches = [lambda *values: self.body(values, carry)] * 2
            return list(rv.cond(self.like((), dtypes.bool_), *branches, *carry))
        length = self.random.choice([0, 1, 2, 3, 3])
        if kind == "while":
            _, results = rv.while_loop(
                lambda state: state[0] < length,
                lambda state: (state[0] + 1, self.body(state[1], carry)),
                (rv.asarray(0), carry),
            )
            return list(results)

        def step(values, x):
            *values, y = self.body([*values, x], [*carry, x])
            return tuple(values), y

        xs = self.like((length, *carry[0].shape), carry[0].dtype)
        results, ys = rv.scan(step, carry, xs, reverse=self.random.random() < 0.3)
        return [*results, ys]


def random_graph(seed):
    """A graph and its arguments."""
    generator = Generator(seed)

    def build():
        generator.grow(generator.random.randint(3, 10))
        kept = []
        if seed % 10 == 9:
            kept = generator.from_case(FROM_CASES[seed // 10 % len(FROM_CASES)])
            generator.pool += kept
            generator.grow(2)
        if seed % 10 == 4:
            kept = [generator.narrow_product()]
            generator.pool += kept
            kept += [generator.do_elementwise(p.add)]
            generator.grow(2)
        kept += [
            *generator.pool[-2:],
            generator.do_elementwise(ELEMENTWISE[seed % len(ELEMENTWISE)]),
        ]
        kept += [x for x in generator.pool if generator.random.random() < 0.2]
        kept += random_products.layer(generator) if seed % 20 == 14 else []
        kept += random_convolutions.layers(generator) if seed % 20 == 4 else []
        return kept + (random_convolutions.first_layer(generator) if seed % 19 == 0 else [])

    return tracing.trace(build, [])


def run(graph, arguments, target, fused=True):
    executable = NativeExecutable(graph, target, compile_graph(graph, target, fused=fused))
    return [np.asarray(result) for result in executable(arguments, None)]


def run_in_place(graph, arguments, target, overwrites, copy=True):
    """The results, where each of `overwrites` is given one address for its input and its output."""
    entry = compile_graph(graph, target, overwrites=overwrites)
    inputs = [np.array(x, order="C", copy=copy or None) for x in arguments]
    outputs = [np.empty(spec.shape, spec.dtype) for spec in graph.output_specs]
    for old, new in overwrites:
        outputs[new] = inputs[old]
    addresses = [x.ctypes.data for x in inputs + outputs]
    if stop := NativeExecutable(graph, target, entry).run(addresses, 0):
        raise stop.error
    return outputs


def run_packed(graph, arguments, target):
    """The results, where the narrow inputs and the kernels of convolutions are constants."""
    given = dict(zip(graph.inputs, arguments, strict=True))
    kernels = {e.inputs[1] for e in graph.equations if e.primitive in (p.conv, p.conv_image_grad)}
    constants = [var for var in graph.inputs if var.spec.dtype in NARROW or var in kernels]
    fresh = [var for var in graph.inputs if var not in constants]
    graph = Graph(constants + fresh, graph.equations, graph.outputs, roles=Roles(len(constants), 0))
    parts = hoisting.split(graph, functools.partial(with_packing, target=target))
    once, each = parts or (Graph(constants, [], constants), graph)
    made = map(rv.asarray, run(once, [given[var] for var in constants], target))
    each = Graph(each.inputs, each.equations, each.outputs)
    return run(each, [*made, *[given[var] for var in fresh]], target)


def with_state(graph, values, seed):
    """`graph` with more outputs, and a choice of them to overwrite inputs of their types."""
    chooser, outputs, overwrites = random.Random(seed), list(graph.outputs), []
    for old, var in enumerate(graph.inputs):
        fitting = [other for other in values if other.spec is var.spec]
        if chooser.random() < 0.8:
            new = chooser.choice(fitting[-2:] + fitting)
            overwrites.append((old, len(outputs)))
            outputs.append(new)
    return Graph(graph.inputs, graph.equations, outputs), tuple(overwrites)


def assert_same_bits(actual, expected, what):
    """Equal bits, but for the sign and payload of a NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if dtypes.is_complex(actual.dtype):
        assert_same_bits(actual.imag, expected.imag, what)
        actual, expected = actual.real, expected.real
    words = f"u{actual.itemsize}"
    with np.errstate(all="ignore"):
        same = (actual.view(words) == expected.view(words)) | (
            (actual != actual) & (expected != expected)
        )
    assert same.all(), f"{what}: {actual[~same][:4]} against {expected[~same][:4]}"


@np.errstate(all="ignore")
def assert_matches_numpy(equation, operands, results):
    primitive, params, name = equation.primitive, equation.params, equation.primitive.name
    if name == "dot" and operands[0].dtype == dtypes.bfloat16:
        operands = [*map(random_products.without_tiny, operands)]
    for actual, expected in zip(
        results, NumpyBackend().run(primitive, operands, params, ""), strict=True
    ):
        if name in SOLVERS and dtypes.is_inexact(actual.dtype):  # Each element rests on them all.
            if name == "det" and actual.dtype == np.float64:
                expected = scipy.linalg.det(*operands)  # NumPy's goes by way of logarithms.
            most = 32 * rv.finfo(actual.dtype).eps * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=most, err_msg=name)
            continue
        is_sum = name in SUMS and params.get("op") not in ("max", "min", "set")
        is_complex = any(dtypes.is_complex(x.dtype) for x in operands)
        if not (dtypes.is_inexact(actual.dtype) and (is_sum or name in ROUNDED or is_complex)):
            assert_same_bits(actual, expected, name)
            continue
        info = rv.finfo(actual.dtype)
        wide = np.complex128 if dtypes.is_complex(actual.dtype) else np.float64
        actual, expected = actual.astype(wide), expected.astype(wide)
        truth = None if is_complex else reference_sums.true_value(equation, operands)
        expected = expected if truth is None else truth
        scale = np.abs(expected)
        if is_sum:  # The error of a sum goes with the sizes of its terms.
            sizes = [x if x.dtype == np.int64 else np.abs(x.astype(wide)) for x in operands]
            scale = random_convolutions.error_scale(equation, sizes)
        close = (
            np.abs(actual - expected)
            <= (32 if is_sum else 8) * info.eps * scale + 4 * info.smallest_normal
        )
        if name == "conv_image_grad" and not np.isfinite(operands[1].astype(wide)).all():
            close |= np.isnan(actual)  # Which pixels such a kernel spoils is unspecified.
        overflows = ~(scale < info.max / 2) & (is_sum or is_complex)
        good = close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)) | overflows
        if not good.all() and truth is not None:
            worst = reference_sums.LONGEST_CHAIN * info.eps * scale
            stated = reference_sums.in_stated_order(equation, operands)
            good |= (actual == stated) & (np.abs(actual - expected) <= worst)
        assert good.all(), f"{name}: {actual[~good][:4]} against {expected[~good][:4]}"


def check(seed):
    """Make both checks on the graph for `seed`."""
    graph, arguments = random_graph(seed)
    variables = [*graph.inputs, *[var for each in graph.equations for var in each.outputs]]
    everything = Graph(graph.inputs, graph.equations, variables)
    unfused = run(everything, arguments, make_target(other_cpu(), 1), fused=False)
    values = dict(zip(variables, unfused, strict=True))
    # For every third graph, even the smallest kernels are cut into chunks for threads.
    cutting = eagerly_cut() if seed % 3 == 0 else contextlib.nullcontext()
    # And for most, whatever can be computed again is.
    thrifty = {"_LARGE_BYTES": 1 << seed % 7, "_LEAST_SAVING": 1} if seed % 7 else {}
    with (
        cutting,
        random_products.in_words() if seed // 20 % 2 else contextlib.nullcontext(),
        random_products.with_small_caches() if seed % 7 < 3 else contextlib.nullcontext(),
        random_convolutions.with_small_strips(16 << seed % 11),
        mock.patch.dict(vars(recompute), thrifty),
        mock.patch.object(remake, "_LARGE", 1 << seed % 7 * 3),
        mock.patch.object(lower_layout, "_FRAMED_SIZE", 1 << seed % 11),
        mock.patch.object(prefetch, "_LEAST_BYTES", 1 << seed % 13),
        mock.patch.dict(regroup.__globals__, _SMALL_CYCLES=1 << seed % 13),
    ):
        graph, overwrites = with_state(graph, variables, seed) if seed % 4 < 2 else (graph, ())
        target = shaped_like(SHAPES[seed % 5 % 3], THREADS[seed // 3 % len(THREADS)])
        fused = run_in_place(graph, arguments, target, overwrites)
        packed = fused
        if seed % 10 == 4:
            packed = run_packed(
                graph, arguments, narrow_targets(target.threads)[seed // 10 % 7 % 6]
            )
    for place, var in enumerate(graph.outputs):
        assert_same_bits(fused[place], values[var], f"fused output {place}")
        assert_same_bits(packed[place], values[var], f"packed output {place}")
    for equation in graph.equations:
        operands, results = ([values[v] for v in vs] for vs in (equation.inputs, equation.outputs))
        graphs = [value for value in equation.params.values() if isinstance(value, Graph)]
        inner = [step for nested in graphs for step in nested.walk()]
        if not any(_rounds_its_own_way(step) for step in inner):
            assert_matches_numpy(equation, operands, results)


def _rounds_its_own_way(equation):
    is_inexact = any(dtypes.is_inexact(var.spec.dtype) for var in equation.outputs)
    return is_inexact and equation.primitive.name in SUMS | ROUNDED


def _outcome(seed):
    """What went wrong, if anything, the paths that the seed reached, and its CPU-seconds."""
    start, fault = time.process_time(), None
    with paths_reached.recording() as paths:
        try:
            check(seed)
        except Exception as error:
            fault = f"seed {seed}: {error!r:.300}"
    return fault, paths, time.process_time() - start


def main(seeds):
    """Check `seeds` in a process for each core, and give the number that fail."""
    os.environ.update(RANVIER_VERIFY="1", OPENBLAS_NUM_THREADS="1")
    failed, seconds, reached = 0, 0.0, collections.Counter()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(current_target().threads, spawn, gc.freeze) as processes:
        for fault, paths, spent in processes.map(_outcome, seeds, chunksize=10):
            failed, seconds = failed + bool(fault), seconds + spent
            reached.update(paths)
            if fault:
                print(fault, flush=True)
    print(*[f"{count} reached {path}" for path, count in reached.most_common()], sep="\n")
    print(f"{len(seeds) - failed} passed, {failed} failed, in {seconds:.0f} CPU-seconds")
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(range(*map(int, sys.argv[1:])))))
