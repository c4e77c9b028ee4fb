"""Traced code notices a change to data of any size, and pays nothing for what it does not read."""

import array
import collections
import concurrent.futures
import dataclasses
import functools
import io
import sys
import tracemalloc
import types

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import rich.console
import scipy.interpolate
import scipy.sparse
import torch
from PIL import Image
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ranvier as rv
from ranvier import nn, optim, train
from ranvier.transforms.reads import data, reachable, watching

pytestmark = pytest.mark.usefixtures("on_numpy")

MANY = 5000
LARGE = 100_000


def traces_in(action):
    before = rv.compile_stats().traces
    action()
    return rv.compile_stats().traces - before


def put(key, value=5, into=lambda holder: holder):
    return lambda holder: into(holder).__setitem__(key, value)


def frame():
    return pd.DataFrame(
        {
            "a": [1.0, 2.0],
            "text": ["x", "y"],
            "gaps": pd.array([1, None]),
            "kind": pd.Categorical(["u", "v"]),
            "day": pd.to_datetime(["2020", "2021"]),
            "cells": [[1], [2]],
        }
    )


def over_an_array(make):
    memory = np.ones(LARGE)
    return types.SimpleNamespace(memory=memory, data=make(memory))


def sgd_step(module):
    module(torch.ones(2)).sum().backward()
    torch.optim.SGD(module.parameters(), 0.5).step()


def with_gradient():
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    return [weight]


def fitted(model):
    return model.fit([[0.0], [2.0]])


def read_only_view(memory):
    view = memory[:]
    view.flags.writeable = False
    return view


def large():
    return np.ones((LARGE // 10, 10))


def vocabulary():
    return {str(number): number for number in range(MANY)}


def rename_last(words):
    words["new"] = words.pop(str(MANY - 1))


def through_memory(holder):
    holder.memory[7] = 5


def total(values):
    return sum(map(float, values))


def helper(_, *, values):
    alias = values
    return alias[3, 7]


def on_a_thread(values):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: values.sum()).result()


FRAMES = {
    "cell": (frame, lambda h: h["a"].sum(), put((1, "a"), into=lambda h: h.loc)),
    "column": (frame, lambda h: h.a.sum(), put("a")),
    "behind its back": (frame, lambda h: h.a.sum(), put(0, into=lambda h: h["a"].array)),
    "by place": (frame, lambda h: h.iloc[1, 0], put((1, 0), into=lambda h: h.iat)),
    "whole": (frame, lambda h: h.sum(numeric_only=True)["a"], put((1, "a"), 7, lambda h: h.loc)),
    "text": (frame, lambda h: h.text.nunique(), put((1, "text"), "x", lambda h: h.loc)),
    "gaps": (frame, lambda h: h.count().sum(), put((1, "gaps"), into=lambda h: h.loc)),
    "kind": (frame, lambda h: h.kind.nunique(), put((1, "kind"), "u", lambda h: h.loc)),
    "day": (frame, lambda h: h.at[1, "day"].year, put("day", pd.Timestamp("1999"))),
    "list in a cell": (frame, lambda h: sum(h.cells[0]), lambda h: h.cells[0].append(1)),
    "beside a file": (
        lambda: pd.DataFrame({"a": [1], "file": [sys.__stdout__], "b": ["x"]}),
        lambda h: h.sum(numeric_only=True).sum(),
        put((0, "a"), into=lambda h: h.loc),
    ),
    "beside an object": (
        lambda: pl.DataFrame({"a": [1], "b": pl.Series([sys.__stdout__], dtype=pl.Object)}),
        lambda h: h.row(0)[0],
        put((0, "a")),
    ),
    "rows": (lambda: pd.DataFrame({"a": [1, 2]}), len, put(2, 0, lambda h: h.loc)),
    "names": (frame, lambda h: len(h.columns), put("new")),
    "labels": (lambda: pd.Series([1, 2]), lambda h: h[0], lambda h: setattr(h, "index", [1, 0])),
    "polars": (lambda: pl.DataFrame({"a": [1, 2]}), lambda h: h.sum().item(), put((1, "a"))),
    "polars column": (lambda: pl.DataFrame({"a": [1, 2]}), lambda h: h["a"].sum(), put((1, "a"))),
    "polars series": (lambda: pl.Series([1, 2]), total, lambda h: h.extend(pl.Series([1]))),
    "polars on numpy": (lambda: over_an_array(pl.Series), lambda h: h.data.sum(), through_memory),
    "arrow on numpy": (
        lambda: over_an_array(lambda memory: pa.table({"a": memory})),
        lambda h: h.data["a"].to_numpy().sum(),
        through_memory,
    ),
}

TENSORS = {
    "tensor": (lambda: torch.ones(3), total, lambda h: h.mul_(2)),
    "through data": (lambda: torch.ones(3), total, put(1, into=lambda h: h.data)),
    "through numpy": (lambda: torch.ones(3), lambda h: h[1], put(1, into=lambda h: h.numpy())),
    "strided bfloat16": (lambda: torch.ones(6, dtype=torch.bfloat16)[::2], total, put(2)),
    "grown": (lambda: torch.ones(3), lambda h: h.size(0) + h.dim(), lambda h: h.resize_(99)),
    "sparse tensor": (lambda: torch.eye(2).to_sparse(), lambda h: h.sum(), lambda h: h.mul_(2)),
    "gradient": (
        with_gradient,
        lambda h: sum(w.grad.sum() for w in h),
        lambda h: h[0].grad.zero_(),
    ),
    "weight": (lambda: torch.nn.Linear(2, 1), lambda h: h.weight.detach().sum(), sgd_step),
    "module": (
        lambda: torch.nn.Sequential(torch.nn.Linear(2, 1)),
        lambda h: h(torch.ones(2)).item(),
        sgd_step,
    ),
    "setting": (
        lambda: torch.nn.LeakyReLU(0.5),
        lambda h: h(torch.tensor(-1.0)),
        lambda h: setattr(h, "negative_slope", 0.25),
    ),
}

OTHERS = {
    "sparse": (lambda: scipy.sparse.eye_array(2).tocsr(), lambda h: h.sum(), put((1, 1))),
    "sparse lists": (lambda: scipy.sparse.eye_array(2).tolil(), lambda h: h.sum(), put((0, 1))),
    "sparse dict": (lambda: scipy.sparse.eye_array(2).todok(), lambda h: h.sum(), put((0, 1))),
    "scaler": (
        lambda: fitted(StandardScaler()),
        lambda h: h.transform([[3.0]]).item(),
        lambda h: h.partial_fit([[9.0]]),
    ),
    "pipeline": (
        lambda: fitted(make_pipeline(StandardScaler())),
        lambda h: h.transform([[3.0]]).item(),
        put(0, into=lambda h: h[0].mean_),
    ),
    "spline": (
        lambda: scipy.interpolate.make_interp_spline([0, 1], [0.0, 1.0], k=1),
        lambda h: h(0.5),
        put(1, into=lambda h: h.c),
    ),
    "image": (lambda: Image.new("L", (2, 2)), np.sum, lambda h: h.putpixel((1, 1), 9)),
    "array.array": (lambda: array.array("d", [1]), total, lambda h: h.append(1)),
    "bytearray": (lambda: bytearray(3), total, put(2)),
    "memoryview": (lambda: memoryview(bytearray(4))[::2], total, put(1)),
    "deque": (lambda: collections.deque(range(MANY)), total, put(-1)),
    "mask": (lambda: np.ma.ones(MANY), lambda h: h[:9].sum(), put(1, np.ma.masked)),
    "objects": (lambda: np.array([{"k": 1}]), lambda h: h[0]["k"], put("k", into=lambda h: h[0])),
    "view of a dict": (
        lambda: (lambda own: (own, types.MappingProxyType(own)))({"k": 1}),
        lambda h: h[1]["k"],
        put("k", into=lambda h: h[0]),
    ),
}

LARGE_ONES = {
    "vocabulary": (vocabulary, lambda h: sum(h[w] for w in ["4999"]), put("4999")),
    "a key": (vocabulary, lambda h: sum(map(len, h)), rename_last),
    "membership": (vocabulary, lambda h: "new" in h, rename_last),
    "default": (vocabulary, lambda h: h.get("new", 0), rename_last),
    "list": (lambda: [0.0] * MANY, lambda h: np.signbit(h).sum(), put(-1, -0.0)),
    "set": (lambda: set(range(MANY)), total, lambda h: (h.remove(MANY - 1), h.add(MANY))),
    "records": (
        lambda: [({"k": [1]},) for _ in range(MANY)],
        lambda h: sum(record["k"][0] for (record,) in h),
        put(0, into=lambda h: h[-1][0]["k"]),
    ),
    "objects": (
        lambda: [types.SimpleNamespace(k=1) for _ in range(MANY)],
        lambda h: sum(item.k for item in h),
        lambda h: setattr(h[-1], "k", 5),
    ),
    "after a long list": (
        lambda: [[0] * MANY, [1]],
        lambda h: sum(map(sum, h)),
        put(0, into=lambda h: h[1]),
    ),
    "row": (large, lambda h: h[3].sum(), put((3, 7))),
    "slices": (large, lambda h: h[: MANY // 2, 7:].sum(), put((3, 7))),
    "mean": (large, lambda h: h.mean(), put((3, 7))),
    "passed on": (large, lambda h: helper(0, values=h), put((3, 7))),
    "each row": (large, lambda h: sum(h[i, 7] for i in range(5)), put((3, 7))),
    "either": (large, lambda h: (h if MANY else h.T)[3, 7], put((3, 7))),
    "on a thread": (large, on_a_thread, put((3, 7))),
    "dates": (lambda: np.zeros(LARGE, "M8[D]"), lambda h: h.max().astype(int), put(7)),
    "read-only view": (
        lambda: over_an_array(read_only_view),
        lambda h: h.data.sum(),
        through_memory,
    ),
}

CASES = [
    pytest.param(*case, id=name)
    for table in (FRAMES, TENSORS, OTHERS, LARGE_ONES)
    for name, case in table.items()
]


@pytest.mark.parametrize(("make", "read", "change"), CASES)
def test_a_change_in_place_gives_the_new_value(make, read, change):
    holder = make()

    def plain(x):
        return x * float(read(holder))

    jitted, x = rv.jit(plain), rv.ones((), rv.float64)
    old = jitted(x)
    assert traces_in(lambda: jitted(x)) == 0
    change(holder)
    assert jitted(x) == plain(x) != old
    assert traces_in(lambda: jitted(x)) == 0


@pytest.mark.parametrize("make", [torch.tensor, pl.Series])
def test_a_static_argument_that_is_changed_in_place_gives_the_new_value(make):
    jitted, values = rv.jit(lambda x, values: x * total(values), static=1), make([1.0, 2.0])
    assert jitted(1.0, values) == 3
    values[0] = 5
    assert jitted(1.0, values) == 7


def test_a_module_of_pytorch_does_not_make_all_of_pytorch_the_users_code():
    code, _ = reachable(torch.nn.Linear(1, 1))
    assert not code


def test_an_array_that_is_too_large_to_copy_is_hashed(monkeypatch):
    monkeypatch.setattr(data, "_MOST_COPIED_BYTES", 1000)
    table = np.ones((1000, 1000))[:, ::2]
    jitted = rv.jit(lambda x: x * table.max())
    assert kept_bytes(lambda: jitted(1.0)) < table.nbytes // 10
    assert traces_in(lambda: jitted(1.0)) == 0
    table[-1, -1] = 5
    assert jitted(1.0) == 5


def test_a_trace_that_uses_an_earlier_one_watches_its_data():
    table = large()
    inner = rv.jit(lambda x: x * table.max())
    outer, x = rv.jit(lambda x: inner(x) + 1), rv.ones(())
    assert (inner(x), outer(x)) == (1, 2)
    table[3, 7] = 5
    assert outer(x) == 6


def test_a_key_that_the_code_moves_along_is_not_trusted():
    class Reader:
        table, row = large(), 0

        def go_to(self, row):
            self.row = row

        def current(self):
            return self.table[self.row].sum()

        def scale(self, x):
            self.go_to(3)
            x *= self.current()
            self.go_to(0)
            return x

    jitted = rv.jit(Reader().scale)
    assert jitted(1.0) == 10
    Reader.table[3, 7] = 5
    assert jitted(1.0) == 14


def test_a_debugger_stays_in_place_and_changes_are_still_noticed():
    table, before = large(), sys.gettrace()
    jitted = rv.jit(lambda x: x * table.max())
    sys.settrace(debugger := lambda *_: None)
    try:
        assert jitted(1.0) == 1
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    table[3, 7] = 5
    assert jitted(1.0) == 5


def test_predict_a_loss_and_a_metric_notice_a_change():
    rates, for_loss, for_metric = pd.Series([2.0]), large(), large()
    model = nn.Input("x") >> nn.Lambda(lambda x: x * float(rates.sum()))
    x = np.ones((2, 1), np.float32)
    weights = model.init(x)
    loop = train.evaluator(model, lambda y, out: rv.mean(out) * float(for_loss.max()))
    loop = loop.metric(lambda y, out: rv.mean(out) * float(for_metric.max()), "scaled")

    def figures():
        metrics = loop.run([(x, x)], weights, progress=False).metrics
        return model.predict(weights, x)[0, 0], metrics["loss"], metrics["scaled"]

    assert figures() == (2, 2, 2)
    for_metric[3, 7] = 5
    assert figures() == (2, 2, 10)
    for_loss[3, 7] = 4
    assert figures() == (2, 8, 10)
    rates[0] = 1
    assert figures() == (1, 4, 5)


def kept_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def cost_of(function):
    with watching(function) as reads:
        function()
    return sum(place.cost for place in reads.places)


@dataclasses.dataclass
class Config:
    table: np.ndarray
    rate: float = 0.5

    def __getitem__(self, row):
        return self.table[row]

    def __len__(self):
        return len(self.table)


def rate_in(settings):
    alias = settings
    return alias["rate"] * alias.get("decay", 1) if "rate" in alias else 0


def in_a_branch(table):
    if table is None:
        return table.sum()
    return 0


def frozen():
    table = large()
    table.flags.writeable = False
    return table


def in_a_dict():
    return {"rate": 0.5, "table": large()}


UNREAD = {
    "length": (large, lambda h: len(h) + h.shape[1] + h.ndim),
    "one row": (large, lambda h: h[MANY].sum()),
    "branch not taken": (large, in_a_branch),
    "function not called": (large, lambda h: lambda: h.sum()),
    "dataclass": (lambda: Config(large()), lambda h: next(iter([h])).rate * len(h)),
    "dict": (in_a_dict, lambda h: rate_in(h)),
    "one word": (vocabulary, lambda h: h["7"] + len(h)),
    "columns": (lambda: pd.DataFrame(large()), lambda h: len(h.columns) + h.shape[0]),
    "tensor's size": (lambda: torch.ones(LARGE), lambda h: h.size(0)),
    "one parameter": (lambda: torch.nn.Linear(LARGE, 1), lambda h: h.bias.item()),
    "loader": (lambda: torch.utils.data.DataLoader(large()), lambda h: len(h) * h.batch_size),
    "read-only": (frozen, np.sum),
    "a tensor's memory": (lambda: np.asarray(rv.ones(LARGE) + 1), np.sum),
    "tuple": (lambda: tuple((number, "word") for number in range(MANY)), lambda h: max(h)),
}


@pytest.mark.parametrize(("make", "read"), UNREAD.values(), ids=UNREAD)
def test_what_is_not_read_or_cannot_change_is_not_compared(make, read):
    assert cost_of(functools.partial(read, make())) < 20_000


def test_the_matrix_of_an_initializer_is_not_copied():
    matrix = np.ones((1000, 500), np.float32)

    class Pretrained(nn.Layer):
        def apply(self, scope, x):
            return x @ scope.param("kernel", matrix.shape, lambda *_: matrix)

    model, x = nn.Input("x") >> Pretrained(), np.ones((1, 1000), np.float32)
    weights = model.init(x)
    model.predict(weights, x)
    train.trainer(model, "mean_squared_error", optim.sgd(0.1)).run(
        [(x, x[:, :500])], progress=False
    )
    costs = [taken.cost for key, taken in data._snapshots.items() if key[0] == id(matrix)]
    assert costs == [0]


def test_traces_share_one_copy():
    table = large()
    jitted = rv.jit(lambda x: x * table.max())
    assert kept_bytes(lambda: [jitted(rv.ones(n)) for n in range(1, 5)]) < 2 * table.nbytes


def test_a_long_log_and_a_writer_trace_nothing():
    log, console = [0] * MANY, rich.console.Console(file=io.StringIO(), record=True)

    def noisy(x):
        log.append(x.shape)
        console.print("tracing")
        return x

    jitted = rv.jit(noisy)
    for _ in range(3):
        jitted(rv.ones(1)), jitted(rv.ones(2)), console.print("a step")
    assert len(log) == MANY + 2
