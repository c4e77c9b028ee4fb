"""A training loop gives its state's buffers to the next call, and nobody can tell."""

import gc
import math
import signal
import tempfile
from unittest import mock

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, train
from ranvier.train.run import guard, spill
from ranvier.train.step.stepper import Stepper
from tests.systems import IS_WINDOWS
from tests.train.loops import bits, digest, examples, quietly, small_trainer


@pytest.fixture(autouse=True, params=["native", "xla"])
def with_ctrl_c(request, monkeypatch):
    monkeypatch.setattr(guard, "_SECONDS_BETWEEN_COPIES", math.inf)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with rv.use_backend(request.param):
        yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def calls(monkeypatch):
    """For each call, the steps of its epoch before it, and whether it used up its state."""
    found, advance = [], Stepper.advance

    def noting(self, state, *arguments):
        advanced = advance(self, state, *arguments)
        found.append((state.iteration, self.has_used_up(state)))
        return advanced

    monkeypatch.setattr(Stepper, "advance", noting)
    return found


@pytest.mark.parametrize("as_list", [False, True])
def test_only_states_that_nobody_saw_are_used_up(calls, as_list):
    batches = data.batches(examples(10), 4)
    batches = list(batches) if as_list else batches
    loop, seen = small_trainer(), []
    weights = quietly(loop, batches, epochs=0).weights
    before = bits(weights)
    last = quietly(loop.on("epoch_completed", seen.append), batches, weights, epochs=3)
    assert all(is_used_up == (iteration > 0) for iteration, is_used_up in calls)
    assert bits(weights) == before

    stepwise = []
    quietly(loop.on("iteration_completed", stepwise.append), batches, weights, epochs=3)
    expected = [bits(state.weights) for state in stepwise[2::3]]
    assert [bits(state.weights) for state in seen] == expected
    assert bits(last.weights) == expected[-1]
    streamed = list(loop.stream(batches, weights, epochs=3, progress=False))
    assert [bits(state.weights) for state in streamed] == expected


def test_a_carry_may_repeat_a_value_drop_one_or_be_empty():
    def step(carry, x, key):
        return (carry[1] + x, carry[1] + x, x, carry[3] + 1), {}

    loop = train.Loop(step, lambda x, key: (x, x, x, rv.zeros(0)))
    state = quietly(loop, [np.full(2, n) for n in (1, 2, 3, 4)])
    assert [x.tolist() for x in state.carry] == [[11, 11], [11, 11], [4, 4], []]


def test_steps_between_handlers_are_taken_in_place(calls):
    loop = small_trainer().on("iteration_completed", lambda state: None, every=4)
    quietly(loop, list(data.batches(examples(32), 4)))
    assert [is_used_up for _, is_used_up in calls] == [False, True, True, False] * 2


def wide_loop():
    """Its carry is large enough to have memory of its own. A batch of NaN spoils only that."""

    def step(carry, x, key):
        return {"params": carry["params"] * 0.5 + x}, {"loss": rv.sum(carry["params"])}

    return train.Loop(step, lambda x, key: {"params": rv.zeros(1 << 18)})


@pytest.mark.parametrize("with_ctrl_c", ["native"], indirect=True)
def test_a_large_state_is_in_memory_once(monkeypatch):
    places, advance, batches = set(), Stepper.advance, [1.0, 2.0, 3.0]
    expected = digest(quietly(wide_loop(), batches, epochs=3))

    def noting(self, state, *arguments):
        advanced = advance(self, state, *arguments)
        places.add(advanced.leaves.moved.addresses[0])
        return advanced

    monkeypatch.setattr(Stepper, "advance", noting)
    monkeypatch.setattr(spill, "_LEAST_BYTES", 1)
    assert digest(quietly(wide_loop(), batches, epochs=3)) == expected
    assert len(places) == 1

    seen, views = [], []
    quietly(wide_loop().on("epoch_completed", seen.append), batches, epochs=2)
    viewing = wide_loop().on(
        "epoch_completed", lambda s: views.append(np.asarray(s.carry["params"]))
    )
    quietly(viewing, batches, epochs=2)
    assert [s.carry["params"][0].item() for s in seen] == [x[0] for x in views] == [4.25, 4.78125]


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("with_ctrl_c", ["native"], indirect=True)
def test_a_spoilt_large_state_is_found_again(monkeypatch, tmp_path, has_room):
    monkeypatch.setattr(spill, "_LEAST_BYTES", 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path if has_room else tmp_path / "absent"))
    loop = wide_loop().on("iteration_completed", lambda state: None, once=2)
    with pytest.raises(train.NonFiniteError) as caught:
        quietly(loop, [1.0, 2.0, 3.0, math.nan, 1.0, 1.0])
    assert caught.value.state.step == 3
    np.testing.assert_array_equal(caught.value.state.carry["params"], 4.25)
    if IS_WINDOWS:  # There the file keeps its name for as long as it is mapped.
        del caught
        gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("mebibytes_free", "files"), [(2, 0), (8, 1)])
@pytest.mark.parametrize("with_ctrl_c", ["native"], indirect=True)
def test_a_large_state_leaves_room_on_the_disk_for_checkpoints(monkeypatch, mebibytes_free, files):
    monkeypatch.setattr(spill, "_LEAST_BYTES", 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: mock.Mock(free=mebibytes_free << 20))
    with mock.patch("tempfile.TemporaryFile", wraps=tempfile.TemporaryFile) as opened:
        state = quietly(wide_loop(), [1.0, 2.0, 3.0], epochs=2)
    assert (opened.call_count, state.carry["params"][0].item()) == (files, 4.78125)


@pytest.mark.parametrize("least_spilled", [1, math.inf])
@pytest.mark.parametrize(("seconds", "step"), [(math.inf, 0), (0, 2)])
def test_a_stop_that_spoils_the_state_falls_back_on_a_recent_one(
    monkeypatch, seconds, step, least_spilled
):
    monkeypatch.setattr(spill, "_LEAST_BYTES", least_spilled)
    loop, batches, advance = small_trainer(), list(data.batches(examples(16), 4)), Stepper.advance
    unbroken = quietly(loop, batches)

    def interrupted(self, state, *arguments):
        advanced = advance(self, state, *arguments)
        if state.step == 3 and not stops:
            stops.append(self.has_used_up(state))
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return advanced

    stops = []
    monkeypatch.setattr(guard, "_SECONDS_BETWEEN_COPIES", seconds)
    monkeypatch.setattr(guard, "_COPIED_BYTES_A_SECOND", math.inf)
    monkeypatch.setattr(Stepper, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        quietly(loop, batches)
    assert (stops, caught.value.state.step) == ([True], step)
    assert digest(quietly(loop.from_state(caught.value.state), batches)) == digest(unbroken)


@pytest.mark.parametrize("fault", ["feature", "label"])
@pytest.mark.parametrize("with_ctrl_c", ["native"], indirect=True)
def test_a_step_that_fails_leaves_the_state_before_it(fault):
    batches = [tuple(map(np.array, batch)) for batch in data.batches(examples(24), 4)]
    expected = quietly(small_trainer(), batches, iterations=4)
    x, y = batches[4]
    batches[4] = (x * np.nan, y) if fault == "feature" else (x, y + 9)
    with pytest.raises(rv.Error) as caught:
        quietly(small_trainer(), iter(batches))
    assert caught.value.state.step == 4
    assert bits(caught.value.state.carry) == bits(expected.carry)


@pytest.mark.parametrize("with_ctrl_c", ["native"], indirect=True)
def test_one_ctrl_c_stops_an_endless_step_and_keeps_the_steps_before_it():
    def step(total, x, key):
        rv.debug.callback(lambda x: x == 0 and signal.raise_signal(signal.SIGINT), x)
        return total + rv.while_loop(lambda n: n < 8, lambda n: n + x, x), {}

    with pytest.raises(KeyboardInterrupt) as caught:
        quietly(train.Loop(step, lambda x, key: 0), [1, 2, 4, 0, 1])
    assert (caught.value.state.step, caught.value.state.carry.item()) == (3, 24)
