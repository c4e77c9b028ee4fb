"""A training loop on xla gives its state's buffers to the next call, and nobody can tell."""

import signal

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, train
from ranvier.train.stepper import Stepper
from tests.train.loops import bits, digest, examples, quietly, small_trainer


@pytest.fixture(autouse=True)
def on_xla_with_ctrl_c():
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with rv.use_backend("xla"):
        yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def given(monkeypatch):
    """The state that each call was given."""
    states, advance = [], Stepper.advance

    def noting(self, state, *arguments, **options):
        states.append(state)
        return advance(self, state, *arguments, **options)

    monkeypatch.setattr(Stepper, "advance", noting)
    return states


def is_gone(state):
    return any(leaf.ndim and leaf._buffer.is_deleted() for leaf in state._leaves)


@pytest.mark.parametrize("as_list", [False, True])
def test_only_states_that_nobody_saw_are_used_up(given, as_list):
    batches = data.batches(examples(10), 4)
    batches = list(batches) if as_list else batches
    loop, seen = small_trainer(), []
    weights = quietly(loop, batches, epochs=0).weights
    before = bits(weights)
    last = quietly(loop.on("epoch_completed", seen.append), batches, weights, epochs=3)
    assert [is_gone(state) for state in given] == [state.iteration > 0 for state in given]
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


def test_two_ctrl_cs_wait_for_the_state_that_replaces_a_spent_one(monkeypatch):
    loop, batches, advance = small_trainer(), list(data.batches(examples(16), 4)), Stepper.advance
    unbroken = quietly(loop, batches)

    def interrupted(self, state, *arguments, **options):
        advanced = advance(self, state, *arguments, **options)
        if state.step == 2:
            assert is_gone(state)
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return advanced

    monkeypatch.setattr(Stepper, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        quietly(loop, batches)
    assert caught.value.state.step == 3
    assert digest(quietly(loop.from_state(caught.value.state), batches)) == digest(unbroken)


def test_nothing_is_used_up_beside_a_programs_own_signal_handler(given):
    signal.signal(signal.SIGINT, lambda *_: None)
    quietly(small_trainer(), list(data.batches(examples(16), 4)))
    assert [is_gone(state) for state in given] == [False] * 4
