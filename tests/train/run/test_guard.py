"""A run that has gone wrong stops, and nobody sees its state."""

import numpy as np
import optax
import pandas as pd
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import bits, digest, examples, quietly, small_trainer

pytestmark = pytest.mark.usefixtures("on_numpy")

LINE = nn.Input("x") >> nn.Dense(1)
X = np.ones((4, 1), np.float32)


def is_finite(state):
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in rv.tree.leaves(state.carry))


def saved(folder):
    return [train.load_state(path) for path in sorted(folder.glob("*.safetensors"))]


def with_nan_in_epoch_6(epoch):
    x, y = examples(8)
    x[5, 0] = np.nan if epoch == 5 else x[5, 0]
    return data.batches((x, y), 4)


def adding(loss=True):
    """A loop that adds up its batches in its weights. Its loss is of those that a step is given."""

    def step(carry, x, key):
        return {"weights": carry["weights"] + x[0]}, {"loss": carry["weights"]} if loss else {}

    return train.Loop(step, lambda x, key: {"weights": 0.0})


def ones_but(step, value, count=12):
    values = np.ones(count, np.float32)
    values[step - 1] = value
    return data.batches(values, 1)


def test_a_nan_feature_stops_the_run_and_displaces_no_checkpoint(tmp_path):
    with pytest.raises(train.NonFiniteError, match=r"nan at step 12, .* 2 of epoch 6") as caught:
        quietly(small_trainer().checkpoint(tmp_path), with_nan_in_epoch_6, epochs=10)
    assert [(s.step, is_finite(s)) for s in saved(tmp_path)] == [(6, True), (8, True), (10, True)]
    state = caught.value.state
    (aside,) = tmp_path.glob("*.stopped")
    assert (state.step, digest(train.load_state(aside))) == (11, digest(state))
    clean = with_nan_in_epoch_6(0)
    mended = quietly(small_trainer().from_state(state), clean, epochs=7)
    assert digest(mended) == digest(quietly(small_trainer(), clean, epochs=7))


def test_steps_that_are_taken_again_match_columns_by_name_too():
    frame = pd.DataFrame({"a": [1.0], "b": [100.0]})
    batches = [(frame, X[:1]), (frame[["b", "a"]], X[:1]), (1e25 * frame, X[:1]), (frame, X[:1])]
    loop = train.trainer(LINE, "mean_absolute_error", optim.adam(0.1))
    with pytest.raises(train.NonFiniteError, match="at step 3,") as caught:
        quietly(loop, batches)
    assert bits(caught.value.state.carry) == bits(quietly(loop, batches[:2]).carry)


def test_a_diverging_rate_stops_the_run(tmp_path):
    loop = train.trainer(LINE, "mean_squared_error", optim.sgd(0.1)).checkpoint(tmp_path, keep=1)
    loop = loop.on("epoch_started", lambda state: state.replace(learning_rate=1e30), once=6)
    with pytest.raises(train.NonFiniteError, match="epoch 6"):
        quietly(loop, data.batches((X, 9 * X), 1), epochs=10)
    assert [(s.epoch, is_finite(s)) for s in saved(tmp_path)] == [(5, True)]


@pytest.mark.parametrize("kind", ["arrays", "list"])
@pytest.mark.parametrize(("step", "loss"), [(5, True), (5, False), (12, True)])
def test_weights_that_go_wrong_before_the_loss_are_traced_to_their_step(backend, kind, step, loss):
    batches = ones_but(step, np.inf)
    with pytest.raises(train.NonFiniteError, match=f"weights became infinite at step {step},") as e:
        quietly(adding(loss), batches if kind == "arrays" else list(batches))
    assert (e.value.state.step, e.value.state.weights.item()) == (step - 1, step - 1)


@pytest.mark.parametrize(("step", "place"), [(5, "at step 6,"), (12, "in steps 1 to 12,")])
def test_a_stream_that_cannot_be_read_again_stops_with_a_sound_state(
    monkeypatch, backend, step, place
):
    monkeypatch.setattr("ranvier.train.run.guard._SECONDS_BETWEEN_COPIES", 1e6)
    with pytest.raises(train.NonFiniteError, match=place) as caught:
        quietly(adding(), iter(ones_but(step, np.nan)))
    assert caught.value.state.weights.item() == caught.value.state.step


def test_an_endless_epoch_on_a_device_stops_too():
    def batches():
        yield from ones_but(3, np.nan)
        yield from [np.ones(1, np.float32)] * 100
        pytest.fail("The verdict was never read.")

    with rv.use_backend("xla"), pytest.raises(train.NonFiniteError, match="at step 4,"):
        quietly(adding(), batches())


def test_data_parallel_runs_stop():
    with rv.use_backend("xla:cpu"), pytest.raises(train.NonFiniteError, match="step 5,") as caught:
        quietly(adding().data_parallel(), ones_but(5, np.nan))
    assert caught.value.state.weights.item() == 4


@pytest.mark.parametrize("event", ["iteration_started", "iteration_completed", "epoch_completed"])
@pytest.mark.parametrize("every", [1, 2])
def test_no_handler_sees_bad_weights(event, every):
    seen = []
    with pytest.raises(train.NonFiniteError, match="at step 5,"):
        quietly(adding(loss=False).on(event, seen.append, every), ones_but(5, np.nan))
    assert all(map(is_finite, seen))


def test_an_interrupt_saves_no_bad_weights(tmp_path):
    def batches():
        yield from list(ones_but(2, np.nan))[:3]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        quietly(adding(loss=False).checkpoint(tmp_path), batches())
    assert all(map(is_finite, [caught.value.state, *saved(tmp_path)]))


def test_moments_that_overflow_under_a_finite_loss_stop_the_run():
    loop = train.trainer(LINE, "mean_absolute_error", optim.adam(0.1))
    with pytest.raises(train.NonFiniteError, match=r"optimizer/.* became infinite at step 1,"):
        quietly(loop, [(1e25 * X, X)])


def test_buffers_that_overflow_under_a_finite_loss_stop_the_run():
    model = nn.Input("x") >> nn.BatchNorm()
    x = np.float32([[1e25], [-1e25]])
    with pytest.raises(train.NonFiniteError, match="weights/buffers"):
        quietly(train.trainer(model, "mean_absolute_error", optim.sgd(0.1)), [(x, 0 * x)])


def test_a_handler_cannot_spoil_the_weights(tmp_path):
    loop = adding().on("epoch_completed", lambda state: state.replace(weights=np.nan), once=2)
    with pytest.raises(train.NonFiniteError, match="A handler put NaN"):
        quietly(loop.checkpoint(tmp_path), ones_but(1, 1, count=1), epochs=2)
    assert all(map(is_finite, saved(tmp_path)))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda w, x, key: (w / x, {"loss": w}), "carry became infinite"),
        (lambda w, x, key: (w * x / x, {}), "carry became NaN"),
        (lambda w, x, key: (w, {"critic_loss": 1 / x}), "critic_loss became inf"),
    ],
)
def test_custom_loops_stop(step, message):
    with pytest.raises(train.NonFiniteError, match=f"{message} at step 2,"):
        quietly(train.Loop(step, lambda x, key: 1.0), [1.0, 0.0])


@pytest.mark.parametrize(
    ("step", "first"),
    [
        (lambda c, x, key: (rv.minimum(c, rv.asarray([x, np.inf])), {"loss": x}), [np.inf] * 2),
        (lambda c, x, key: (rv.where(x == 0, np.inf, x), {"loss": x}), np.inf),
        (lambda c, x, key: (rv.stack([c[1], c[2], x]), {"loss": x}), [np.nan] * 3),
        (lambda c, x, key: (c + rv.log(x), {"ratio": 1 / x}), 0.0),
    ],
    ids=["running minimum", "reset", "placeholders", "log of zero"],
)
def test_a_carry_may_be_unbounded_by_design(step, first):
    loop = train.Loop(step, lambda x, key: rv.asarray(first))
    state = quietly(loop.on("iteration_completed", lambda state: None), [1.0, 0.0])
    assert (state.step, is_finite(state)) == (2, False)


def test_any_other_figure_can_be_guarded():
    loop = train.Loop(lambda n, x, key: (n + 1, {"ratio": 1 / x[0]}), lambda x, key: 0)
    with pytest.raises(train.NonFiniteError, match="ratio became inf at step 7,") as caught:
        quietly(loop.stop_on_non_finite("ratio"), ones_but(7, 0))
    assert caught.value.state.carry.item() == 6


def test_a_nan_in_validation_is_named_and_the_epoch_is_saved(tmp_path):
    loop = small_trainer().validate(with_nan_in_epoch_6(5), name="held_out")
    loop = loop.early_stop("held_out_loss").checkpoint(tmp_path)
    with pytest.raises(train.NonFiniteError, match="batch 2 of the held_out data") as caught:
        quietly(loop, with_nan_in_epoch_6(0), epochs=20)
    assert caught.value.state.step == train.load_state(tmp_path).step == 2


def test_an_evaluator_reports_what_it_measures():
    loop = train.evaluator(LINE, "mean_squared_error")
    assert np.isnan(quietly(loop, [(np.nan * X, X)], LINE.init(X)).metrics["loss"])


def float16_overflow():
    x, model = np.float32([[600], [900]]), LINE.mixed_precision("float16")
    weights = model.init(x).merge(params={"dense_0/kernel": [[1.0]]})
    return model, [(x, 0 * x)], weights


CANNOT_LEARN = {
    "overflow float16": float16_overflow,
    "Every parameter is frozen": lambda: (LINE, [(X, X)], LINE.init(X).freeze("*")),
    "had the weight 0": lambda: (LINE, [(X, X, np.zeros(4))], None),
}


@pytest.mark.parametrize("message", CANNOT_LEARN)
def test_a_run_that_cannot_learn_says_so(message):
    model, batches, weights = CANNOT_LEARN[message]()
    loop = train.trainer(model, "mean_squared_error", optim.sgd(0.1))
    with pytest.raises(rv.Error, match=f"{message}.*keep_going"):
        quietly(loop, batches, weights, epochs=17)
    assert quietly(loop.keep_going(), batches, weights, epochs=17).step == 17


def test_a_run_that_learns_from_some_of_its_batches_goes_on():
    model, (huge,), weights = float16_overflow()
    loop = train.trainer(model, "mean_squared_error", optim.sgd(1e-3))
    small = np.full((2, 1), 0.1, np.float32)
    state = quietly(loop, [(small, 0 * small), huge], weights, epochs=18)
    assert state.carry["loss_scale"]["scale"].item() == 1
    assert quietly(loop, [(X, X, np.zeros(4)), (X, X, np.ones(4))]).step == 2


def test_keeping_going_drops_no_finite_checkpoint_and_has_no_nan_best(tmp_path):
    def score(state):
        return state.replace(metrics={"score": not is_finite(state)})

    loop = small_trainer().on("epoch_completed", score).keep_going()
    loop = loop.early_stop("score", 20, restore_best=True, mode="max")
    loop = loop.checkpoint(tmp_path, keep=2, best="score", mode="max")
    state = quietly(loop, with_nan_in_epoch_6, epochs=10)
    assert state.history[-1]["score"] == 1
    assert [(s.epoch, is_finite(s)) for s in saved(tmp_path)] == [
        (1, True),
        (4, True),
        (5, True),
        (10, False),
    ]
    assert bits(state.weights) == bits(train.load_state(tmp_path, best=True).weights)


def test_a_nan_model_does_not_win_on_imbalanced_labels():
    x, y = examples(8)
    loop = small_trainer().metric("accuracy").validate([(x, 0 * y)])
    loop = loop.early_stop("validation_accuracy", 20, restore_best=True)
    with pytest.raises(train.NonFiniteError):
        quietly(loop, with_nan_in_epoch_6, epochs=10)
    state = quietly(loop.keep_going(), with_nan_in_epoch_6, epochs=10)
    assert np.isfinite(state.weights.params["dense_0"]["kernel"]).all()


def kernels(params):
    return rv.tree.map(lambda leaf: leaf.ndim > 1, params)


def biases(params):
    return rv.tree.map(lambda leaf: leaf.ndim == 1, params)


ON_KERNELS = optim.masked(optim.adam(0.1), kernels)


@pytest.mark.parametrize(
    "optimizer",
    [
        ON_KERNELS,
        optim.chain(optim.clip(1.0), ON_KERNELS),
        optim.MultiSteps(ON_KERNELS, 2),
        optim.masked(optim.sgd(0.1), False),
    ],
)
def test_a_mask_that_lets_raw_gradients_through_is_refused(optimizer):
    with pytest.raises(rv.Error, match=r"leaves out dense_0/bias.*freeze"):
        quietly(train.trainer(LINE, "mean_squared_error", optimizer), [(X, X)])


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.chain(ON_KERNELS, optim.masked(optim.scale(0.0), biases)),
        optim.chain(optim.masked(optim.scale(2.0), kernels), optim.sgd(0.01)),
        optim.adamw(0.1, mask=kernels),
        optax.sgd(0.1),
    ],
)
def test_optimizers_that_step_every_parameter_train(optimizer):
    history = quietly(
        train.trainer(LINE, "mean_squared_error", optimizer), [(X, 9 * X)], epochs=2
    ).history
    assert history[1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize("wrap", [lambda o: o, lambda o: optim.chain(optim.clip(1.0), o)])
def test_an_optax_optimizer_is_named(wrap):
    with pytest.raises(rv.Error, match=r"Optax's.*optim\.adam"):
        quietly(train.trainer(LINE, "mean_squared_error", wrap(optax.adam(0.1))), [(X, X)])
