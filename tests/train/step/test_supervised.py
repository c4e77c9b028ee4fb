"""Trainers and evaluators, against JAX with Optax, scikit-learn and plain formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as sklearn_metrics

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import bits, digest, examples, quietly, small_trainer

IDENTITY = nn.Input("x") >> nn.Activation("linear")


def evaluate(loop, *arrays, size, model=IDENTITY):
    return quietly(loop, data.batches(arrays, size), model.init(arrays[0])).metrics


@functools.cache
def trained_by_optax():
    batches = data.batches(examples(8), 4, shuffle=True)
    weights = quietly(small_trainer(), batches, epochs=0).weights
    params, optimizer = rv.tree.map(np.asarray, weights.params), optax.adam(0.05)

    def loss(params, x, y):
        hidden = jnp.tanh(x @ params["dense_0"]["kernel"] + params["dense_0"]["bias"])
        logits = hidden @ params["dense_1"]["kernel"] + params["dense_1"]["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit
    def step(params, state, x, y):
        value, gradients = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimizer.init(params), []
    for epoch in range(5):
        for x, y in batches.epoch(epoch):
            params, state, value = step(params, state, np.float32(x), np.int32(y))
            losses.append(value)
    return batches, params, np.reshape(losses, (5, 2)).mean(axis=1)


def test_a_trainer_matches_jax_and_optax(backend):
    batches, params, losses = trained_by_optax()
    state = quietly(small_trainer(), batches, epochs=5)
    np.testing.assert_allclose([row["loss"] for row in state.history], losses, rtol=1e-4)
    for ours, theirs in zip(*map(rv.tree.leaves, (state.weights.params, params)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
        assert ours.device.startswith(backend)


def test_without_weights_a_trainer_starts_from_init_with_its_seed_and_dtype():
    model, (x, y) = nn.Input("x") >> nn.Dense(1), examples(4)
    loop = train.trainer(model, "huber", optim.sgd(0.0), seed=4, dtype=rv.float64)
    assert bits(quietly(loop, [(x, y)]).weights) == bits(model.init(x, 4, rv.float64))


def test_given_weights_get_a_fresh_optimizer():
    batches = data.batches(examples(8), 4)
    first = quietly(small_trainer(), batches, epochs=2)
    again = quietly(small_trainer(), batches, first.weights, epochs=0)
    fresh = optim.adam(0.05).init(first.weights.params)
    assert (again.step, bits(again.carry["optimizer"])) == (0, bits(fresh))
    assert bits(again.weights) == bits(first.weights)


def test_batching_does_not_change_the_loss(backend):
    x, y = np.zeros((5, 1)), np.array([1.0, 1, 1, 1, 4])
    loop = train.evaluator(IDENTITY, "mean_squared_error").metric("root_mean_squared_error")
    for size in (2, 8) if backend == "xla" else range(1, 9):
        assert evaluate(loop, x, y, size=size) == {"loss": 4, "root_mean_squared_error": 2}


@pytest.mark.parametrize("weighted", [False, True])
def test_metrics_are_those_of_the_whole_epoch(weighted):
    chance = np.random.default_rng(0)
    scores, y = chance.integers(1, 100, (23, 1)) / 101, chance.integers(0, 2, 23)
    weights = chance.integers(0, 4, 23) / 2 if weighted else None
    score, options = scores[:, 0], {"sample_weight": weights}
    expected = {
        "loss": sklearn_metrics.log_loss(y, score, **options),
        "accuracy": sklearn_metrics.accuracy_score(y, score > 0.5, **options),
        "f1": sklearn_metrics.f1_score(y, score > 0.5, **options),
        "auc": sklearn_metrics.roc_auc_score(y, score, **options),
        "own": sklearn_metrics.mean_absolute_error(y, score, **options),
    }
    loop = train.evaluator(IDENTITY, "binary_cross_entropy").metric("accuracy").metric("f1")
    loop = loop.metric("auc").metric(lambda y, p: rv.mean(abs(p[:, 0] - y)), "own")
    with rv.use_backend("numpy"):
        for size in (1, 5, 23):
            found = evaluate(loop, scores, y, *[weights] * weighted, size=size)
            assert found == pytest.approx(expected, rel=1e-5)


def test_a_users_metric_keeps_its_own_start_and_resumes_in_mid_epoch():
    class Least(nn.Metric):
        def init(self):
            return np.inf

        def update(self, state, y_true, y_pred):
            return rv.minimum(state, rv.min(y_pred))

        def result(self, state):
            return state

    x = np.float32([[3], [1], [2], [5]])
    loop, batches = train.evaluator(IDENTITY).metric(Least()), data.batches((x, x, x[:, 0]), 1)
    halted = quietly(
        loop.on("iteration_completed", train.State.halt, once=2), batches, IDENTITY.init(x)
    )
    assert quietly(loop.from_state(halted), batches).history == [{"least": 1}]
    more = quietly(loop.metric("mean_absolute_error").from_state(halted), batches)
    assert more.history == [{"least": 1, "mean_absolute_error": 0}]


def test_logits_are_not_taken_for_probabilities(backend):
    loss = functools.partial(nn.losses.binary_cross_entropy, from_logits=True)
    logits, labels = np.array([[0.2], [0.4], [-1], [3]]), np.array([1, 1, 0, 1])
    loop = train.evaluator(IDENTITY, loss).metric("accuracy")
    assert evaluate(loop, logits, labels, size=4)["accuracy"] == 1


def test_a_saturated_head_keeps_its_loss_and_gradient(backend):
    model = nn.Input("x") >> nn.Dense(1, activation="sigmoid")
    x = np.zeros((1, 1))
    weights = model.init(x).merge(params={"dense_0": {"bias": [-40.0]}})
    loop = train.trainer(model, "binary_cross_entropy", optim.sgd(1.0))
    state = quietly(loop, [(x, np.ones(1))], weights)
    assert state.metrics["loss"] == pytest.approx(40)
    assert state.weights.params["dense_0"]["bias"].item() == pytest.approx(-39)


@pytest.mark.parametrize("label", [3, -1])
@pytest.mark.parametrize("listed", [False, True])
def test_a_label_out_of_range_is_an_error(backend, label, listed):
    x, y = examples(8)
    y[6] = label
    batches = data.batches((x, y), 4)
    with pytest.raises(IndexError, match=f"{label} is out of range"):
        quietly(small_trainer(), list(batches) if listed else batches)


def test_an_id_out_of_range_is_an_error(backend):
    model = nn.Input("ids") >> nn.Embedding(5, 1)
    batches = data.batches((np.array([0, 1, 5, 2]), np.zeros(4)), 1)
    with pytest.raises(IndexError, match="5 is out of range for size 5"):
        quietly(train.trainer(model, "huber", optim.sgd(0.1)), batches)


def test_on_native_a_list_of_batches_trains_to_the_same_bits():
    batches = data.batches(examples(8), 4)
    with rv.use_backend("native"):
        states = [quietly(small_trainer(), each, epochs=3) for each in (batches, list(batches))]
    assert digest(states[0]) == digest(states[1])


def test_frozen_layers_keep_their_tensors_and_get_no_optimizer_state():
    model = nn.Input("x") >> nn.Dense(3) >> nn.BatchNorm() >> nn.Dense(1)
    x, y = examples(8)
    weights = model.init(x).freeze("dense_0", "batch_norm_0")
    loop = train.trainer(model, "mean_squared_error", optim.adam(0.1))
    state = quietly(loop, data.batches((x, y), 4), weights, epochs=2)
    trained = state.weights
    assert trained.params["dense_0"]["kernel"] is weights.params["dense_0"]["kernel"]
    assert bits(trained.buffers) == bits(weights.buffers)
    assert bits(trained.params["dense_1"]) != bits(weights.params["dense_1"])
    paths = rv.tree.flatten_with_paths(state.carry["optimizer"])[0]
    assert {"dense_0", "dense_1"} & {key for path in paths for key in path} == {"dense_1"}


def test_dropout_differs_by_step_and_is_absent_from_validation():
    model, x, losses = nn.Input("x") >> nn.Dropout(0.5), np.arange(64.0)[None], []
    loop = train.trainer(model, "mean_squared_error", optim.sgd(0.1)).validate([(x, 0 * x)])
    for _ in range(2):
        history = quietly(loop, [(x, 0 * x)], epochs=3).history
        losses.append([row["loss"] for row in history])
        assert {row["validation_loss"] for row in history} == {np.mean(x * x)}
    assert losses[0] == losses[1]
    assert len(set(losses[0])) == 3


def test_accumulation_weighs_batches_by_their_rows():
    x, y = examples(8)
    whole = quietly(small_trainer(optim.adamw(0.05)), [(x, y)], epochs=2)
    loop = small_trainer(optim.MultiSteps(optim.adamw(0.05), 3))
    with rv.use_backend("numpy"):
        parts = quietly(loop, data.batches((x, y), 3), epochs=2)
    for a, b in zip(*(rv.tree.leaves(s.weights) for s in (whole, parts)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def two_heads():
    x = nn.Input("x")
    return nn.outputs({name: x >> nn.Dense(1, name=name) for name in ("a", "b")})


LOSSES = {"a": "mean_squared_error", "b": "mean_absolute_error"}


def test_several_outputs_have_weighted_losses_whatever_the_batching():
    model, (x, y) = two_heads(), examples(7)
    weights, importance = model.init(x), np.arange(7.0)
    errors = {name: out[:, 0] - y for name, out in model.predict(weights, x).items()}
    a, b = np.average(errors["a"] ** 2, weights=importance), np.mean(abs(errors["b"]))
    loop = train.trainer(model, LOSSES, optim.sgd(0.0), loss_weights={"b": 0.25})
    loop = loop.metric("mean_absolute_error", "error", output="b")
    source = (x, {"a": y, "b": y}, {"a": importance})
    with rv.use_backend("numpy"):
        for size in (1, 3, 7):
            found = quietly(loop, data.batches(source, size), weights).metrics
            expected = {"loss": a + b / 4, "a_loss": a, "b_loss": b, "error": b}
            assert found == pytest.approx(expected, rel=1e-5)
            assert list(found) == list(expected)


def test_loss_weights_scale_the_gradients(backend):
    model, (x, y) = two_heads(), examples(7)
    loop = train.trainer(model, "mean_squared_error", optim.sgd(1.0), loss_weights={"a": 3, "b": 0})
    before = model.init(x)
    state = quietly(loop.metric("r2"), [(x, {"a": y, "b": y})], before)
    gradient = 2 * np.mean(x @ np.asarray(before.params["a"]["kernel"])[:, 0] - y)
    assert state.weights.params["a"]["bias"].item() == pytest.approx(-3 * gradient, rel=1e-5)
    assert bits(state.weights.params["b"]) == bits(before.params["b"])
    assert list(state.metrics) == ["loss", "a_loss", "b_loss", "a_r2", "b_r2"]


@pytest.mark.parametrize(
    ("loss", "loss_weights", "targets", "message"),
    [
        ({"c": "huber"}, None, None, "Unknown output 'c'"),
        ({"a": "huber"}, {"b": 1}, None, "output with a loss 'b'"),
        (LOSSES, {"a": -1}, None, "at least 0"),
        (LOSSES, None, {"a": np.zeros(2)}, r"key 'b'.* have \['a'\]"),
        (LOSSES, None, np.zeros(2), "are no dict"),
    ],
)
def test_faults_with_several_outputs(loss, loss_weights, targets, message):
    with pytest.raises(ValueError, match=message):
        loop = train.trainer(two_heads(), loss, optim.sgd(1), loss_weights=loss_weights)
        quietly(loop, [(np.zeros((2, 1)), targets)])


HALF = (nn.Input("x") >> nn.Dense(1)).mixed_precision("float16")


def test_loss_scaling_saves_gradients_that_float16_would_lose(backend):
    x, y = np.ones((1, 1)), np.full(1, 1e-8)
    weights = HALF.init(x).merge(params={"dense_0/kernel": [[0.0]]})
    state = quietly(train.trainer(HALF, "mean_squared_error", optim.sgd(1.0)), [(x, y)], weights)
    assert np.float16(2e-8) == 0
    assert state.weights.params["dense_0"]["kernel"].item() == pytest.approx(2e-8, rel=1e-3)
    assert state.weights.params["dense_0"]["kernel"].dtype == rv.float32


def test_a_step_that_overflows_is_dropped_and_halves_the_scale(backend):
    x, states = np.ones((1, 1)), []
    weights = HALF.init(x).merge(params={"dense_0/kernel": [[0.0]]})
    loop = train.trainer(HALF, "mean_squared_error", optim.adam(0.1))
    for event in ("started", "iteration_completed"):
        loop = loop.on(event, states.append)
    quietly(loop, [(x, np.full(1, 3.0))] * 3, weights)  # The gradient is -6, and 6 * 2**14 > 65504.
    scales = [state.carry["loss_scale"]["scale"].item() for state in states]
    trained = [bits((state.weights, state.carry["optimizer"])) for state in states]
    assert scales == [2**15, 2**14, 2**13, 2**13]
    assert trained[0] == trained[1] == trained[2] != trained[3]


def test_the_scale_doubles_after_2000_good_steps():
    loop = train.trainer(HALF, "mean_squared_error", optim.sgd(0.1))
    states = loop.stream(data.batches((np.zeros((1000, 1)),) * 2, 1), epochs=2, progress=False)
    assert [state.carry["loss_scale"]["scale"].item() for state in states] == [2**15, 2**16]


def test_bfloat16_needs_no_scale():
    loop = train.trainer(HALF.mixed_precision("bfloat16"), "huber", optim.sgd(0.1))
    assert set(quietly(loop, [examples(2)]).carry) == {"weights", "optimizer"}


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
@pytest.mark.parametrize(
    "source",
    [
        lambda arrays: data.batches(arrays, 2, shuffle=True),
        lambda arrays: [arrays],
        lambda arrays: [tuple(array.tolist() for array in arrays)],
    ],
)
def test_impossible_sample_weights_are_refused(source, bad):
    x, y = np.ones((4, 1)), np.ones(4)
    loop = train.trainer(nn.Input("x") >> nn.Dense(1), "mean_squared_error", optim.sgd(0.1))
    spoiled = source((x, y, np.array([1, 0, bad, 1])))
    with pytest.raises(rv.Error, match=f"row 2 of 4 has {bad}"):
        quietly(loop, spoiled)
    with pytest.raises(rv.Error, match="Sample weights"):
        quietly(loop.validate(spoiled), [(x, y)])
