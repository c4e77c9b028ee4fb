"""Shapes, labels and values at which losses are known to go wrong."""

import math
from functools import partial

import numpy as np
import pytest

import ranvier as rv
from ranvier.nn import activations, losses, metrics
from ranvier.nn.losses.means import mean_and_weight
from ranvier.nn.losses.selection import logits_form, logits_head, takes_logits, takes_probabilities

PROBABILITIES = np.array([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]], "f")
ONE_HOT = np.array([[1, 0, 0], [0, 0, 1]])
CTC = losses.connectionist_temporal_classification
BINARY_LOGITS = partial(losses.binary_cross_entropy, from_logits=True)
CATEGORICAL_LOGITS = partial(losses.categorical_cross_entropy, from_logits=True)
ELEMENTWISE = ["mean_squared_error", "mean_absolute_error", "huber", "log_cosh", "poisson"]
ELEMENTWISE += ["hinge", "soft_margin", "binary_cross_entropy"]


@pytest.fixture(params=["un-jitted", "compiled"])
def run(request, backend):
    return rv.jit if request.param == "compiled" else lambda fn: fn


def test_a_column_is_not_broadcast_against_a_row(run):
    column, row = np.array([[1.0], [2.0], [4.0]], "f"), np.array([1, 2, 4])
    assert run(losses.mean_squared_error)(row, column).item() == 0
    assert run(losses.mean_squared_error)(column, row).item() == 0


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_only_a_trailing_axis_of_one_is_aligned(name):
    loss, true, pred = losses.get(name), np.array([1.0, 0.0, 1.0]), np.array([0.2, 0.5, 0.9])
    each = loss(true[:, None], pred[:, None], "none").tolist()
    for pair in [(true, pred), (true, pred[:, None]), (true[:, None], pred)]:
        assert loss(*pair, "none").tolist() == each
    for shape in [(3, 3), (1, 3), (1,), (3, 1, 1), (2,)]:
        with pytest.raises(rv.Error) as caught:
            loss(true, np.full(shape, 0.5))
        assert "(3,)" in str(caught.value)
        assert str(shape) in str(caught.value)


def test_labels_in_every_form(run):
    indices = np.array([0, 2])
    forms = [indices, indices[:, None], indices.astype("u1"), indices.astype(float)]
    forms += [ONE_HOT.astype(dtype) for dtype in (bool, "u1", int, "f2", float)]

    def figures(forms, pred):
        return [
            (losses.categorical_cross_entropy(y, pred), metrics.accuracy(y, pred)) for y in forms
        ]

    for loss, accuracy in run(figures)(forms, PROBABILITIES):
        assert (round(loss.item(), 4), loss.dtype, accuracy.item()) == (0.2899, rv.float32, 1)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("label", [3, -1, 3.0])
@pytest.mark.parametrize(
    "fn",
    [
        losses.categorical_cross_entropy,
        rv.grad(CATEGORICAL_LOGITS, argnums=1),
        losses.categorical_hinge,
        metrics.accuracy,
        metrics.f1,
    ],
)
def test_a_label_out_of_range_is_refused(fn, label, jitted):
    with pytest.raises(IndexError, match=rf"{int(label)} is out of range for size 3: use 0 to 2"):
        (rv.jit(fn) if jitted else fn)(np.array([0, label]), PROBABILITIES)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(
    ("fn", "true", "pred"),
    [
        (losses.categorical_cross_entropy, [0, 1.5], PROBABILITIES),
        (losses.categorical_cross_entropy, [0, np.nan], PROBABILITIES),
        (losses.binary_cross_entropy, [0, 2], [0.5, 0.5]),
        (losses.binary_cross_entropy, [-1.0, 1.0], [0.5, 0.5]),
        (metrics.accuracy, [0, 2], [0.5, 0.5]),
        (CTC, [[1, 3]], np.zeros((1, 4, 3))),
    ],
)
def test_other_impossible_labels_are_refused(fn, true, pred, jitted):
    with pytest.raises(IndexError, match="label"):
        (rv.jit(fn) if jitted else fn)(rv.asarray(true), rv.asarray(pred))


def test_class_indices_give_the_bits_of_their_one_hot_rows():
    logits = np.random.default_rng(0).normal(size=(5, 37)).astype(np.float32) * 9
    logits[1, 5:], labels = -np.inf, np.array([0, 3, 36, 7, 7])

    @partial(rv.jit, backend="native")
    def scored(true):
        loss = partial(losses.categorical_cross_entropy, true, from_logits=True)
        return rv.value_and_grad(loss)(rv.asarray(logits))

    one_hot = np.eye(37, dtype=np.float32)[labels]
    for found, expected in zip(scored(labels), scored(one_hot), strict=True):
        np.testing.assert_array_equal(found, expected)
        assert np.isfinite(found).all()


def test_a_saturated_output_keeps_its_loss_and_gradient(run):
    binary = logits_form("binary_cross_entropy", activations.sigmoid)
    value, slope = run(rv.value_and_grad(binary, argnums=1))(np.array([1]), np.float32([-40]))
    assert (value.item(), slope.tolist()) == (40, [-1])
    categorical = logits_form("categorical_cross_entropy", activations.softmax)
    logits = np.float32([[-1e4, 1e4, -np.inf]])
    value, slope = run(rv.value_and_grad(categorical, argnums=1))(np.array([0]), logits)
    assert (value.item(), slope.tolist()) == (2e4, [[-1, 1, 0]])


def test_logits_are_smooth_at_zero_and_exact_when_right():
    slope = rv.grad(lambda x: BINARY_LOGITS(1, x))
    assert (slope(0.0).item(), rv.grad(slope)(0.0).item()) == (-0.5, 0.25)
    assert BINARY_LOGITS([1], [40.0]).item() == pytest.approx(math.exp(-40), rel=1e-6, abs=0)


@pytest.mark.parametrize("name", sorted(set(losses.__all__) - {"get", CTC.__name__}))
def test_no_nan_at_ordinary_edges(name):
    loss = losses.get(name)
    true = np.float32([[0, 0], [1, 0], [0, 1], [1, 0], [1, 0]])
    true = true[:, 0] if name == "margin_ranking" else true
    pred = np.float32([[0, 0], [1, 0], [1, 0], [0, 0], [1e-30, 1e15]])
    if takes_probabilities(name):
        pred = np.float32([[0, 0], [1, 0], [1, 0], [0, 1], [1e-30, 1]])
    value, slope = rv.value_and_grad(loss, argnums=1)(true, pred)
    assert np.isfinite(value)
    assert np.isfinite(slope).all()
    assert loss(true[:0], pred[:0]).item() == 0


def test_log_cosh_is_accurate_at_both_ends():
    got = losses.log_cosh(np.zeros(3), np.float32([1e-6, -1e-3, 1e30]), "none")
    np.testing.assert_allclose(got, [5e-13, 4.9999992e-7, 1e30], rtol=1e-6)


def test_half_predictions_are_scored_in_float32():
    value = losses.mean_squared_error(np.zeros(4), rv.full((4,), 1000, dtype=rv.float16))
    assert (value.item(), value.dtype) == (1e6, rv.float32)


def test_weights_mask_positions_of_a_sequence():
    logits = np.random.default_rng(0).normal(size=(2, 3, 4))
    labels, keep = np.array([[1, 2, 0], [3, 0, 0]]), np.array([[1, 1, 0], [1, 0, 0]], bool)
    wanted = CATEGORICAL_LOGITS(labels[keep], logits[keep]).item()
    value, weight = mean_and_weight(CATEGORICAL_LOGITS, labels, logits, keep)
    assert (value.item(), weight.item()) == (pytest.approx(wanted), 3)


def test_ctc_with_too_few_frames_is_infinite_and_harms_no_other_row():
    words, logits = np.array([[1, 1], [1, 0]]), np.zeros((2, 2, 2), "f")
    assert CTC(words, logits, "none").tolist() == [math.inf, pytest.approx(-math.log(0.75))]
    slope = np.asarray(rv.grad(CTC, argnums=1)(words, logits))
    assert not slope[0].any()
    assert np.isfinite(slope).all()
    assert CTC(words, logits, sample_weight=[0, 1]).item() == pytest.approx(-math.log(0.75))


def squared_errors(y_true, y_pred):
    return (y_pred - y_true) ** 2


def own_weighting(y_true, y_pred, sample_weight=None):
    return losses.mean_squared_error(y_true, y_pred, sample_weight=sample_weight)


@pytest.mark.parametrize("weights", [None, np.float32([1, 0, 2, 0.5, 3])])
@pytest.mark.parametrize(
    "loss",
    [
        "mean_squared_error",
        partial(losses.mean_squared_error, reduction="none"),
        squared_errors,
        lambda y_true, y_pred: rv.mean(squared_errors(y_true, y_pred)),
        own_weighting,
    ],
)
def test_batching_changes_no_figure(loss, weights):
    true, pred = rv.asarray([[1.0], [1], [1], [1], [4]]), rv.zeros((5, 1))
    wanted = np.average([1, 1, 1, 1, 16], weights=weights)
    for size in range(1, 9):
        rows = [slice(start, min(start + size, 5)) for start in range(0, 5, size)]
        parts = [
            mean_and_weight(loss, true[r], pred[r], None if weights is None else weights[r])
            for r in rows
        ]
        means, counts = np.array([[part.item() for part in pair] for pair in parts]).T
        assert np.average(means, weights=counts) == pytest.approx(wanted, rel=1e-7)


def test_class_weights_count_in_a_batchs_weight():
    loss = partial(losses.categorical_cross_entropy, class_weight={2: 4.0})
    assert mean_and_weight(loss, [0, 2], PROBABILITIES, [0.5, 2.0])[1].item() == 8.5


def test_logits_are_told_from_probabilities():
    smoothed = partial(losses.categorical_cross_entropy, label_smoothing=0.1)
    assert logits_form(smoothed, activations.softmax).keywords["label_smoothing"] == 0.1
    assert logits_form(smoothed, activations.sigmoid) is None
    assert logits_form("huber", None) is None
    assert takes_logits(partial(smoothed, from_logits=True))
    assert not takes_logits(smoothed)
    probabilities = logits_head(BINARY_LOGITS)([0.2, 0.4, -1, 3])
    assert metrics.accuracy([1, 1, 0, 1], probabilities).item() == 1


P = PROBABILITIES
BAD = [
    (lambda: losses.get("categorical_crossentropy"), "Did you mean 'categorical_cross_entropy'"),
    (lambda: losses.get(None), "name such as"),
    (lambda: losses.huber(P, P, "avg"), "Unknown reduction"),
    (lambda: losses.huber(P, P, delta=0), "delta"),
    (lambda: losses.huber(P, P, sample_weight=[1, 2, 3]), r"sample_weight of shape \(3,\)"),
    (lambda: losses.categorical_cross_entropy([0, 1, 2], P), r"\(3,\) .* \(2, 3\)"),
    (lambda: losses.categorical_cross_entropy([0, 0], P[:, :1]), "binary_cross_entropy"),
    (lambda: losses.categorical_cross_entropy([0, 1], P, label_smoothing=2), "label_smoothing"),
    (lambda: losses.categorical_cross_entropy([0, 1], P, class_weight=[1, 2]), "3 classes"),
    (lambda: losses.categorical_cross_entropy([0, 1], P, class_weight={3: 2}), "key 3"),
    (lambda: losses.margin_ranking([1, 1], P), "last axis of 2"),
    (lambda: CTC([1], P), "batch, time, classes"),
    (lambda: CTC([[1]], P[None], blank=3), "blank 3"),
    (lambda: CTC([[1]], P[None], input_lengths=[3]), "input length 3"),
    (lambda: logits_form(BINARY_LOGITS, activations.sigmoid), "applied twice"),
    (lambda: mean_and_weight(lambda t, p: None, P, P), "must return a tensor"),
    (lambda: mean_and_weight(lambda t, p: p[0], P, P), r"returned shape \(3,\)"),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[case[1] for case in BAD])
def test_bad_input_is_named(call, message):
    with pytest.raises(rv.Error, match=message):
        call()


@pytest.mark.parametrize("name", [*ELEMENTWISE, "cosine_similarity"])
def test_a_missing_target_of_weight_zero_leaves_the_gradient_as_if_it_were_not_there(name, backend):
    loss, pred = losses.get(name), rv.asarray([[0.3, 0.6], [0.2, 0.9]])
    targets = np.array([[1, 0], [np.nan, np.nan]], "f")
    found = rv.jit(rv.grad(lambda pred: loss(targets, pred, sample_weight=[1, 0])))(pred)
    alone = rv.grad(lambda pred: loss(targets[:1], pred[:1]))(pred)
    np.testing.assert_allclose(found, alone, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (losses.huber, {"delta": "1"}),
        (losses.binary_cross_entropy, {"label_smoothing": None}),
        (metrics.accuracy, {"threshold": "half"}),
        (metrics.precision, {"threshold": math.nan}),
    ],
)
def test_an_option_that_is_no_number_is_named(function, options):
    with pytest.raises(rv.Error, match=next(iter(options))):
        function([1], [0.5], **options)


@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (partial(activations.softmax, axis=-1), "categorical_cross_entropy"),
        (partial(activations.sigmoid), "binary_cross_entropy"),
    ],
)
def test_a_head_given_as_a_partial_does_not_saturate(head, loss):
    model, x = rv.nn.Input("x") >> rv.nn.Activation(head), np.array([[-40, 0]], "f")
    batches = [(x, np.array([[1, 0]]))]
    state = rv.train.evaluator(model, loss).run(batches, model.init(x), progress=False)
    expected = losses.get(loss)(*batches[0][::-1], from_logits=True).item()
    assert state.history[0]["loss"] == pytest.approx(expected) and expected > 20


@pytest.mark.parametrize(
    "loss", [losses.categorical_cross_entropy, CATEGORICAL_LOGITS, losses.kl_divergence]
)
def test_negative_soft_labels_are_refused_unless_their_weight_is_zero(loss):
    labels = np.array([[1, 0, 0], [-1, -1, 1]], "f")
    with pytest.raises(rv.Error, match="some are negative"):
        loss(labels, PROBABILITIES)
    assert np.isnan(rv.jit(loss)(labels, PROBABILITIES).item())
    assert loss(labels, PROBABILITIES, sample_weight=[1, 0]) == loss(labels[:1], PROBABILITIES[:1])
