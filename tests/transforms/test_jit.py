import collections
import copy
import dataclasses
import functools
import gc
import logging
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ranvier as rv
from tests.transforms.checks import assert_close


def work_done(fn):
    """The numbers of traces and of compilations that `fn` causes."""
    before = rv.compile_stats()
    fn()
    traces, compiles, disk_hits = np.subtract(rv.compile_stats(), before)
    return traces, compiles + disk_hits


def test_trees_keywords_and_arrays(backend):
    Pair = collections.namedtuple("Pair", "low high")
    fn = rv.jit(lambda pair, *, extra: {"sum": pair.low + pair.high + extra[0], "none": None})
    result = fn(Pair(np.arange(2.0), rv.asarray([1, 2])), extra=[np.float64(0.5)])
    assert result["none"] is None
    assert result["sum"].device.startswith(backend)
    assert_close(result, np.array([1.5, 3.5]))


def test_only_new_types_are_traced():
    fn = rv.jit(lambda x, rate: x * rate + 0.731)
    assert work_done(lambda: fn(rv.ones(3), 0.1)) == (1, 1)
    assert work_done(lambda: fn(np.zeros(3, np.float32), 0.2)) == (0, 0)
    assert work_done(lambda: fn(rv.ones(4), 0.1)) == (1, 1)
    assert work_done(lambda: fn(rv.ones(4), 1)) == (1, 1)
    assert work_done(lambda: fn(rv.ones(3), 0.3)) == (0, 0)


def test_equal_functions_share_code_whatever_they_close_over():
    def build(weights):
        return rv.jit(lambda x: x * weights + 0.377)

    build(rv.ones(2))(rv.ones(2))
    other = build(np.array([2, 3], np.float32))
    assert work_done(lambda: other(rv.ones(2))) == (1, 0)
    assert_close(other(rv.ones(2)), np.float32([2.377, 3.377]), 1e-6)


@pytest.mark.parametrize("dtype", [rv.float64, rv.float32, rv.bfloat16])
def test_python_scalars_keep_their_precision_until_they_meet_a_tensor(dtype, backend):
    def fn(x, a, b):
        return x * (1 - a) + inner(x, b / 3)

    inner = rv.jit(lambda x, b: x * b)
    x = rv.asarray([1.0, 2.0], dtype=dtype)
    expected = x * (1 - 0.99999999) + x * (1e-7 / 3)
    result = rv.jit(fn)(x, 0.99999999, 1e-7)
    assert result.dtype == dtype
    np.testing.assert_allclose(result.tolist(), expected.tolist(), 2 * float(rv.finfo(dtype).eps))


def test_python_scalars_come_back_as_asarray_makes_them():
    results = rv.jit(lambda a, b: (a, b + 1, 2.5, True))(0.5, 2)
    assert [x.dtype for x in results] == [rv.float32, rv.int64, rv.float32, rv.bool]


@pytest.mark.parametrize("fn", [lambda x: x, lambda x: x[::-1], lambda x: x.reshape(2, 2)])
def test_results_never_alias_an_argument(fn, backend):
    array = np.arange(4.0)
    result, expected = rv.jit(fn)(array), fn(array).copy()
    array[:] = -1
    assert_close(result, expected)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12.0).reshape(3, 4).T,
        np.arange(12.0)[::-3],
        np.broadcast_to(2.0, (3, 2)),
        np.arange(3, dtype=">f8"),
        np.frombuffer(bytes(1) + np.arange(40.0).tobytes(), np.float64, offset=1),
        np.zeros((0, 2)),
    ],
)
def test_arrays_of_any_layout(array, backend):
    assert_close(rv.jit(lambda x: x + 1)(array), array.astype(np.float64) + 1)


def test_a_nested_call_is_traced_once_and_becomes_part_of_the_graph():
    inner = rv.jit(lambda x: x * x)
    outer = rv.jit(lambda x: inner(inner(x)) + 0.119)
    assert work_done(lambda: outer(2.0)) == (3, 1)  # A Python scalar, and then a tensor.
    assert rv.grad(outer)(2.0).item() == 32


def test_a_trace_that_closes_over_another_trace_is_not_kept():
    box = []
    inner = rv.jit(lambda: box[-1] * 2)

    def outer(x):
        box.append(x)
        return inner()

    assert [rv.grad(lambda x: outer(x) * x)(x).item() for x in (1.0, 3.0)] == [4, 12]


@pytest.mark.parametrize("static", [1, "mode", (1,), ["mode"]])
def test_static_by_position_or_name(static):
    fn = rv.jit(lambda x, mode="double": x * {"double": 2, "triple": 3}[mode], static)
    assert [fn(1).item(), fn(1, "triple").item(), fn(1, mode="triple").item()] == [2, 3, 3]
    assert work_done(lambda: fn(5, "triple")) == (0, 0)


def test_equal_static_values_of_other_types_or_signs_differ():
    fn = rv.jit(lambda value: rv.asarray(value[0]), static=0)
    values = [1, True, 1.0, 0.0, -0.0]
    assert [repr(fn((value,)).item()) for value in values] == list(map(repr, values))
    fn((float("nan"),))
    assert work_done(lambda: fn((float("nan"),))) == (0, 0)


class Plain:
    def __init__(self, scale):
        self.scale, self.itself = scale, self

    def read(self):
        return self.scale


class Slotted:
    __slots__ = ("scale", "unset")

    def __init__(self, scale):
        self.scale = scale


@dataclasses.dataclass(frozen=True)
class Frozen:
    scales: list


def _set_scale(target):
    target.scale = 3


def _set_first(target):
    target[0] = 3


@pytest.mark.parametrize(
    ("value", "read", "mutate"),
    [
        ([2], lambda v: v[0], _set_first),
        ({0: 2}, lambda v: v[0], _set_first),
        (np.array([2]), lambda v: int(v[0]), _set_first),
        (bytearray([2]), lambda v: v[0], _set_first),
        ({2}, max, lambda v: v.add(3)),
        (Plain(2), lambda v: v.scale, _set_scale),
        (Plain(rv.asarray(2)), lambda v: v.scale, lambda v: vars(v).update(scale=rv.asarray(3))),
        (Slotted(2), lambda v: v.scale, _set_scale),
        (types.SimpleNamespace(scale=2), lambda v: v.scale, _set_scale),
        (Frozen([2]), lambda v: v.scales[0], lambda v: _set_first(v.scales)),
        ((1, {"a": Plain(2)}), lambda v: v[1]["a"].scale, lambda v: _set_scale(v[1]["a"])),
        (Plain(2).read, lambda v: v(), lambda v: _set_scale(v.__self__)),
        (functools.partial(max, [2]), lambda v: v(), lambda v: _set_first(v.args[0])),
    ],
)
def test_a_mutated_static_argument_gives_the_new_result(value, read, mutate):
    fn = rv.jit(lambda x, setting: x * read(setting), static=1)
    assert fn(1, value).item() == 2
    assert work_done(lambda: fn(1, value)) == (0, 0)
    mutate(value)
    assert fn(1, value).item() == 3


def test_a_jitted_function_is_a_steady_static_argument():
    apply, double = rv.jit(lambda fn, x: fn(x), static=0), rv.jit(lambda x: x * 2)
    apply(double, 1)
    double(rv.ones(2))
    assert work_done(lambda: apply(double, 2)) == (0, 0)


def test_methods():
    class Scaler(Plain):
        @functools.partial(rv.jit, static="self")
        def apply(self, x):
            return x * self.scale

    assert [Scaler(scale).apply(2).item() for scale in (3, 4)] == [6, 8]


@rv.jit
def halve(x):
    """Half of x."""
    return x / 2


def test_it_passes_for_the_function_in_help_pickles_and_copies():
    assert (halve.__name__, halve.__doc__, repr(halve)) == ("halve", "Half of x.", "jit(halve)")
    assert pickle.loads(pickle.dumps(halve)) is halve
    rounded = rv.jit(rv.sum, static="axis")
    rounded(rv.ones((2, 3)), axis=0)
    for clone in (pickle.loads(pickle.dumps(rounded)), copy.deepcopy(rounded)):
        assert clone(rv.ones((2, 3)), axis=1).tolist() == [3, 3]


def test_caches_keep_no_data_alive(backend):
    weights, argument = rv.ones(5), rv.ones(5)
    fn = rv.jit(lambda x, w=weights: x * w)
    result = fn(argument)
    references = [weakref.ref(x) for x in (argument, result, weights)]
    del weights, argument, result
    assert [reference() is None for reference in references] == [True, True, False]
    del fn
    gc.collect()
    assert references[2]() is None


def test_old_traces_are_forgotten():
    fn = rv.jit(lambda _: 0, static=0, backend="numpy")
    first = Plain(0)
    reference = weakref.ref(first)
    for value in (first, *range(100)):
        fn(value)
    del first, value
    gc.collect()
    assert reference() is None


def test_threads_trace_and_call_at_once(backend):
    fn = rv.jit(rv.grad(lambda x: rv.sum(x * x) * 1.5), backend=backend)
    arrays = [np.full(1 + number % 3, float(number)) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(fn, arrays)), [3 * array for array in arrays])


def test_where_it_runs():
    fn = rv.jit(lambda x: x + 1)
    on_xla = rv.asarray([1.0], device="xla")
    assert fn(on_xla).device == on_xla.device
    assert rv.jit(fn, backend="numpy")(on_xla).device == "numpy"
    assert rv.jit(fn, backend="xla")(np.ones(1)).device == on_xla.device
    with rv.use_backend("xla"):
        assert fn(1.0).device == on_xla.device
    assert fn(1.0).device == rv.ones(1).device


def test_explain_takes_specs(backend):
    assert "tanh" in rv.jit(rv.tanh).explain(rv.Spec((3,), rv.float32))


def test_profile():
    x = np.ones((8, 8), np.float32)
    profile = rv.jit(lambda x: x @ x, backend="native").profile(x)
    assert sum(kernel.flops for kernel in profile) >= 8**3
    with pytest.raises(NotImplementedError, match="native"):
        rv.jit(lambda x: x @ x, backend="numpy").profile(x)


def test_a_function_sees_each_calls_keys_as_they_were_given():
    stack = rv.jit(lambda parts: rv.stack(list(parts.values())))
    assert stack({"a": 1.0, "b": 2.0}).tolist() == [1, 2]
    assert stack({"b": 2.0, "a": 1.0}).tolist() == [2, 1]
    same = rv.jit(lambda tree: tree)
    assert [type(*same({key: 0})) for key in (1, 1.0, True)] == [int, float, bool]


def test_static_fields_that_are_equal_numbers_are_told_apart():
    scaled = dataclasses.make_dataclass("Scaled", ["value", "scale"])
    rv.tree.register_dataclass(scaled, static=["scale"])
    product, odd = rv.jit(lambda s: s.value * s.scale), rv.asarray(2**24 + 1)
    results = [repr(product(scaled(odd, scale)).item()) for scale in (1.0, 1, 0.0, -0.0)]
    assert results == ["16777216.0", "16777217", "0.0", "-0.0"]


def test_the_log_says_why_it_traced_again(caplog):
    def step(params, mode="a"):
        return params

    fn = rv.jit(step, static="mode", backend="numpy")
    with caplog.at_level(logging.INFO, "ranvier.jit"):
        for params, mode in [
            ({"w": rv.ones(2)}, "a"),
            ({"w": rv.ones(2)}, "a"),
            ({"w": 1.0}, "a"),
            ({"w": 1.0}, "b"),
            ([1.0], "b"),
        ]:
            fn(params, mode)
    assert [message.removeprefix("Tracing step again: ") for message in caplog.messages] == [
        "args[0]['w'] was float32[2] and is now a Python float.",
        "the static argument 1 has a new value.",
        "(args, kwargs) was (({'w': *}, None), {}) and is now (([*], None), {}).",
    ]


def test_eval_shape_and_make_graph_compute_nothing():
    huge = rv.Spec((10**6, 10**6), rv.float32)
    assert rv.eval_shape(lambda x, n: {"y": x @ x * n}, huge, n=2) == {"y": huge}
    graph = rv.make_graph(lambda x, axis: rv.sum(x, axis=axis), static=1)(huge, 0)
    assert graph.output_specs == [rv.Spec((10**6,), rv.float32)]
