"""Building loops, and what they say about bad input."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import COUNTER, digest, examples, quietly, small_trainer

X, Y = examples(8)
BATCHES = data.batches((X, Y), 4)
MODEL = nn.Input("x") >> nn.Dense(3)


def stepping(step, init=lambda x, key: 0.0):
    return quietly(train.Loop(step, init), [1.0])


def handling(handler):
    return quietly(COUNTER.on("iteration_completed", handler), [1])


BAD = {
    "Did you mean 'epoch_completed'": lambda: COUNTER.on("epoch_complete", print),
    "handler must be a function": lambda: COUNTER.on("started", None),
    "every must be at least 1": lambda: COUNTER.on("started", print, every=0),
    "every must be an integer": lambda: COUNTER.on("started", print, every=0.5),
    "not both": lambda: COUNTER.on("started", print, every=2, once=3),
    "epochs must be an integer": lambda: COUNTER.stream([1], epochs=1.5),
    "iterations must be at least 1": lambda: COUNTER.run([1], iterations=0),
    "needs a folder": lambda: COUNTER.run([1], resume=True),
    "Choose resume": lambda: COUNTER.checkpoint("x").run([1], resume=True, overwrite=True),
    "keep must be at least 1": lambda: COUNTER.checkpoint("x", keep=0),
    "takes only one": lambda: COUNTER.checkpoint("x").checkpoint("y"),
    "Expected a path": lambda: COUNTER.checkpoint(None),
    "pass called 'validation'": lambda: COUNTER.validate([1]).validate([2]),
    "from_state takes a State": lambda: COUNTER.from_state("state.safetensors"),
    "Both from_state and weights": lambda: COUNTER.from_state(quietly(COUNTER, [1])).run([1], 1),
    "Epoch 0 is empty": lambda: quietly(COUNTER, []),
    "one-shot": lambda: quietly(COUNTER, iter([1]), epochs=2),
    "were all used": lambda: quietly(
        COUNTER.from_state(quietly(COUNTER, iter([1]), iterations=1)), iter([1]), epochs=2
    ),
    "holds single examples": lambda: quietly(small_trainer(), (X, Y)),
    "Expected batches, not a int": lambda: COUNTER.validate(3),
    "nothing to measure": lambda: train.evaluator(MODEL).run(BATCHES, MODEL.init(X)),
    "Cannot make a tensor": lambda: quietly(COUNTER, ["text"]),
    r"must be \(x, y\)": lambda: quietly(small_trainer(), data.batches(X, 4)),
    "Did you mean 'accuracy'": lambda: small_trainer().metric("acuracy"),
    "called 'accuracy' already": lambda: small_trainer().metric("accuracy").metric("accuracy"),
    "Two figures are called 'loss'": lambda: quietly(
        small_trainer().metric("accuracy", "loss"), BATCHES
    ),
    "needs 'y_true' and 'y_pred'": lambda: quietly(COUNTER.metric("accuracy"), [1]),
    "'acc'. Did you mean 'accuracy'": lambda: small_trainer().metric("acc"),
    "'mse'. Did you mean 'mean_squared_error'": lambda: small_trainer(loss="mse"),
    "model ends in a Dense with no activation.*activation='softmax'": lambda: train.trainer(
        nn.Input("x") >> (nn.Dense(4) >> nn.Dense(3)), "categorical_cross_entropy", optim.sgd(1)
    ),
    "output 'b' ends in a Dense.*activation='sigmoid'": lambda: train.trainer(
        nn.outputs({name: nn.Input("x") >> nn.Dense(1) for name in "ab"}),
        {"a": "huber", "b": "binary_cross_entropy"},
        optim.sgd(1),
    ),
    "Did you mean 'mean_squared_error'": lambda: small_trainer(loss="mean_square_error"),
    "needs a loss": lambda: small_trainer(loss=None),
    "Call it": lambda: small_trainer(optim.adam),
    "Expected a model": lambda: train.trainer(nn.Dense(1), "huber", optim.sgd(1)),
    "seed must be an integer": lambda: small_trainer(seed=0.5),
    "Expected Weights": lambda: quietly(small_trainer(), BATCHES, {"dense_0": 1}),
    "the weights are float32": lambda: quietly(
        train.trainer(MODEL, "huber", optim.sgd(1), dtype=rv.float64), BATCHES, MODEL.init(X)
    ),
    "needs weights to measure": lambda: quietly(train.evaluator(MODEL, "huber"), BATCHES),
    r"must return \(carry, outputs\)": lambda: stepping(lambda c, x, key: c),
    r"expected float32\[\], found float32\[2\]": lambda: stepping(
        lambda c, x, key: (rv.zeros(2), {})
    ),
    "at name it has a str": lambda: stepping(print, lambda x, key: {"name": "text"}),
    "A handler must return None": lambda: handling(lambda state: True),
    "another point of a run": lambda: handling(lambda _: quietly(COUNTER, [1, 2])),
    "cannot change the shapes": lambda: handling(lambda s: s.replace(carry=rv.zeros(2))),
    "no weights to replace": lambda: handling(lambda s: s.replace(weights=1)),
    "no learning rate": lambda: handling(lambda s: s.replace(learning_rate=1)),
    "loop's own record": lambda: handling(lambda s: s.replace(step=0)),
    "Did you mean 'memory'": lambda: handling(lambda s: s.replace(memroy={})),
    "names to numbers": lambda: handling(lambda s: s.replace(metrics={"a": "b"})),
    "figure to guard": lambda: quietly(COUNTER.stop_on_non_finite("los"), [1]),
    "inside jit": lambda: rv.jit(lambda x: COUNTER.run([x]))(1),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_says_what_is_wrong(message):
    with pytest.raises(rv.Error, match=message):
        BAD[message]()


def test_a_loop_is_unchanged_by_what_is_chained_to_it():
    loop = small_trainer()
    loop.metric("accuracy").validate(BATCHES).on("started", train.State.halt)
    assert list(quietly(loop, BATCHES).history[0]) == ["loss"]


def test_a_state_is_immutable_and_holds_no_functions():
    state = quietly(small_trainer().metric("accuracy").on("started", lambda _: None), BATCHES)
    with pytest.raises(AttributeError, match="replace"):
        state.step = 0
    state.carry["weights"] = None
    state.history.clear()
    for twin in (pickle.loads(pickle.dumps(state)), copy.deepcopy(state)):
        assert digest(twin) == digest(state)
        assert (twin.metrics, twin.learning_rate) == (state.history[0], 0.05)
    assert repr(state).startswith("State(step=2, epoch=1, iteration=0, metrics={'loss'")


def test_a_trainer_pickles_for_another_process():
    loop = small_trainer().metric("accuracy").validate(BATCHES).early_stop("validation_loss")
    expected = digest(quietly(loop, BATCHES))
    assert digest(quietly(pickle.loads(pickle.dumps(loop)), BATCHES)) == expected


def test_only_scalar_outputs_become_metrics():
    def step(carry, x, key):
        outputs = {"z": rv.sum(x), "positive": x[0] > 0, "constant": 0.1, "vector": x, "no": None}
        return carry, outputs

    state = quietly(train.Loop(step, lambda x, key: ()), [np.ones(3), np.zeros(1)])
    assert list(state.metrics) == ["z", "positive", "constant"]
    assert state.metrics == pytest.approx({"z": 2.25, "positive": 0.75, "constant": 0.1}, rel=1e-12)


def test_explain_and_profile_show_a_step_and_call_no_handler(tmp_path):
    loop = small_trainer().on("started", pytest.fail).checkpoint(tmp_path / "none")
    with rv.use_backend("numpy"):
        assert "dot" in loop.explain(BATCHES)
    with rv.use_backend("native"):
        assert any("dense_0" in kernel.layer for kernel in loop.profile(BATCHES))
    assert not (tmp_path / "none").exists()


def test_a_plain_run_imports_no_library_that_only_a_handler_needs():
    script = """
import sys
from ranvier import data, train
train.Loop(lambda c, x, key: (c, {}), lambda x, key: 0).run(data.batches([1], 1), progress=False)
print(*sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded = set(run.stdout.split())
    assert "ranvier.train.run.runner" in loaded
    assert loaded.isdisjoint({"filelock", "jax", "matplotlib", "rich", "tensorboardX"})


@pytest.mark.parametrize(
    ("parameters", "mistake"),
    [
        ("state", lambda: COUNTER.on("started", lambda: None)),
        ("carry, batch, key", lambda: train.Loop(lambda carry, batch: 0, lambda batch, key: 0)),
        ("batch, key", lambda: data.batches([1], 1).map(lambda batch: batch)),
        ("epoch", lambda: COUNTER.run(lambda: [1])),
    ],
)
def test_a_function_with_other_parameters_is_told_the_right_ones(parameters, mistake):
    with pytest.raises(rv.Error, match=rf"function of \({parameters}\), but"):
        mistake()


def test_a_frame_in_a_ready_batch_has_its_bad_column_named():
    import pandas as pd

    with pytest.raises(rv.Error, match="column 'age'"):
        COUNTER.run([pd.DataFrame({"size": [1.0], "age": [float("nan")]})])
