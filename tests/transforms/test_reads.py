"""Traced code gives what it would without `jit`, after a value that it reads has changed."""

import collections
import dataclasses
import functools
import logging
import sys
import types

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn, optim, train

THIS = sys.modules[__name__]
scale = 2.0
calls = 0
lazy = None


@pytest.fixture(autouse=True)
def _on_numpy():
    global scale
    scale = 2.0
    with rv.use_backend("numpy"):
        yield


def scaled(x):
    return x * scale


def traces_in(action):
    before = rv.compile_stats().traces
    action()
    return rv.compile_stats().traces - before


class Base:
    def __call__(self, x):
        return self.helper(x)

    def helper(self, x):
        return x * self.factor

    @property
    def factor(self):
        return scale

    @staticmethod
    def static(x):
        return x * scale

    @rv.jit
    def jitted(x):
        return x * scale


class Derived(Base):
    def helper(self, x):
        return super().helper(x) + 1


@rv.tree.register_dataclass
@dataclasses.dataclass
class Module:
    weight: float

    def forward(self, x):
        return x * self.weight * scale


def with_rule():
    f = rv.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
    return rv.grad(lambda x: rv.sum(f(x)))


READERS = {
    "itself": lambda: scaled,
    "helper": lambda: lambda x: scaled(x) + 1,
    "nested jit": lambda: (lambda inner: lambda x: inner(x) + 1)(rv.jit(scaled)),
    "partial": lambda: functools.partial(lambda f, x: f(x), scaled),
    "default": lambda: lambda x, f=scaled: f(x),
    "transforms": lambda: rv.vmap(rv.grad(rv.remat(scaled))),
    "comprehension": lambda: lambda x: sum([x * scale for _ in range(2)]),
    "loop body": lambda: lambda x: rv.scan(lambda c, v: (c, v * scale), 0.0, x)[1],
    "list of functions": lambda: (lambda fs: lambda x: sum(f(x) for f in fs))([scaled, rv.exp]),
    "callable object": Base,
    "bound method": lambda: Base().helper,
    "super": Derived,
    "static method": lambda: lambda x: Base.static(x),
    "jitted attribute": lambda: lambda x: Base.jitted(x),
    "object made inside": lambda: lambda x: Base().helper(x),
    "module attribute": lambda: lambda x: x * THIS.scale,
    "by name": lambda: lambda x: x * globals()["scale"],
    "computed name": lambda: (lambda o, name: lambda x: getattr(o, name)(x))(Base(), "helper"),
    "backward rule": with_rule,
}


@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_a_rebound_global_gives_the_new_value(make):
    global scale
    plain, x = make(), rv.ones(2)
    jitted = rv.jit(plain)
    old = jitted(x).tolist()
    scale = 3.0
    assert jitted(x).tolist() == plain(x).tolist() != old
    assert traces_in(lambda: jitted(x)) == 0


def test_code_that_arrives_in_arguments_is_watched():
    global scale
    by_static = rv.jit(lambda f, x: f(x), static=0)
    by_tree = rv.jit(lambda module, x: module.forward(x))
    assert by_static(scaled, 1.0) == by_tree(Module(1.0), 1.0) == 2
    scale = 3.0
    assert by_static(scaled, 1.0) == by_tree(Module(1.0), 1.0) == 3


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 2.0


class Dotted(dict):
    __getattr__ = dict.__getitem__


def set_k(holder):
    holder.k = 3.0


def set_item(key):
    return lambda holder: holder.__setitem__(key, 3.0)


def space():
    return types.SimpleNamespace(k=2.0)


HOLDERS = {
    "attribute": (space, lambda h: h.k, set_k),
    "passed on": (space, lambda h: (lambda config: config.k)(h), set_k),
    "getattr": (space, lambda h: getattr(h, "k", 0), set_k),
    "absent at first": (types.SimpleNamespace, lambda h: getattr(h, "k", 2.0), set_k),
    "vars": (space, lambda h: vars(h)["k"], set_k),
    "slot": (Slotted, lambda h: h.k, set_k),
    "class attribute": (lambda: type("Config", (), {"k": 2.0}), lambda h: h.k, set_k),
    "shadowed": (lambda: type("Config", (), {"k": 2.0})(), lambda h: h.k, set_k),
    "nested": (lambda: {"a": [space()]}, lambda h: h["a"][0].k, lambda h: set_k(h["a"][0])),
    "dict": (lambda: {"k": 2.0}, lambda h: h.get("k"), set_item("k")),
    "dict with attributes": (lambda: Dotted(k=2.0), lambda h: h.k, set_item("k")),
    "defaultdict": (lambda: collections.defaultdict(int, k=2.0), lambda h: h["k"], set_item("k")),
    "mapping": (lambda: collections.ChainMap({"k": 2.0}), lambda h: h["k"], set_item("k")),
    "list": (lambda: [2.0], lambda h: h[0], set_item(0)),
    "longer list": (lambda: [2.0], sum, lambda h: h.append(1.0)),
    "array": (lambda: np.full(9, 2.0), lambda h: h[4], set_item(4)),
    "large array": (lambda: np.full((400, 400), 2.0).T, lambda h: h[4, 5], set_item(...)),
}


@pytest.mark.parametrize(("make", "read", "change"), HOLDERS.values(), ids=HOLDERS)
def test_a_change_inside_an_object_gives_the_new_value(make, read, change):
    holder = make()
    jitted = rv.jit(lambda x: x * read(holder))
    assert jitted(1.0) == 2
    assert traces_in(lambda: jitted(1.0)) == 0
    change(holder)
    assert jitted(1.0) == 3


def test_a_closure_cell_gives_the_new_value_for_every_shape(caplog):
    weight, activate = rv.asarray(2.0), rv.positive
    jitted = rv.jit(lambda x: activate(x * weight).sum())
    assert [jitted(rv.ones(n)) for n in (1, 2)] == [2, 4]
    weight = rv.asarray(3.0)
    with caplog.at_level(logging.INFO, "ranvier.jit"):
        assert [jitted(rv.ones(n)) for n in (1, 2, 3)] == [3, 6, 9]
    assert "weight has changed" in caplog.text
    activate = rv.negative
    assert jitted(rv.ones(1)) == -3


def test_what_is_not_read_or_is_equal_traces_nothing():
    class Trainer:
        rate, shape = 0.5, (1, 2)

        def step(self, module):
            return rv.ones(self.shape) * module.weight * self.rate * log["rate"]

    trainer, log = Trainer(), {"rate": 1.0}
    step = rv.jit(trainer.step)
    step(Module(1.0))
    trainer.weight = log["loss"] = 7.0
    trainer.rate, trainer.shape = float("0.5"), tuple(range(1, 3))
    assert traces_in(lambda: step(Module(1.0))) == 0
    trainer.rate = 0.0
    step(Module(1.0))
    trainer.rate = -0.0
    assert rv.all(rv.signbit(step(Module(1.0))))


def test_a_function_that_changes_what_it_reads_is_traced_once_for_each_shape():
    shapes, seen = [], []

    def counted(x):
        global calls
        calls += 1
        shapes.append(x.shape)
        rv.debug.callback(lambda value: seen.append(value), x)
        return x * scale

    one, other = rv.jit(counted), rv.jit(counted)
    for _ in range(3):
        for jitted in (one, other):
            jitted(rv.ones(1)), jitted(rv.ones(2))
    assert (len(shapes), len(seen)) == (4, 12)


def test_a_value_that_the_function_sets_up_is_watched():
    global lazy

    def first_use(x):
        global lazy
        lazy = lazy or 2.0
        return x * lazy

    jitted, lazy = rv.jit(first_use), None
    assert jitted(1.0) == 2
    assert traces_in(lambda: jitted(1.0)) == 0
    lazy = 3.0
    assert jitted(1.0) == 3


class Scaling(nn.Layer):
    def apply(self, scope, x):
        return x * scale


@pytest.mark.parametrize("layer", [nn.Lambda(scaled), nn.Activation(scaled), Scaling()])
def test_predict_gives_the_new_value(layer):
    global scale
    model, x = nn.Input("x") >> layer, np.ones((1, 1), np.float32)
    weights = model.init(x)
    assert model.predict(weights, x) == 2
    scale = 3.0
    assert model.predict(weights, x) == 3
    assert traces_in(lambda: model.predict(weights, x)) == 0


def test_init_gives_weights_for_the_new_value():
    width = 2
    model = nn.Input("x") >> nn.Lambda(lambda x: x[:, :width]) >> nn.Dense(1, name="last")
    assert model.init(np.ones((1, 4))).params["last"]["kernel"].shape == (2, 1)
    width = 3
    assert model.init(np.ones((1, 4))).params["last"]["kernel"].shape == (3, 1)


def test_a_step_follows_a_handler_that_rebinds_a_global():
    def anneal(state):
        global scale
        scale += 1

    loop = train.Loop(lambda total, batch, key: (total + scale, {}), lambda batch, key: 0.0)
    state = loop.on("epoch_completed", anneal).run([np.ones(1)] * 2, epochs=3, progress=False)
    assert state.carry == 2 * (2 + 3 + 4)


def test_a_second_run_uses_the_new_loss():
    global scale
    model, batch = nn.Input("x") >> nn.Dense(1), (np.zeros((2, 1)), np.ones((2, 1)))
    loop = train.trainer(model, lambda t, p: scale * rv.mean((t - p) ** 2), optim.sgd(0.1))
    assert loop.run([batch], progress=False).metrics["loss"] == 2
    scale = 3.0
    assert loop.run([batch], progress=False).metrics["loss"] == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((400, 400), np.float32),
        lambda: np.zeros((400, 400)).T,
        lambda: np.zeros((400, 800), rv.bfloat16)[::-1, ::2],
    ],
)
@pytest.mark.parametrize("read", [lambda a: a, lambda a: a.astype(np.float32), lambda a: a[:100]])
def test_one_changed_element_of_a_large_array_gives_the_new_value(make, read):
    table = make()
    jitted = rv.jit(lambda row: rv.take(read(table), row, axis=0).sum())
    assert jitted(7) == 0
    assert traces_in(lambda: jitted(7)) == 0
    table[7, 3] = 5
    assert jitted(7) == 5


def test_a_loop_notices_one_changed_element_of_a_large_array():
    table = np.zeros(100_000, np.float32)
    model, batch = nn.Input("x") >> nn.Dense(1), (np.ones((2, 1), np.float32),) * 2
    loop = train.evaluator(model, lambda y, out: 0 * out.sum() + rv.sum(table))
    weights = model.init(batch[0])
    assert loop.run([batch], weights, progress=False).metrics["loss"] == 0
    table[3] = 5
    assert loop.run([batch], weights, progress=False).metrics["loss"] == 5


def test_only_an_array_that_is_slow_to_compare_gets_a_warning():
    data = np.zeros(17 << 20, np.uint8)
    assert rv.jit(lambda x: x * len(data))(1) == len(data)
    with pytest.warns(RuntimeWarning, match="reads data, .* 17 MiB.* rv.asarray"):
        assert rv.jit(lambda i: rv.take(data, i))(1) == 0


CACHES = [functools.cache, functools.lru_cache, functools.lru_cache(1)]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("size", [3, 100_000])
def test_a_change_to_a_cached_result_gives_the_new_value(cache, size):
    @cache
    def load(name):
        return {"rate": 2.0, "table": np.ones(size, np.float32)}

    jitted = rv.jit(lambda x: x * load("a")["rate"] * load("a")["table"].max())
    assert jitted(1.0) == 2
    assert traces_in(lambda: jitted(1.0)) == 0
    load("a")["rate"] = 3.0
    assert jitted(1.0) == 3
    load("a")["table"][2] = 5
    assert jitted(1.0) == 15


@pytest.mark.parametrize("cache", CACHES)
def test_clearing_a_cache_gives_the_new_value(cache):
    rates = iter([2.0, 3.0])
    rate = cache(lambda: next(rates))
    jitted = rv.jit(lambda x: x * rate())
    assert jitted(1.0) == 2
    rate.cache_clear()
    assert jitted(1.0) == 3


@pytest.mark.parametrize("cache", CACHES)
def test_other_entries_of_a_cached_method_outdate_no_trace(cache):
    class Ramps:
        @cache
        def of(self, size):
            return np.arange(size, dtype=np.float32)

    ramps = Ramps()
    jitted = rv.jit(lambda x: rv.sum(x * ramps.of(len(x))))
    assert [jitted(rv.ones(size)) for size in (2, 3)] == [1, 3]
    assert traces_in(lambda: [jitted(rv.ones(size)) for size in (2, 3, 2)]) == 0
    ramps.of(3)[0] = 4
    assert jitted(rv.ones(3)) == 7
