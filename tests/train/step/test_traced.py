"""What is traced and compiled, and what is kept alive."""

import functools
import gc
import weakref

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import (
    digest,
    examples,
    full_batches,
    full_trainer,
    quietly,
    small_trainer,
)

BATCHES = data.batches(examples(8), 4)


def test_nothing_compiles_after_the_first_epoch(backend, tmp_path):
    counts = []
    loop = full_trainer(patience=9).checkpoint(tmp_path)
    loop = loop.on("epoch_completed", lambda s: s.replace(learning_rate=s.learning_rate / 3))
    loop = loop.on("epoch_completed", lambda _: counts.append(rv.compile_stats()))
    quietly(loop, full_batches(), epochs=2)
    quietly(loop, full_batches(), epochs=3, resume=True)
    quietly(loop.from_state(train.load_state(tmp_path)), full_batches(), epochs=4)
    assert counts == [rv.compile_stats()] * 4


def test_a_sweep_of_loops_built_anew_traces_once():
    def run(rate, seed):
        batches = data.batches(examples(8, seed), 4, shuffle=True, seed=seed)
        return digest(quietly(small_trainer(optim.adam(rate), seed).metric("accuracy"), batches))

    first = run(0.1, 0)
    before = rv.compile_stats()
    assert len({run(rate, seed) for rate in (0.1, 0.2) for seed in (0, 1)} | {first}) == 4
    assert rv.compile_stats() == before


def test_a_trainer_on_arrays_compiles_one_graph():
    batches = data.batches(examples(10), 5)
    quietly(small_trainer(units=7), batches, epochs=0)
    before = rv.compile_stats()
    quietly(small_trainer(units=7).metric("accuracy"), batches, epochs=3)
    after = rv.compile_stats()
    assert after.compiles + after.disk_hits == before.compiles + before.disk_hits + 1


def test_own_code_is_traced_once_for_a_loop_and_never_shared():
    factor = [1.0]

    def loss(y, p):
        return rv.mean(p) * factor[0]

    def metric(y, p):
        return rv.mean(p) * factor[0]

    def figures():
        with_loss = quietly(small_trainer(optim.sgd(0), loss=loss), BATCHES).metrics["loss"]
        return with_loss, quietly(small_trainer().metric(metric), BATCHES).metrics["metric"]

    with rv.use_backend("numpy"):
        assert figures() == pytest.approx((1 / 3, 1 / 3))
        factor[0] = 3.0
        assert figures() == pytest.approx((1, 1))
        loop = small_trainer(loss=loss)
        quietly(loop, BATCHES)
        before = rv.compile_stats()
        quietly(loop.on("started", lambda _: None), BATCHES)
    assert rv.compile_stats() == before


def test_settings_that_are_in_the_graph_are_in_the_key():
    def smoothed(amount):
        return functools.partial(nn.losses.categorical_cross_entropy, label_smoothing=amount)

    loops = [
        small_trainer(),
        small_trainer(optim.adam(0.05, b1=0.5)),
        small_trainer(loss=smoothed(0.1)),
        small_trainer(loss=smoothed(0.2)),
        small_trainer().metric("accuracy"),
        small_trainer().metric("accuracy", "other"),
    ]
    with rv.use_backend("numpy"):
        assert len({digest(quietly(loop, BATCHES)) for loop in loops}) == len(loops)


def test_a_dropped_run_frees_everything_with_no_collector(tmp_path):
    def run():
        x, y = examples(8)
        x = x.copy()
        model = nn.Input("x") >> nn.Dense(5, activation="tanh") >> nn.Dense(3, activation="softmax")
        loop = train.trainer(model, "categorical_cross_entropy", optim.adam(0.05))
        loop = loop.validate(data.batches((x, y), 4)).early_stop("loss", restore_best=True)
        state = quietly(loop.checkpoint(tmp_path), data.batches((x, y), 4), overwrite=True)
        return [weakref.ref(item) for item in (x, loop, state, *rv.tree.leaves(state.weights))]

    run()
    gc.disable()
    try:
        assert [reference() for reference in run()] == [None] * 7
    finally:
        gc.enable()


def test_the_shared_cache_keeps_no_array_that_a_loop_closed_over():
    def run():
        weights = np.array([1.0, 2.0, 3.0])
        loss = functools.partial(nn.losses.categorical_cross_entropy, class_weight=weights)
        quietly(small_trainer(loss=loss), BATCHES)
        return weakref.ref(weights)

    reference = run()
    gc.collect()
    assert reference() is None


def test_memory_levels_off_over_many_different_models():
    def objects_after(widths):
        for units in widths:
            model = nn.Input("x") >> nn.Dense(units)
            quietly(train.trainer(model, lambda y, p: rv.sum(p), optim.sgd(0.1)), BATCHES)
            quietly(train.evaluator(model, "hinge"), [(x, np.ones((1, units)))], model.init(x))
        gc.collect()
        return sum(type(item) is rv.Graph for item in gc.get_objects())

    x = np.zeros((1, 4))
    with rv.use_backend("numpy"):
        full = objects_after(range(1, 151))
        assert objects_after(range(151, 171)) <= full
