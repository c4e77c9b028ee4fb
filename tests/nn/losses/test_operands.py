"""What losses and metrics are given: aligned targets, no absent rows, and real probabilities."""

from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import ranvier as rv
from ranvier import nn
from ranvier.nn import losses, metrics
from ranvier.nn.losses.means import mean_and_weight

pytestmark = pytest.mark.usefixtures("on_numpy")

RNG = np.random.default_rng(0)
KEPT = np.array([False, True, True, False, True, True, True])
WEIGHTS = np.float32([0, 1, 2, 0, 0.5, 1, 3])
BITS, LABELS = np.float32([0, 1, 0, 1, 1, 0, 1]), np.array([0, 1, 2, 0, 0, 2, 1])
CHANCES = RNG.random((7, 1)).astype("f")
SHARES = RNG.dirichlet(np.ones(3), 7).astype("f")


def spoiled(values, junk):
    values = values.astype(np.result_type(values, junk))
    values[~KEPT] = junk
    return values


def own_log_loss(true, pred):
    return -rv.mean(rv.log(rv.take_along_axis(pred, true[:, None], axis=1)))


def own_weighted(true, pred, sample_weight=1.0):
    errors = rv.log(pred / (true + 1)) ** 2
    return rv.sum(sample_weight * errors) / rv.sum(sample_weight * rv.ones_like(errors))


class Total(nn.Metric):
    def init(self):
        return {"errors": 0.0, "rows": 0}

    def update(self, state, y_true, y_pred):
        errors = state["errors"] + rv.sum(abs(y_true - y_pred))
        return {"errors": errors, "rows": state["rows"] + y_true.size}

    def result(self, state):
        return state["errors"] / state["rows"]


BY_CLASS = ["categorical_cross_entropy", "kl_divergence", "categorical_hinge", own_log_loss]
BY_VALUE = ["binary_cross_entropy", "log_cosh", "poisson", "hinge", own_weighted]
BY_VALUE += [lambda t, p: rv.mean(rv.sqrt(abs(t - p))), lambda t, p: (t - p) ** 2]
LOSSES = [(loss, LABELS, SHARES, -100) for loss in BY_CLASS]
LOSSES += [(loss, BITS, CHANCES, junk) for loss in BY_VALUE for junk in (np.nan, -100)]
LOSSES += [("categorical_cross_entropy", np.eye(3, dtype="f")[LABELS], SHARES, np.nan)]
CTC = "connectionist_temporal_classification"
LOSSES += [(CTC, LABELS[:, None], np.stack([SHARES, SHARES], axis=1), -100)]


@pytest.mark.parametrize(("loss", "true", "pred", "junk"), LOSSES)
def test_a_row_of_weight_zero_is_absent_from_a_loss_and_its_gradient(loss, true, pred, junk):
    both = rv.value_and_grad(lambda *batch: mean_and_weight(loss, *batch)[0], argnums=1)
    value, slope = both(spoiled(true, junk), spoiled(pred, np.nan), WEIGHTS)
    wanted, wanted_slope = both(true[KEPT], pred[KEPT], WEIGHTS[KEPT])
    assert value.item() == pytest.approx(wanted.item(), rel=1e-5)
    np.testing.assert_allclose(np.asarray(slope)[KEPT], wanted_slope, rtol=1e-5)
    assert not np.asarray(slope)[~KEPT].any()
    value, slope = both(spoiled(true, junk), spoiled(pred, np.nan), 0 * WEIGHTS)
    assert value.item() == 0 and not np.asarray(slope).any()


def test_the_derivative_by_a_weight_of_zero_is_kept():
    by_weight = rv.grad(lambda w: losses.mean_squared_error([3], [1.0], "sum", sample_weight=w))
    assert by_weight(rv.zeros(1)).tolist() == [4]


REGRESSION = ["mean_absolute_error", "root_mean_squared_error", "r2"]
PICKING = sorted(set(metrics.__all__) - {"get", *REGRESSION})
BY_CLASS_METRICS = [(name, LABELS, SHARES) for name in PICKING]
BINARY_METRICS = [(name, BITS, CHANCES) for name in PICKING if not name.startswith("top")]


@pytest.mark.parametrize("junk", [np.nan, -100, 1e30])
@pytest.mark.parametrize(
    ("name", "true", "pred"),
    BY_CLASS_METRICS + BINARY_METRICS + [(name, BITS, CHANCES) for name in REGRESSION],
)
def test_a_row_of_weight_zero_is_absent_from_a_metric(name, true, pred, junk):
    metric = metrics.get(name)
    wanted = metric(true[KEPT], pred[KEPT], WEIGHTS[KEPT]).item()
    found = metric(spoiled(true, junk), spoiled(pred, junk), WEIGHTS).item()
    assert found == pytest.approx(wanted, rel=1e-12)


@pytest.mark.parametrize("shape", [(8,), (2, 4)], ids=["rows", "positions"])
@pytest.mark.parametrize("metric", [Total(), lambda t, p: rv.mean(abs(t - p))])
def test_a_users_metric_without_weights_does_not_see_absent_examples(metric, shape):
    true, pred = np.float32([np.nan, 1, 2, 3, -100, 5, 6, np.nan]), np.arange(8.0) ** 2
    kept = true > 0
    found = metrics.get(metric)(true.reshape(shape), pred.reshape(*shape, 1), kept.reshape(shape))
    assert found.item() == pytest.approx(sk.mean_absolute_error(true[kept], pred[kept]))


def test_a_loss_that_is_no_mean_is_not_weighed_row_by_row():
    def root(true, pred):
        return rv.sqrt(rv.mean((true - pred) ** 2))

    with pytest.raises(rv.Error, match="root is not a mean over examples"):
        mean_and_weight(root, BITS, CHANCES[:, 0], np.ones(7))
    root.__name__ = "root_{k}"  # Braces in a name are only text.
    with pytest.raises(rv.Error, match=r"root_\{k\} is not a mean"):
        mean_and_weight(root, BITS, CHANCES[:, 0], np.ones(7))


def own_accuracy(true, pred):
    return rv.mean(rv.astype((pred > 0.5) == (true > 0.5), rv.float32))


@pytest.mark.parametrize(
    ("name", "true", "pred"), [*BY_CLASS_METRICS, *BINARY_METRICS, (own_accuracy, BITS, CHANCES)]
)
def test_a_nan_is_no_class(name, true, pred):
    metric, one_nan = metrics.get(name), pred.copy()
    one_nan[2, -1] = np.nan
    assert np.isnan(metric(true, one_nan))
    assert np.isnan(metric(true, np.full_like(pred, np.nan)))
    if true is BITS and name is not own_accuracy:
        assert np.isnan(metric(spoiled(true, np.nan), pred))


def pinball(true, pred):
    error = true - pred
    return rv.mean(error * error * rv.linspace(0, 2, 50))


@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize(
    ("function", "true", "pred"),
    [
        (lambda t, p: rv.mean((t - p) ** 2), BITS, CHANCES),
        (lambda t, p: (t - p) ** 2, BITS[:, None], CHANCES[:, 0]),
        (lambda t, p: rv.mean((t - p) ** 2), np.tile(BITS, (7, 1)), np.tile(CHANCES, (7, 1, 1))),
        (lambda t, p: rv.mean((t["a"] - p["a"]) ** 2), {"a": BITS}, {"a": CHANCES}),
        (pinball, BITS, CHANCES),
        # These do their own aligning.
        (lambda t, p: rv.mean((t - p[:, 0]) ** 2), BITS, CHANCES),
        (lambda t, p: rv.mean((t[:, None] - p) ** 2), BITS, CHANCES),
        (lambda t, p: pinball(t[:, None], p), BITS, CHANCES),
    ],
)
def test_a_users_function_gets_targets_that_do_not_broadcast(function, true, pred, rows):
    true, pred = rv.tree.map(lambda x: x[:rows], (true, pred))
    wanted = sk.mean_squared_error(*(x.ravel() for x in rv.tree.leaves((true, pred))))
    assert mean_and_weight(function, true, pred)[0].item() == pytest.approx(wanted, 1e-5)


def test_a_users_weights_do_not_broadcast_either():
    def weighted(true, pred, sample_weight):
        return rv.sum(sample_weight * (true - pred) ** 2) / rv.sum(sample_weight)

    wanted = sk.mean_squared_error(BITS, CHANCES, sample_weight=WEIGHTS)
    assert metrics.get(weighted)(BITS, CHANCES, WEIGHTS).item() == pytest.approx(wanted, 1e-5)


def test_a_users_targets_of_another_shape_are_left_alone():
    wanted = sk.log_loss(LABELS, SHARES)
    assert metrics.get(own_log_loss)(LABELS, SHARES).item() == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize("dtype", [rv.float16, rv.bfloat16])
def test_users_functions_do_not_add_up_in_a_half_type(dtype):
    true, pred = rv.zeros(301, dtype=dtype), rv.full(301, 768, dtype=dtype)
    assert Total()(true, pred).item() == 768
    assert metrics.get(lambda t, p: rv.mean((t - p + 1) ** 2))(true, pred).item() == pytest.approx(
        767**2, 1e-5
    )


@pytest.mark.parametrize(
    ("function", "true", "pred"),
    [
        (losses.categorical_cross_entropy, LABELS, np.log(SHARES)),
        (losses.categorical_cross_entropy, LABELS, 3 * SHARES),
        (losses.categorical_cross_entropy, [0], [[0, 0.3, 0.2]]),
        (losses.kl_divergence, SHARES, np.log(SHARES)),
        (losses.binary_cross_entropy, BITS, 2 * CHANCES - 1),
        (metrics.accuracy, BITS, 2 * CHANCES - 1),
        (metrics.f1, BITS, 4 * CHANCES),
        (partial(metrics.recall, threshold=0.8), BITS, np.log(SHARES[:, :2])),
        (metrics.auc, LABELS, np.log(SHARES)),
    ],
)
def test_what_cannot_be_probabilities_is_refused(function, true, pred):
    with pytest.raises(rv.Error, match="takes probabilities"):
        function(true, pred)


@pytest.mark.parametrize(
    "pred",
    [
        np.clip(SHARES, 0.2, 0.6),
        (SHARES + SHARES[::-1]) / 2,
        SHARES * (np.arange(3) != (LABELS[:, None] + 1) % 3),
        np.asarray(rv.asarray(softmax(40 * SHARES, axis=1), dtype=rv.bfloat16), "f"),
    ],
    ids=["clipped", "averaged", "masked", "rounded"],
)
def test_probabilities_need_not_be_a_bare_softmax(pred):
    chosen = pred[np.arange(7), LABELS] / pred.sum(axis=1)
    wanted = -np.log(np.clip(chosen, 1e-7, 1)).mean()
    assert losses.categorical_cross_entropy(LABELS, pred).item() == pytest.approx(wanted, 1e-5)


def test_options_say_how_to_read_raw_scores():
    scores = 2 * CHANCES - 1
    assert metrics.accuracy(BITS, scores, threshold=0) == sk.accuracy_score(BITS, scores > 0)
    logits, hot = 9 * SHARES + 9 * CHANCES, np.eye(3)[LABELS]
    for from_logits, ranked in [(True, softmax(logits, axis=1)), (False, logits)]:
        found = metrics.auc(LABELS, logits, from_logits=from_logits).item()
        assert found == pytest.approx(sk.roc_auc_score(hot, ranked))


@pytest.mark.parametrize("name", ["cross_entropy", "crossentropy", "CrossEntropyLoss"])
def test_a_bare_cross_entropy_names_both(name):
    with pytest.raises(rv.Error, match=r"'categorical_cross_entropy' for .*softmax.*'binary"):
        losses.get(name)


@pytest.mark.parametrize("name", ["accuracy", "f1", "auc"])
def test_a_classification_metric_on_a_regression_is_named(name):
    with pytest.raises(IndexError, match=f"metric {name} is for classes .*regression"):
        metrics.get(name, "mean_squared_error")([0.3, 7.5], [0.2, 7.0])
