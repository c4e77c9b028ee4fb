"""Validation, early stopping and lowering the rate."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, train
from tests.train.loops import (
    COUNTER,
    bits,
    examples,
    full_batches,
    full_trainer,
    quietly,
    scripted,
    small_trainer,
)

BATCHES = data.batches(examples(8), 4)


@pytest.mark.parametrize(
    ("losses", "options", "last", "best"),
    [
        ([5, 3, 4, 4, 4, 1], {"patience": 3}, 5, 2),
        ([3, 1, 2], {"patience": 10}, 3, 2),
        ([3, 3, 1], {"patience": 1}, 2, 1),
        ([3, 2, 2, 1], {"patience": 0}, 3, 2),
        ([1, 2, 1, 1, 9], {"patience": 2, "mode": "max"}, 4, 2),
        ([3, 2.9, 2.8, 1], {"patience": 2, "min_delta": 0.5}, 3, 1),
        ([np.nan, 2, np.nan, np.nan, 1], {"patience": 2}, 4, 2),
        ([np.nan, np.nan, 1], {"patience": 2}, 2, 2),
    ],
)
def test_early_stopping(losses, options, last, best):
    loop = scripted(losses).early_stop("validation_loss", restore_best=True, **options)
    with rv.use_backend("numpy"):
        state = quietly(loop.validate([0]).keep_going(), [0], epochs=len(losses))
    assert (state.epoch, state.weights.item()) == (last, best)


def test_the_best_weights_outlive_a_handler_that_donates_them():
    bump = rv.jit(lambda weights: weights + 10, donate=0)

    def handler(state):
        return state.replace(weights=bump(state.weights))

    loop = scripted([1]).validate([0]).early_stop("validation_loss", restore_best=True)
    with rv.use_backend("numpy"):
        state = quietly(loop.on("epoch_completed", handler).on("completed", handler), [0])
        assert state.weights.item() == 11
        assert state.memory["early_stop/validation_loss"]["best_weights"].item() == 1


def test_the_best_weights_come_with_their_buffers():
    seen = []
    loop = full_trainer().on("epoch_completed", lambda state: seen.append(bits(state.weights)))
    state = quietly(loop, full_batches(), epochs=12)
    best = np.argmin([row["validation_loss"] for row in state.history])
    assert bits(state.weights) == seen[best] != seen[-1]


def test_weights_set_after_a_restore_are_not_thrown_away():
    loop = scripted([3, 1, 2]).validate([0]).early_stop("validation_loss", 9, restore_best=True)
    state, seen = quietly(loop, [0], epochs=3), []
    loop = loop.on("epoch_started", lambda state: seen.append(state.weights.item()))
    for start in (state, state.replace(weights=7)):
        quietly(loop.from_state(start), [0], epochs=4)
    assert seen == [3, 7]


def test_replacing_the_memory_does_not_reset_patience():
    loop = COUNTER.early_stop("loss", 2).on("epoch_started", lambda s: s.replace(memory={"a": 1}))
    assert quietly(loop, [1], epochs=9).epoch == 3


def test_a_handlers_figure_can_be_watched():
    loop = COUNTER.on("epoch_completed", lambda s: s.replace(metrics={"mine": s.epoch}))
    assert quietly(loop.early_stop("mine", 2, mode="min"), [1], epochs=9).epoch == 3


def test_built_in_metrics_know_their_mode():
    loop = small_trainer().early_stop("test_accuracy", 99).metric("accuracy")
    state = quietly(loop.validate(BATCHES, name="test"), BATCHES, epochs=20)
    scores = [row["test_accuracy"] for row in state.history]
    assert state.memory["early_stop/test_accuracy"]["best"] == max(scores) > min(scores)


def test_validation_agrees_with_an_evaluator():
    validation = data.batches(examples(6, seed=1), 4)
    loop = small_trainer().metric("accuracy").validate(validation)
    state = quietly(loop, BATCHES, epochs=2)
    model = loop._recipe.definition.task._model
    evaluator = train.evaluator(model, "categorical_cross_entropy").metric("accuracy")
    expected = quietly(evaluator, validation, state.weights).metrics
    assert {name: state.history[-1][f"validation_{name}"] for name in expected} == expected
    assert bits(state.carry) == bits(quietly(small_trainer(), BATCHES, epochs=2).carry)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"patience": 2}, [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.25]),
        ({"patience": 1, "min_lr": 0.375}, [1, 1, 0.5, 0.375, 0.375, 0.375, 0.375, 0.375]),
    ],
)
def test_the_rate_drops_on_a_plateau(options, rates):
    loop = scripted([5, 3, 4, 4, 4, 4, 1, 2]).reduce_lr_on_plateau(
        "validation_loss", 0.5, **options
    )
    states = loop.validate([0]).stream([0], epochs=8, progress=False)
    assert [state.learning_rate for state in states] == rates


def test_a_replaced_rate_reaches_the_step():
    loop = small_trainer().on("epoch_completed", lambda state: state.replace(learning_rate=0))
    first, second = loop.stream(BATCHES, epochs=2, progress=False)
    assert bits(first.weights) == bits(second.weights)


BAD = {
    "Did you mean 'validation_loss'": lambda: COUNTER.validate([1]).early_stop("val_loss"),
    "Did you mean 'loss'": lambda: COUNTER.early_stop("los", mode="min"),
    r"need \.validate": lambda: COUNTER.early_stop("validation_loss"),
    "'own' is not built in": lambda: COUNTER.metric(np.add, "own").early_stop("own"),
    "Unknown mode": lambda: COUNTER.early_stop("loss", mode="auto"),
    "between 0 and 1": lambda: COUNTER.reduce_lr_on_plateau("loss", factor=2),
    "no learning rate": lambda: COUNTER.reduce_lr_on_plateau("loss"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_monitor_is_an_error(message):
    with pytest.raises(rv.Error, match=message):
        quietly(BAD[message](), [1])
