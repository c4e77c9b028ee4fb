"""Heads, absent rows, areas and accumulation, as a trainer or an evaluator meets them."""

from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import Worst, quietly

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 4)).astype("f")
LABELS, VALUES = X[:, :3].argmax(axis=1), X @ np.float32([1, -2, 0.5, 0])
INPUT = nn.Input("x")
IDENTITY = INPUT >> nn.Activation("linear")
BINARY_LOGITS = partial(nn.losses.binary_cross_entropy, from_logits=True)
CATEGORICAL_LOGITS = partial(nn.losses.categorical_cross_entropy, from_logits=True)


def assert_same_run(found, wanted):
    assert found.metrics == pytest.approx(wanted.metrics, rel=1e-4)
    for a, b in zip(*(rv.tree.leaves(s.weights) for s in (found, wanted)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_users_functions_train_and_measure_as_built_in_ones(on_numpy):
    def run(loss, metric):
        loop = train.trainer(INPUT >> nn.Dense(1), loss, optim.sgd(0.2)).metric(metric, "error")
        return quietly(loop.metric(Worst()).metric("r2"), [(X, VALUES)], epochs=30)

    own = run(lambda t, p: rv.mean((t - p) ** 2), lambda t, p: rv.mean(abs(t - p)))
    assert_same_run(own, run("mean_squared_error", "mean_absolute_error"))
    assert own.metrics["r2"] > 0.999 and own.metrics["worst"] < 0.1


def test_a_row_of_weight_zero_is_absent_from_a_run(backend):
    kept = np.arange(24) % 3 > 0
    x, y = np.where(kept[:, None], X, np.nan), np.where(kept, VALUES, np.nan)
    model = INPUT >> nn.Dense(3, "tanh") >> nn.Dense(1)
    loop = train.trainer(model, lambda t, p: rv.mean((t - p) ** 2), optim.sgd(0.1))
    loop = loop.metric("r2").metric(Worst())
    found = quietly(loop, [(x, y, kept)], epochs=2)
    with rv.use_backend("numpy"):
        assert_same_run(found, quietly(loop, [(X[kept], VALUES[kept])], epochs=2))


@pytest.mark.parametrize("junk", [np.nan, 1e6])
def test_a_row_of_weight_zero_is_absent_from_batch_statistics(junk, on_numpy):
    kept = np.arange(24) % 3 > 0
    model = INPUT >> nn.Dense(3) >> nn.BatchNorm() >> nn.Dense(1)
    loop = train.trainer(model, "huber", optim.sgd(0.1))
    found = quietly(loop, [(np.where(kept[:, None], X, junk), VALUES, kept)], epochs=2)
    assert_same_run(found, quietly(loop, [(X[kept], VALUES[kept])], epochs=2))


@pytest.mark.parametrize("bad", [-1.0, np.inf])
def test_weights_that_the_host_does_not_read_are_checked_by_the_step(bad, monkeypatch, on_numpy):
    monkeypatch.setattr("ranvier.train.step.supervised.check_sample_weights", lambda weights: None)
    batch = X[:2, :1], VALUES[:2], np.float32([2, bad])
    with pytest.raises(rv.Error, match="finite and not negative"):
        quietly(train.evaluator(IDENTITY).metric("r2"), [batch], IDENTITY.init(X))


def test_padded_positions_are_absent_from_a_run(on_numpy):
    kept = (np.arange(24) % 4 < 3).reshape(6, 4)
    x, y = X.reshape(6, 4, 4), np.where(kept, LABELS.reshape(6, 4), -100)
    model = INPUT >> nn.Dense(3, "softmax")
    loop = train.trainer(model, "categorical_cross_entropy", optim.sgd(0.5))
    loop = loop.metric("accuracy").metric("f1").metric("auc")
    assert_same_run(quietly(loop, [(x, y, kept)]), quietly(loop, [(x[kept], y[kept])]))


@pytest.mark.parametrize("loss", ["categorical_cross_entropy", "kl_divergence"])
@pytest.mark.parametrize(
    "ending",
    [
        lambda head: nn.Dense(3, head),
        lambda head: nn.Dense(3) >> nn.Activation(head),
        lambda head: nn.Dense(3) >> nn.Lambda(nn.activations.get(head)),
        lambda head: nn.Dense(3, partial(nn.activations.get(head), axis=-1)),
    ],
)
def test_a_log_softmax_head_learns_as_a_softmax_head_does(ending, loss, on_numpy):
    def run(head):
        loop = train.trainer(INPUT >> ending(head), loss, optim.sgd(0.5)).metric("accuracy")
        loop = loop.metric("average_precision").metric("categorical_cross_entropy")
        return quietly(loop, [(X, LABELS)], epochs=3)

    assert_same_run(run("log_softmax"), run("softmax"))


class Wrapped(nn.Layer):
    def apply(self, scope, x):
        return scope.apply("inner", nn.Dense(3), x)


@pytest.mark.parametrize(
    "ending",
    [
        Wrapped(),
        nn.Dense(3) >> nn.Dropout(0.1),
        nn.Dense(3, "softmax") >> nn.Dropout(0.1),
        nn.Dense(3, "softmax") >> nn.BatchNorm(),
        nn.Dense(3, "tanh"),
        nn.Dense(3, "relu"),
        nn.Dense(3) >> nn.Lambda(lambda z: z - rv.logsumexp(z, axis=-1, keepdims=True)),
    ],
)
@pytest.mark.parametrize(
    "loss", ["categorical_cross_entropy", lambda t, p: nn.losses.categorical_cross_entropy(t, p)]
)
def test_outputs_that_are_no_probabilities_are_refused(ending, loss, on_numpy):
    with pytest.raises(rv.Error, match="takes probabilities"):
        quietly(train.trainer(INPUT >> ending, loss, optim.sgd(0.1)), [(X, LABELS)], epochs=3)


def test_compiled_code_checks_probabilities(backend):
    loop = train.trainer(INPUT >> nn.Dense(1, "tanh"), "binary_cross_entropy", optim.sgd(0.1))
    with pytest.raises(rv.Error, match="takes probabilities"):
        quietly(loop, data.batches((X, VALUES > 0), 8))


def test_a_users_own_softmax_is_taken(on_numpy):
    own = nn.Lambda(lambda z: rv.exp(z) / rv.sum(rv.exp(z), axis=-1, keepdims=True))
    runs = [
        quietly(train.trainer(model, "categorical_cross_entropy", optim.sgd(0.5)), [(X, LABELS)])
        for model in (INPUT >> nn.Dense(3) >> own, INPUT >> nn.Dense(3, "softmax"))
    ]
    assert_same_run(*runs)


@pytest.mark.parametrize("head", ["softmax", "log_softmax"])
@pytest.mark.parametrize("loss", ["binary_cross_entropy", "huber", lambda t, p: (t - p) ** 2])
def test_a_softmax_of_one_output_is_refused(head, loss, on_numpy):
    with pytest.raises(rv.Error, match="softmax of one output"):
        quietly(train.trainer(INPUT >> nn.Dense(1, head), loss, optim.sgd(1)), [(X, VALUES > 0)])


def test_logits_under_a_users_loss_are_not_cut_at_a_half(on_numpy):
    loop = train.evaluator(IDENTITY, lambda t, p: BINARY_LOGITS(t, p))
    run = partial(quietly, batches=[(X[:, :1], X[:, 0] > 0)], weights=IDENTITY.init(X))
    with pytest.raises(rv.Error, match="threshold=0 for logits"):
        run(loop.metric("accuracy"))
    assert run(loop.metric(partial(nn.metrics.accuracy, threshold=0))).metrics["accuracy"] == 1


def areas(loss, scores, *rest, size, metrics=("auc", "average_precision")):
    loop = train.evaluator(IDENTITY, loss)
    for metric in metrics:
        loop = loop.metric(metric)
    state = quietly(loop, data.batches((scores, *rest), size), IDENTITY.init(scores[:1]))
    return [state.metrics["auc"], state.metrics["average_precision"]]


@pytest.mark.parametrize(
    ("loss", "logits"),
    [
        (BINARY_LOGITS, [[18], [20], [22], [24]]),
        (BINARY_LOGITS, [[-240], [-220], [-200], [-180]]),
        (CATEGORICAL_LOGITS, [[9, 27], [0, 20], [-9, 13], [-20, 4]]),
    ],
)
def test_large_logits_keep_their_order(loss, logits, on_numpy):
    given = [nn.metrics.get("auc"), "average_precision"]
    assert areas(loss, np.float32(logits), np.array([0, 0, 1, 1]), size=3, metrics=given) == [1, 1]


SCALES = {
    "wide": lambda z: 10 * (z - 3),
    "narrow": lambda z: 1e-20 * z,
    "far": lambda z: 1e3 + z / 10,
    "tied": lambda z: z.round(1),
}


@pytest.mark.parametrize(
    ("scale", "is_sorted"), [*((name, False) for name in SCALES), ("wide", True)]
)
def test_areas_are_scikit_learns_at_any_size_and_scale(scale, is_sorted):
    chance = np.random.default_rng(1)
    bits, weights = chance.random(150_000) < 0.05, chance.exponential(size=150_000)
    scores = SCALES[scale](chance.normal(size=bits.size) + 2 * bits).astype("f")
    order = np.argsort(scores) if is_sorted else slice(None)
    with rv.use_backend("native"):
        found = areas(BINARY_LOGITS, scores[order], bits[order], weights[order], size=5000)
    theirs = sk.roc_auc_score, sk.average_precision_score
    assert found == pytest.approx(
        [f(bits, scores, sample_weight=weights) for f in theirs], abs=2e-5
    )


def test_areas_of_many_classes_are_scikit_learns(on_numpy):
    chance = np.random.default_rng(2)
    hot = np.eye(9, dtype="f")[chance.integers(9, size=24_000)]
    logits = (8 * (chance.normal(size=hot.shape) + 2 * hot)).astype("f")
    shares = softmax(logits.astype("d"), axis=1)
    odds = logits - np.log(np.exp(logits.astype("d")) @ (1 - np.eye(9)))
    assert np.allclose(1 / (1 + np.exp(-odds)), shares)
    wanted = [sk.roc_auc_score(hot, odds), sk.average_precision_score(hot, odds)]
    assert areas(CATEGORICAL_LOGITS, logits, hot, size=8000) == pytest.approx(wanted, abs=1e-4)


def test_outputs_with_their_own_weights_accumulate_as_one_batch():
    dense = partial(nn.Dense, 1, use_bias=False, kernel_initializer="zeros")
    model = nn.outputs({name: INPUT >> dense(name=name) for name in "ab"})
    targets = {"a": np.float32([1, 1, 3, 3]), "b": np.float32([5, 0, 0, 0])}
    source = np.ones((4, 1)), targets, {"a": np.ones(4), "b": np.float32([1, 0, 0, 0])}
    loop = train.trainer(model, "mean_squared_error", optim.MultiSteps(optim.sgd(0.1), 2))
    params = quietly(loop, data.batches(source, 2)).weights.params
    assert [params[name]["kernel"].item() for name in "ab"] == pytest.approx([0.4, 1.0])


TRUNK = INPUT >> nn.Dense(5, "tanh")
TWO = nn.outputs({"class": TRUNK >> nn.Dense(3, "softmax"), "value": TRUNK >> nn.Dense(1)})
TARGETS = {"class": LABELS, "value": VALUES}
BY_CLASS = partial(nn.losses.categorical_cross_entropy, class_weight={0: 9.0})


@pytest.mark.parametrize(
    ("model", "loss", "weights"),
    [
        (TWO, "categorical_cross_entropy", {"value": np.arange(24) > 17}),
        (TWO, "categorical_cross_entropy", {"value": np.zeros(24), "class": np.arange(24)}),
        (TWO, BY_CLASS, np.ones(24)),
        (TWO.mixed_precision("float16"), BY_CLASS, np.ones(24)),
    ],
)
def test_a_shared_trunk_accumulates_as_one_batch(model, loss, weights, on_numpy, tmp_path):
    def trainer(optimizer):
        losses = {"class": loss, "value": "huber"}
        return train.trainer(model, losses, optimizer, loss_weights={"value": 0.5})

    whole = quietly(trainer(optim.sgd(0.1)), [(X, TARGETS, weights)], epochs=2)
    loop, batches = (
        trainer(optim.MultiSteps(optim.sgd(0.1), 3)),
        data.batches((X, TARGETS, weights), 10),
    )
    halted = quietly(loop.on("iteration_completed", train.State.halt, once=2), batches)
    train.save_state(tmp_path / "state", halted)
    parts = quietly(loop.from_state(train.load_state(tmp_path / "state")), batches, epochs=2)
    for a, b in zip(*(rv.tree.leaves(s.weights) for s in (whole, parts)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6 if model is TWO else 2e-4)


GATHERING = optim.MultiSteps(optim.sgd(0.1), 2)
NESTED = [optim.chain(optim.identity(), GATHERING), optim.MultiSteps(GATHERING, 1)]


@pytest.mark.parametrize("optimizer", NESTED)
@pytest.mark.parametrize(
    ("loss", "weights"), [("categorical_cross_entropy", {"value": np.ones(24)}), (BY_CLASS, None)]
)
def test_weights_by_output_need_multi_steps_on_the_outside(on_numpy, optimizer, loss, weights):
    loop = train.trainer(TWO, {"class": loss, "value": "huber"}, optimizer)
    with pytest.raises(rv.Error, match="Put the rest inside it"):
        quietly(loop, [(X, TARGETS, weights)])


@pytest.mark.parametrize("optimizer", NESTED)
@pytest.mark.parametrize("is_padded", [True, False])
def test_so_do_outputs_with_other_masks(on_numpy, optimizer, is_padded):
    x, lengths = nn.Input("x"), np.array([1, 2, 4, 4])
    rows = [X[:length] for length in lengths]
    inputs, targets, steps = rows, [each[:, :1] for each in rows], x
    if not is_padded:
        inputs = {"x": np.stack([X[:4]] * 4), "mask": np.arange(4) < lengths[:, None]}
        targets, steps = (
            inputs["x"][..., :1],
            nn.GRU(2, return_sequences=True)(x, mask=nn.Input("mask")),
        )

    def trained(other, wanted, optimizer, size):
        model = nn.outputs(
            {"a": steps >> nn.Dense(1, name="a"), "b": other >> nn.Dense(1, name="b")}
        )
        batches = data.batches((inputs, {"a": targets, "b": wanted}), size)
        return rv.tree.leaves(quietly(train.trainer(model, "huber", optimizer), batches).weights)

    whole = trained(steps, targets, optim.sgd(0.1), 4)
    for a, b in zip(whole, trained(steps, targets, optimizer, 2), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)
    with pytest.raises(rv.Error, match="Put the rest inside it"):
        trained(steps >> nn.GRU(2), np.ones(4), optimizer, 2)


@pytest.mark.parametrize("optimizer", NESTED)
def test_so_does_an_output_for_each_step_beside_one_for_each_row(on_numpy, optimizer):
    x = nn.Input("x")
    model = nn.outputs({"a": x >> nn.Dense(1, name="a"), "b": x >> nn.GRU(1, name="b")})
    batches = [(X[None, :n], {"a": X[None, :n, :1], "b": np.ones(1)}) for n in (2, 5)]
    with pytest.raises(rv.Error, match="Put the rest inside it"):
        quietly(train.trainer(model, "huber", optimizer), batches)


@pytest.mark.parametrize("dtype", [rv.bfloat16, rv.float16])
def test_small_updates_of_half_precision_weights_add_up(dtype):
    model = INPUT >> nn.Dense(1, use_bias=False, kernel_initializer="ones")
    loop = train.trainer(model, "mean_absolute_error", optim.sgd(2**-13), dtype=dtype)
    state = quietly(loop, data.batches((np.ones((1024, 1)), np.full(1024, 9.0)), 1))
    assert state.weights.params["dense_0"]["kernel"].item() == 1.125


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.ema(0.999, accumulator_dtype=rv.float16),
        lambda: optim.sgd(0.1, 0.99, accumulator_dtype=rv.bfloat16),
        lambda: optim.adam(0.1, b1=0.99, mu_dtype=rv.bfloat16),
    ],
)
def test_an_average_that_would_stall_in_a_half_type_is_refused(make):
    with pytest.raises(rv.Error, match="too coarse"):
        make()
