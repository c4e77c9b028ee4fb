"""Epochs that no handler watches go several to a call, and nobody can tell."""

import signal

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, train
from ranvier.data.draws import draws
from ranvier.train.run.stretches import Stretches
from ranvier.train.step.stepper import Stepper
from tests.train.loops import COUNTER, digest, examples, quietly, small_trainer

ROWS = np.arange(12)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """How many epochs each call of a stretch ended. The clock cuts no stretch short."""
    found, take_all = [], Stepper.take_all

    def noting(self, state, count, spent, epochs=0):
        found.append(epochs)
        return take_all(self, state, count, spent, epochs)

    monkeypatch.setattr("ranvier.train.step.stepper.SECONDS_PER_CALL", 1e6)
    monkeypatch.setattr("ranvier.train.run.stretches._MOST_SECONDS", 1e6)
    monkeypatch.setattr("ranvier.train.handlers.progress._SECONDS_BETWEEN_PLAIN_LINES", 1e6)
    monkeypatch.setattr(Stepper, "take_all", noting)
    return found


def watched(loop):
    return loop.on("epoch_completed", lambda state: None)


@pytest.mark.parametrize(
    ("rows", "iterations", "expected"),
    [
        (8, None, [16, 3]),
        (10, None, [0, 1] * 19),
        (10, 1, [16, 3]),
    ],
    ids=["shuffled", "short last batch", "capped"],
)
def test_bits_history_and_display_are_those_of_an_epoch_a_call(
    backend, calls, capsys, rows, iterations, expected
):
    def run(loop):
        batches = data.batches(examples(rows), 4, shuffle=True)
        state = loop.run(batches, epochs=20, iterations=iterations)
        return digest(state), state.metrics, capsys.readouterr().out

    loop = small_trainer().metric("accuracy")
    one_by_one = run(watched(loop))
    assert not calls
    assert run(loop) == one_by_one
    assert calls == expected


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        (data.batches(np.arange(9000), 3000), [7]),
        (data.batches(np.arange(9000), 3000, shuffle=True, seed=3), [3, 3, 1]),
        (draws(np.arange(50), np.ones(50), 3000, steps=45, seed=0), []),
    ],
    ids=["in order", "shuffled", "in two windows"],
)
def test_each_step_has_the_rows_and_the_key_of_a_batch_that_is_passed_in(calls, batches, expected):
    def step(carry, x, key):
        noise = rv.random.randint(key, (), 0, 9)
        return (carry * 7 + rv.sum(x * rv.arange(3000)) + noise) % 100_003, {"carry": carry}

    loop = train.Loop(step, lambda x, key: 0)
    assert digest(quietly(loop, batches, epochs=8)) == digest(
        quietly(loop, batches.epoch, epochs=8)
    )
    assert calls == expected


@pytest.mark.parametrize(
    ("event", "options", "steps"),
    [
        ("iteration_started", {"every": 25}, [24, 49]),
        ("iteration_completed", {"every": 24}, [24, 48]),
        ("iteration_completed", {"once": 31}, [31]),
        ("epoch_started", {"every": 5}, [24, 54]),
        ("epoch_completed", {"every": 4}, [24, 48]),
    ],
)
def test_a_stretch_stops_for_a_handler(calls, event, options, steps):
    seen = []
    quietly(COUNTER.on(event, seen.append, **options), data.batches(ROWS, 2), epochs=10)
    assert calls
    assert [(s.step, s.carry.item(), len(s.history)) for s in seen] == [
        (step, np.tile(ROWS, 10)[: 2 * step].sum(), s.epoch)
        for step, s in zip(steps, seen, strict=True)
    ]


def test_a_stretch_sees_a_value_that_a_handler_has_changed(calls):
    settings = {"stride": 1}
    loop = train.Loop(lambda n, x, key: (n + settings["stride"], {}), lambda x, key: 0)
    loop = loop.on("epoch_completed", lambda state: settings.update(stride=100), once=3)
    with rv.use_backend("numpy"):
        assert quietly(loop, data.batches(ROWS, 12), epochs=7).carry.item() == 403
    assert calls == [2, 4]


def test_a_metric_that_adds_up_an_array_has_the_same_bits_in_a_stretch(calls):
    """With so many columns, XLA orders the sums one way in the step and another way outside it."""

    def step(n, x, key):
        return n + 1, {"y_true": x, "y_pred": x * rv.sin(n * 1.0) + 0.1}

    loop = train.Loop(step, lambda x, key: 0).metric("r2")
    batches = data.batches(np.random.default_rng(0).standard_normal((8, 8000), np.float32), 4)
    with rv.use_backend("xla"):
        one_by_one = quietly(watched(loop), batches, epochs=12)
        assert quietly(loop, batches, epochs=12).history == one_by_one.history
    assert calls == [1] * 11


@pytest.mark.parametrize(("size", "passed"), [(4, [15, 15, 6]), (5, [0] * 38)])
def test_a_stretch_that_proves_slow_is_cut_short(monkeypatch, size, passed):
    def noting(self, last_epoch):
        found.append(len(rows := take(self, last_epoch)))
        return rows

    found, take, batches = [], Stretches.take, data.batches(ROWS, size, shuffle=True)
    with rv.use_backend("numpy"):
        one_by_one = quietly(watched(COUNTER), batches, epochs=40)
        monkeypatch.setattr("ranvier.train.run.stretches._MOST_SECONDS", 0)
        monkeypatch.setattr(Stretches, "take", noting)
        assert digest(quietly(COUNTER, batches, epochs=40)) == digest(one_by_one)
    assert found[1 : 1 + len(passed)] == passed


def _failing(carry, x, key):
    """Step 14 goes wrong in the way that the batch names. Each of them lasts for an epoch."""
    now = (carry["n"] >= 13) & (carry["n"] < 16)
    loss, weight, index, figure = (now & (x[0] == way) for way in range(4))
    new = {"n": carry["n"] + 1, "params": rv.where(weight, np.inf, 1.0)}
    value = rv.take(rv.ones(2), rv.where(index, 5, 0))
    return new, {"loss": rv.where(loss, np.nan, value), "other": rv.where(figure, np.nan, 0.0)}


FAILING = train.Loop(_failing, lambda x, key: {"n": 0, "params": 1.0}).stop_on_non_finite("other")


@pytest.mark.parametrize("way", range(4), ids=["loss", "weight", "index", "monitor"])
def test_a_run_fails_as_it_does_with_an_epoch_a_call(backend, calls, way):
    def failure(loop):
        with pytest.raises(rv.Error) as caught:
            quietly(loop, data.batches(np.full(4, way), 1), epochs=9)
        return str(caught.value), digest(caught.value.state)

    assert failure(FAILING) == failure(watched(FAILING))
    assert calls == [8]


def test_an_infinity_by_design_costs_one_stretch(calls):
    def step(carry, x, key):
        return {"least": rv.minimum(carry["least"], np.inf), "n": carry["n"] + 1}, {}

    loop = train.Loop(step, lambda x, key: {"least": np.inf, "n": 0})
    state = quietly(loop, data.batches(ROWS, 6), epochs=9)
    assert (state.carry["n"].item(), len(state.history), calls) == (18, 9, [8])


def test_a_step_that_calls_back_is_never_taken_twice(calls):
    def step(n, x, key):
        rv.debug.callback(lambda n: seen.append(n.item()), n)
        return n + 1, {"loss": 1 / (n - 5.0)}

    seen = []
    with pytest.raises(train.NonFiniteError):
        quietly(train.Loop(step, lambda x, key: 0), data.batches(ROWS, 12), epochs=9)
    assert (seen, calls) == (list(range(6)), [])


def test_nor_is_one_that_calls_back_only_for_a_short_batch_that_has_yet_to_come(calls):
    def step(n, x, key):
        if len(x) < 8:
            rv.debug.callback(lambda n: seen.append(n.item()), n)
        return n + 1, {"loss": 1 / (n - 5.0)}

    seen = []
    loop = train.Loop(step, lambda x, key: 0)
    loop = loop.on("iteration_completed", lambda state: state.halt_epoch(), once=1)
    with rv.use_backend("numpy"), pytest.raises(train.NonFiniteError):
        quietly(loop, data.batches(ROWS, 8), epochs=9)
    assert (seen, calls) == ([2, 4], [])


@pytest.mark.parametrize(("signals", "epoch"), [(1, 5), (2, 1)])
def test_ctrl_c_in_a_stretch_leaves_a_state_to_go_on_from(monkeypatch, signals, epoch):
    loop, batches = small_trainer(), data.batches(examples(8), 4, shuffle=True)
    unbroken, log = quietly(loop, batches, epochs=9), Stepper.log

    def interrupted(self, epochs):
        for _ in range(signals):
            signal.raise_signal(signal.SIGINT)
        return log(self, epochs)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(Stepper, "log", interrupted)
        quietly(loop.on("epoch_completed", lambda state: None, once=5), batches, epochs=9)
    signal.signal(signal.SIGINT, inherited)
    assert caught.value.state.epoch == epoch
    assert digest(quietly(loop.from_state(caught.value.state), batches, epochs=9)) == digest(
        unbroken
    )
