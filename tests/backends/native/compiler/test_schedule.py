"""What each stage of the compiler makes of a graph."""

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler.emit.driver import ProgramCode
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import Loop, Region, walk
from ranvier.backends.native.compiler.schedule.simplify import simplify
from ranvier.backends.native.compiler.schedule.views import dense
from ranvier.backends.native.target import make_target
from tests.backends.native.random_graphs import run


def graph_of(fn, *shapes, dtype=rv.float32):
    return rv.make_graph(fn)(*[rv.Spec(shape, dtype) for shape in shapes])


def kernels(block):
    return [str(each) for each in walk(block) if isinstance(each, Kernel)]


def names(graph):
    return [equation.primitive.name for equation in graph.equations]


@pytest.mark.parametrize("seed", range(40))
def test_views_reshape_exactly_when_numpy_needs_no_copy(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.choice([1, 2, 3, 4], 4).tolist())
    order = random.permutation(4).tolist()
    array = np.arange(np.prod(shape), dtype=np.int8).reshape(shape).transpose(order)
    view = dense(None, shape).reindex(array.shape, [(axis, 1) for axis in order])
    cut = int(random.integers(5))
    new = (int(np.prod(array.shape[:cut])), 1, int(np.prod(array.shape[cut:])))
    expected, reshaped = array.reshape(new), view.reshape(array.shape, new)
    assert (reshaped is not None) == np.shares_memory(expected, array)
    if reshaped is not None:
        assert reshaped.strides == tuple(np.array(expected.strides) * (np.array(new) > 1))


def test_simplify_inlines_calls_and_merges_repeats():
    graph = graph_of(lambda x: rv.remat(rv.exp)(x) + rv.exp(rv.stop_gradient(x)), (3,))
    assert names(simplify(graph)) == ["exp", "add"]


def test_simplify_rounds_half_types_after_every_primitive():
    graph = graph_of(lambda x: x * x + x, (3,), dtype=rv.bfloat16)
    assert names(simplify(graph)) == ["convert", "mul", "convert", "convert", "add", "convert"]


def test_an_element_of_a_conversion_that_numpy_runs():
    pick = rv.jit(lambda x, i: x.astype(rv.complex64)[i], backend="native")
    assert pick(rv.arange(7.0), rv.asarray(3)).item() == 3


def test_a_check_stays_after_its_condition_when_its_index_is_also_a_result():
    pick = rv.jit(lambda x, i: (x[i], i, i), backend="native")
    assert [y.item() for y in pick(rv.arange(7) * 2, rv.asarray(3))] == [6, 3, 3]
    with pytest.raises(IndexError):
        pick(rv.arange(7), rv.asarray(7))


def test_views_and_elementwise_chains_cost_no_kernel():
    program = schedule(graph_of(lambda x: rv.exp(x.T[::2] * 2).reshape((-1, 1, 5)), (5, 8)), 1)
    assert kernels(program.body) == ["float32[4, 5] mul exp"]


def test_bias_and_activation_are_a_products_epilogue():
    graph = graph_of(lambda x, w, b: rv.tanh(x @ w.T + b), (7, 20), (33, 20), (33,))
    assert kernels(schedule(graph, 1).body) == ["float32[7, 33] dot[20] add tanh"]
    assert len(kernels(schedule(graph, 1, fused=False).body)) > 3


def test_convolution_reads_its_windows_in_place():
    program = schedule(graph_of(rv.conv, (2, 9, 9, 4), (3, 3, 4, 8)), 1)
    assert kernels(program.body) == ["float32[2, 7, 7, 8] dot[3, 12]"]
    assert program.arena_size <= 64


def descend(w, xs):
    def step(w, x):
        return w - 0.1 * rv.grad(lambda w: rv.sum(rv.tanh(x @ w)))(w), None

    return rv.scan(step, w, xs)[0]


@pytest.mark.parametrize(("rows", "is_shared"), [(20, False), (200, True)])
def test_weights_pass_between_threads_only_for_enough_rows(rows, is_shared):
    program = schedule(graph_of(descend, (600, 100), (5, rows, 600)), 2)
    (loop,) = [each for each in program.body if isinstance(each, Loop)]
    assert any(isinstance(each, Region) for each in loop.body) == is_shared


def test_a_loop_updates_its_weights_in_place():
    (loop,) = [
        each
        for each in schedule(graph_of(descend, (20, 30), (5, 8, 20)), 1).body
        if isinstance(each, Loop)
    ]
    assert [carry.next.storage for carry in loop.carries] == [loop.carries[0].current]
    assert kernels(loop.body)[-1] == "float32[20, 30] dot[8] mul sub"


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mixes_rows", [False, True])
def test_threads_run_a_recurrence_apart_unless_it_mixes_rows(mixes_rows, reverse):
    def recur(h, w, xs):
        def step(h, x):
            h = rv.tanh((h[::-1] if mixes_rows else h) @ w + x)
            return h, h

        return rv.scan(step, h, xs, reverse=reverse)

    shapes = [(37, 150), (150, 150), (9, 37, 150)]
    graph = graph_of(recur, *shapes)
    (loop,) = [each for each in schedule(graph, 2).body if isinstance(each, Loop)]
    assert (loop.lone_region is None) == mixes_rows
    arguments = [rv.random.normal(rv.random.key(0), shape) / 10 for shape in shapes]
    shared = run(graph, arguments, make_target(None, 2))
    alone = run(graph, arguments, make_target(None, 1), fused=False)
    assert all(map(np.array_equal, shared, alone))


def test_a_loop_that_swaps_its_carries_copies_one():
    def swap(a, b):
        return rv.scan(lambda pair, _: ((pair[1], pair[0] + 1), None), (a, b), rv.arange(3))[0]

    first, second = rv.jit(swap, backend="native")(np.zeros(40), np.full(40, 10.0))
    assert (first.tolist(), second.tolist()) == ([11.0] * 40, [2.0] * 40)


def test_attention_is_one_region_whose_scores_never_fill_memory():
    def attention(q, k, v):
        return rv.nn.activations.softmax(q @ k.mT) @ v

    program = schedule(graph_of(attention, *[(64, 128, 32)] * 3), 2)
    assert [type(each) for each in program.body] == [Region]
    assert program.arena_size < 64 * 128 * 128 * 4 / 4


def test_small_kernels_stay_on_one_thread():
    program = schedule(graph_of(lambda x, w: rv.tanh(x @ w), (25, 100), (100, 30)), 8)
    assert [type(each) for each in program.body] == [Kernel]


def chain(depth):
    def layers(x, w):
        for _ in range(depth):
            x = rv.tanh(x @ w)
        return x

    return schedule(graph_of(layers, (8, 32), (32, 32)), 1)


def test_depth_costs_neither_memory_nor_kernel_code():
    shallow, deep = chain(3), chain(60)
    assert deep.arena_size == shallow.arena_size
    code = str(ProgramCode(deep, make_target(None, 1)).module)
    assert code.count("define internal void @kernel") == 1
    assert code.count("call void @kernel") == 60


def test_products_that_differ_only_in_rows_or_epilogue_share_their_tiles():
    def layers(x, w):
        return rv.tanh(x @ w), x[:96] @ w + 1

    code = ProgramCode(schedule(graph_of(layers, (192, 20), (20, 16)), 1), make_target(None, 1))
    assert str(code.module).count("define internal void @kernel") == 2
    assert str(code.module).count("define internal void @tile") == 1


def test_profile_names_each_kernel_and_its_layer():
    model = rv.nn.Input("x") >> rv.nn.Dense(48, activation="tanh", name="hidden")
    x = np.ones((16, 32), np.float32)
    profile = rv.jit(model.build()[1], backend="native").profile(model.init(x), x)
    (row,) = profile
    assert (row.layer, row.runs, row.flops) == ("hidden", 1, 16 * 48 * (2 * 32 + 2))
    assert row.bytes == 4 * (16 * 32 + 32 * 48 + 48 + 16 * 48)
    assert row.seconds > 0
    assert "dot[32] add tanh" in str(profile)


def write_twice(buffer, i):
    return buffer.at[i].set(1.0).at[i + 1].add(2.0)


def write_if_even(buffer, i):
    return rv.cond(i % 2 == 0, lambda b: b.at[i].set(1.0), lambda b: b, buffer)


@pytest.mark.parametrize(
    ("write", "expected"), [(write_twice, [1, 1, 1, 2, 0]), (write_if_even, [1, 0, 1, 0, 0])]
)
def test_writing_to_a_carried_buffer_never_copies_it(write, expected):
    def fill(buffer):
        return rv.scan(lambda b, i: (write(b, i), None), buffer, rv.arange(3))[0]

    (loop,) = [each for each in schedule(graph_of(fill, (999,)), 1).body if isinstance(each, Loop)]
    assert not any("[999]" in kernel for kernel in kernels(loop.body))
    assert rv.jit(fill, backend="native")(rv.zeros(5)).tolist() == expected


def image_gradient(image, kernel):
    return rv.grad(lambda x: rv.sum(rv.conv(x, kernel, padding="same", strides=2) ** 2))(image)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda a, b: a.T @ b, [(16384, 4096), (16384, 4096)]),
        (image_gradient, [(1, 512, 512, 32), (7, 7, 32, 32)]),
    ],
)
def test_large_gradients_need_little_memory_beyond_their_operands(fn, shapes):
    assert schedule(graph_of(fn, *shapes), 2).arena_size < 100 << 20


@pytest.mark.parametrize(("width", "is_copied"), [(32, False), (512, True)])
def test_a_narrow_layer_reads_its_batch_where_the_rows_lie(width, is_copied):
    def train(w, rows, batches):
        def step(w, chosen):
            return w - rv.grad(lambda w: rv.sum(rv.tanh(rows[chosen] @ w)))(w), None

        return rv.scan(step, w, batches)[0]

    specs = [rv.Spec(shape, rv.float32) for shape in ((100, width), (500, 100))]
    program = schedule(rv.make_graph(train)(*specs, rv.Spec((9, 20), rv.int64)), 1)
    assert ("float32[20, 100] gather" in kernels(program.body)) == is_copied
    forward = next(k for k in walk(program.body) if isinstance(k, Kernel) and k.is_dot)
    assert ("gather dot[100]" in str(forward)) != is_copied
    assert forward.bytes < 4 * 2 * (20 * 100 + 100 * width + 20 * width)


@pytest.mark.parametrize(("rows", "first"), [(128, "[128, 128] dot[384]"), (320, "128] dot[784]")])
def test_threads_share_out_the_weights_of_a_layer_with_few_rows(rows, first):
    program = schedule(graph_of(rv.matmul, (rows, 784), (784, 128)), 2)
    assert program.body[0].chunks > 1
    assert str(program.body[0].stages[0]).endswith(first)


def test_a_wide_recurrent_layer_takes_each_chunk_through_the_whole_scan():
    def recur(w, h, xs):
        return rv.scan(lambda h, x: (rv.tanh(h @ w + x), None), h, xs)[0]

    program = schedule(graph_of(recur, (512, 512), (64, 512), (50, 64, 512)), 2)
    (loop,) = [each for each in program.body if isinstance(each, Loop)]
    assert loop.lone_region


def test_attention_to_many_keys_keeps_its_probabilities_out_of_memory():
    def attend(q, k, v):
        return rv.nn.activations.softmax(q @ k.mT) @ v

    program = schedule(graph_of(attend, (512, 1, 64), (512, 1024, 64), (512, 1024, 64)), 2)
    assert program.arena_size < 512 * 1024
