"""A state that one handler keeps has yet to be seen by those chained after it."""

import pickle

import pytest

from ranvier import train
from tests.train.loops import COUNTER, digest, quietly

pytestmark = pytest.mark.usefixtures("on_numpy")


def tripled(state):
    return state.replace(carry=state.carry * 3)


@pytest.mark.parametrize("keeps_again", [False, True])
@pytest.mark.parametrize(
    "event",
    ["started", "epoch_started", "iteration_started", "iteration_completed", "epoch_completed"],
)
def test_each_handler_sees_each_event_once(event, keeps_again):
    kept = []

    def build(keeps):
        loop = COUNTER.on(event, lambda state: state.replace(carry=state.carry + 1))
        if keeps:
            loop = loop.on(event, lambda state: kept.append(pickle.dumps(state)))
        loop = loop.on(event, tripled).on(event, lambda s: s.replace(carry=s.carry - s.step), 2)
        return loop.on(event, lambda state: state.replace(carry=state.carry + 5))

    unbroken = quietly(build(True), [1, 2], epochs=2)
    for state in map(pickle.loads, list(kept)):
        continued = quietly(build(keeps_again).from_state(state), [1, 2], epochs=2)
        assert digest(continued) == digest(unbroken)


def test_a_later_handler_sets_its_figure_before_early_stopping_reads_it(tmp_path):
    def score(state):
        return state.replace(metrics={**state.metrics, "score": [3, 1, 2, 2, 0][state.epoch - 1]})

    def build(loop):
        return loop.on("epoch_completed", score).early_stop("score", 2, mode="min")

    path = tmp_path / "state.safetensors"
    saving = COUNTER.on("epoch_completed", lambda state: train.save_state(path, state), once=2)
    unbroken = quietly(build(saving), [1], epochs=5)
    continued = quietly(build(COUNTER).from_state(train.load_state(path)), [1], epochs=5)
    assert (digest(continued), continued.memory) == (digest(unbroken), unbroken.memory)


def test_a_handler_before_the_one_that_kept_the_state_is_not_taken_for_a_later_one():
    kept = []
    first = COUNTER.on("epoch_completed", lambda state: state.replace(carry=state.carry * 3))
    loop = first.on("epoch_completed", kept.append).on("epoch_completed", lambda s: s.halt())
    quietly(loop, [1])
    assert quietly(first.from_state(kept[0]), [1], epochs=2).carry == 12
