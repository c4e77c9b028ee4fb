"""Probabilities are not taken for logits, nor a regression's targets for classes."""

from functools import partial

import numpy as np
import pytest
from scipy import special

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.nn import activations, losses, metrics

pytestmark = pytest.mark.usefixtures("on_numpy")

X = np.random.default_rng(0).normal(size=(6, 3)).astype("f")
LABELS = np.array([0, 1, 1, 0, 1, 0])
CATEGORICAL = partial(losses.categorical_cross_entropy, from_logits=True)
BINARY = partial(losses.binary_cross_entropy, from_logits=True)
SOFTMAX, SIGMOID = nn.Dense(2, "softmax"), nn.Dense(1, "sigmoid")


def fit(head, loss, *weights):
    loop = train.trainer(nn.Input("x") >> head, loss, optim.sgd(0.1))
    return loop.run(data.batches((X, LABELS, *weights), 6), progress=False)


@pytest.mark.parametrize("weights", [(), (np.arange(6.0),)], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (SOFTMAX, lambda t, p: 2 * CATEGORICAL(t, p)),
        (SIGMOID, lambda t, p: BINARY(t, p[:, 0])),
        (SOFTMAX >> nn.Activation("softmax"), "categorical_cross_entropy"),
        (nn.Lambda(lambda x: (e := rv.exp(x)) / e.sum(axis=-1, keepdims=True)), CATEGORICAL),
    ],
)
def test_probabilities_are_refused_as_logits(head, loss, weights):
    with pytest.raises(rv.Error, match="applied twice"):
        fit(head, loss, *weights)


def test_they_are_refused_in_a_step_of_ones_own():
    model = nn.Input("x") >> SOFTMAX
    init, apply = model.build()
    with pytest.raises(rv.Error, match="applied twice"):
        rv.grad(lambda weights: CATEGORICAL(LABELS, rv.jit(apply)(weights, X)))(init(X))


def test_logits_that_were_made_of_probabilities_are_taken():
    found = rv.jit(lambda x: CATEGORICAL(LABELS, rv.log(activations.softmax(x))))(X)
    wanted = -special.log_softmax(X, axis=1)[np.arange(6), LABELS].mean()
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.f1, metrics.auc])
@pytest.mark.parametrize("targets", [X, special.expit(X)], ids=["any", "0 to 1"])
def test_a_metric_of_classes_refuses_rows_that_name_no_class(metric, targets):
    with pytest.raises(rv.Error, match="For a regression"):
        metric(targets, special.softmax(X, axis=1))


def test_soft_signed_and_absent_rows_are_labels():
    rows = [[0.1, 0.8, 0.1], [-1, -1, 1], [0, 0, 0]]
    assert metrics.accuracy(rows, np.eye(3)[[1, 0, 0]], sample_weight=[1, 1, 0]) == 0.5


@pytest.mark.parametrize(("given", "made"), [((6,), (6, 1, 1, 1)), ((6, 3), (6, 1, 3))])
def test_a_users_loss_does_not_broadcast_over_axes_of_one(given, made):
    true = np.arange(np.prod(given), dtype="f").reshape(given)
    squared = metrics.get(lambda t, p: rv.mean((t - p) ** 2))
    assert squared(true, true.reshape(made) + 2) == 4


@pytest.mark.parametrize("last", [nn.Dropout(0.01), nn.AlphaDropout(0.01) >> nn.Flatten()])
def test_a_trainer_refuses_dropout_after_the_head(last):
    model = nn.Input("x") >> SIGMOID >> last
    with pytest.raises(rv.Error, match="dropout before the last layer"):
        train.trainer(model, "binary_cross_entropy", optim.sgd(0.1))
    evaluator = train.evaluator(model, "binary_cross_entropy")
    state = evaluator.run(data.batches((X, LABELS), 6), model.init(X), progress=False)
    assert state.metrics["loss"] > 0


FRACTIONS, SCORES = np.float32([0.1, 0.4, 0.6, 0.9]), np.float32([0.2, 0.7, 0.8, 0.9])


@pytest.mark.parametrize("name", ["accuracy", "f1", "true_positives", "auc", "average_precision"])
def test_fractions_are_binary_labels_only_if_said_to_be_soft(name):
    metric = getattr(metrics, name)
    for refusing in (
        metric,
        metrics.get(name, "mean_squared_error"),
        metrics.get(name, np.subtract),
    ):
        with pytest.raises(rv.Error, match=f"metric {name} .*regression.*soft_labels=True"):
            refusing(FRACTIONS, SCORES)
    wanted = metric(FRACTIONS > 0.5, SCORES)
    assert metric(FRACTIONS, SCORES, soft_labels=True) == wanted
    assert metrics.get(name, "binary_cross_entropy")(FRACTIONS, SCORES) == wanted


def test_a_loop_refuses_the_accuracy_of_a_regression_but_not_of_absent_rows():
    loop = train.evaluator(model := nn.Input("x") >> nn.Dense(1), "huber").metric("accuracy")
    x, y = np.zeros((2, 1)), np.float32([0, 0.3])
    with pytest.raises(rv.Error, match="For a regression"):
        loop.run([(x, y, np.float32([1, 1]))], model.init(x), progress=False)
    state = loop.run([(x, y, np.float32([1, 0]))], model.init(x), progress=False)
    assert state.metrics["accuracy"] == 1
