"""Metrics beside scikit-learn's, whatever the batching."""

import pickle
from functools import partial

import numpy as np
import pytest
from sklearn import metrics as sk

import ranvier as rv
from ranvier.nn import losses, metrics

RNG = np.random.default_rng(0)
ROWS = 42
WEIGHTS = RNG.integers(0, 9, ROWS) / 4
BITS = RNG.integers(2, size=ROWS)
CHANCES = np.round(0.25 * BITS + 0.75 * RNG.random(ROWS), 1).astype("f")  # With many ties.
PAIRS = np.stack([1 - CHANCES, CHANCES], axis=1)
LABELS = RNG.integers(4, size=ROWS)
SHARES = RNG.dirichlet(np.ones(4), size=ROWS).astype("f")
TAGS = RNG.integers(2, size=(ROWS, 4))
TARGETS = 1e6 + RNG.normal(size=(ROWS, 2)) * [1, 5]  # Far from 0, where raw squares cancel.
GUESSES = TARGETS + RNG.normal(size=(ROWS, 2))

YES, BEST = CHANCES > 0.5, SHARES.argmax(1)
RATES = {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score}
COUNTS = ["true_negatives", "false_positives", "false_negatives", "true_positives"]


def count(name, true, decided, sample_weight):
    tables = sk.multilabel_confusion_matrix(true, decided, sample_weight=sample_weight)
    return (tables[1] if len(tables) == 2 else tables.sum(0)).ravel()[COUNTS.index(name)]


def cases():
    """Each is a metric, its options, targets, predictions, and scikit-learn's figure."""
    for pred in (CHANCES, PAIRS):
        yield "accuracy", {}, BITS, pred, partial(sk.accuracy_score, BITS, YES)
        yield "sensitivity", {}, BITS, pred, partial(sk.recall_score, BITS, YES)
        yield "specificity", {}, BITS, pred, partial(sk.recall_score, BITS, YES, pos_label=0)
        yield "auc", {}, BITS, pred, partial(sk.roc_auc_score, BITS, CHANCES)
        yield (
            "average_precision",
            {},
            BITS,
            pred,
            partial(sk.average_precision_score, BITS, CHANCES),
        )
        strict = partial(sk.f1_score, BITS, CHANCES > 0.75)
        yield "f1", {"threshold": 0.75}, BITS, pred, strict
        both = partial(sk.f1_score, BITS, YES, average="macro")
        yield "f1", {"average": "macro"}, BITS, pred, both
    for name, theirs in RATES.items():
        yield name, {}, BITS[:, None], CHANCES, partial(theirs, BITS, YES)
        yield name, {}, LABELS, SHARES, partial(theirs, LABELS, BEST, average="macro")
        for average in ("micro", "weighted"):
            figure = partial(theirs, LABELS, BEST, average=average)
            yield name, {"average": average}, np.eye(4)[LABELS], SHARES, figure
        figure = partial(theirs, TAGS, SHARES > 0.3, average="macro")
        yield name, {"multilabel": True, "threshold": 0.3}, TAGS, SHARES, figure
    for name in COUNTS:
        yield name, {}, BITS, CHANCES[:, None], partial(count, name, BITS, YES)
        yield name, {}, LABELS, SHARES, partial(count, name, LABELS, BEST)
    unseen = np.pad(SHARES, [(0, 0), (0, 1)])
    yield "f1", {}, LABELS, unseen, partial(sk.f1_score, LABELS, BEST, average="macro")
    yield "accuracy", {}, LABELS, SHARES, partial(sk.accuracy_score, LABELS, BEST)
    right = lambda **weights: 1 - sk.hamming_loss(TAGS, SHARES > 0.5, **weights)  # noqa: E731
    yield "accuracy", {"multilabel": True}, TAGS, SHARES, right
    for scores in (SHARES, SHARES.round(1)):
        figure = partial(sk.top_k_accuracy_score, LABELS, scores, k=2)
        yield "top_k_categorical_accuracy", {"k": 2}, LABELS, scores, figure
    yield "auc", {}, LABELS, SHARES, partial(sk.roc_auc_score, LABELS, SHARES, multi_class="ovr")
    figure = partial(sk.average_precision_score, TAGS, SHARES)
    yield "average_precision", {"multilabel": True}, TAGS, SHARES, figure
    for name in ("mean_absolute_error", "root_mean_squared_error", "r2"):
        theirs = getattr(sk, name, sk.r2_score)
        yield name, {}, TARGETS, GUESSES, partial(theirs, TARGETS, GUESSES)
        first = TARGETS[:, 0], GUESSES[:, :1]
        yield name, {}, *first, partial(theirs, *first)


CASES = list(cases())
ONE_OF_EACH = list({case[0]: case for case in CASES}.values())


def running(case):
    return metrics.get(partial(getattr(metrics, case[0]), **case[1]))


def in_batches(metric, size, *columns):
    state = metric.init_for(columns[0][:size], columns[1][:size])
    start = rv.tree.map(lambda leaf: leaf.spec, state)
    for row in range(0, len(columns[0]), size):
        state = metric.update(state, *(column[row : row + size] for column in columns))
    assert rv.tree.map(lambda leaf: leaf.spec, state) == start
    return metric.result(state).item()


def test_every_metric_has_a_reference():
    assert {case[0] for case in CASES} == set(metrics.__all__) - {"get"}


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_matches_scikit_learn_whatever_the_batching(case, weights):
    name, options, true, pred, theirs = case
    wanted = pytest.approx(theirs(sample_weight=weights), rel=1e-9)
    assert getattr(metrics, name)(true, pred, **options, sample_weight=weights).item() == wanted
    columns = (true, pred) if weights is None else (true, pred, weights)
    for size in (1, 11):
        assert in_batches(running(case), size, *columns) == wanted


def test_compiled(backend):
    def epoch(case, batches):
        metric = running(case)
        start = metric.init_for(batches[0][0], batches[1][0])
        state, _ = rv.scan(
            lambda state, batch: (metric.update(state, *batch), None), start, batches
        )
        return metric.result(state)

    data = [tuple(x.reshape(6, 7, *x.shape[1:]) for x in (*c[2:4], WEIGHTS)) for c in ONE_OF_EACH]
    results = rv.jit(lambda data: list(map(epoch, ONE_OF_EACH, data)))(data)
    for case, result in zip(ONE_OF_EACH, results, strict=True):
        assert result.item() == pytest.approx(case[4](sample_weight=WEIGHTS), rel=1e-9), case[0]


@pytest.mark.parametrize(
    "squash",
    [lambda z: 1 / (1 + np.exp(-z)), lambda z: 1 / (1 + np.exp(8 - z)), lambda z: z],
    ids=["probabilities", "rare", "raw scores"],
)
def test_areas_stay_close_beyond_the_exact_limit(squash):
    rng = np.random.default_rng(1)
    bits = rng.random(100_000) < 0.05
    scores = squash(rng.normal(size=bits.size) + 1.5 * bits).astype("f")
    for name, theirs in [
        ("auc", sk.roc_auc_score),
        ("average_precision", sk.average_precision_score),
    ]:
        wanted = theirs(bits, scores)
        assert in_batches(metrics.get(name), 30_000, bits, scores) == pytest.approx(
            wanted, abs=1e-4
        )
        roomy = metrics.get(partial(getattr(metrics, name), exact_up_to=bits.size))
        assert in_batches(roomy, 30_000, bits, scores) == pytest.approx(wanted, rel=1e-12)


def test_counts_stay_exact_beyond_float32():
    ones = np.ones(3, "f")
    for name in ("true_positives", "accuracy"):
        metric = metrics.get(name)
        state = rv.tree.map(lambda leaf: leaf * 2**40, metric.update(metric.init(), ones, ones))
        state = metric.update(state, ones[:2], np.float32([1, 0]))
        hits = 3 * 2**40 + 1
        assert metric.result(state).item() == (hits / (hits + 1) if name == "accuracy" else hits)


def test_undefined_figures():
    assert metrics.precision([1, 0], [0.1, 0.2]).item() == 0
    assert np.isnan(metrics.auc([1, 1], [0.1, 0.2]))
    assert np.isnan(metrics.auc([0, 1], [np.nan, 0.2]))
    assert np.isnan(in_batches(metrics.get("auc"), 1, np.array([0, 1]), np.float32([np.nan, 0.2])))
    assert np.isnan(metrics.top_k_categorical_accuracy([0], [[np.nan, 0.1]]))
    flat = np.full(7, 0.1)
    assert (metrics.r2(flat, flat).item(), in_batches(metrics.get("r2"), 3, flat, flat + 1)) == (
        1,
        0,
    )
    for name in ("accuracy", "auc", "r2", "root_mean_squared_error"):
        metric = metrics.get(name)
        assert np.isnan(metric.result(metric.init()))
        assert np.isnan(metric(flat[:0], flat[:0]))


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=lambda case: case[0])
def test_built_ins_know_their_name_and_direction(case):
    name = case[0]
    metric, function = metrics.get(name), getattr(metrics, name)
    assert metric == metrics.get(function) == pickle.loads(pickle.dumps(metric))
    assert pickle.loads(pickle.dumps(function)) is function
    lower_is_better = name.startswith("false") or name.endswith("error")
    assert (metric.name, metric.mode) == (name, "min" if lower_is_better else "max")


def test_binary_cross_entropy_makes_outputs_independent():
    true, pred = [[1, 1, 0]], [[0.9, 0.2, 0.1]]
    assert metrics.get("accuracy")(true, pred).item() == 1
    assert metrics.get("accuracy", "binary_cross_entropy")(true, pred).item() == 2 / 3


def test_functions_and_losses_are_averaged_by_example():
    def worst(y_true, y_pred):
        return rv.max(abs(y_true - y_pred), axis=-1)

    true, pred = np.float32([[1], [1], [1], [1], [4]]), np.zeros((5, 1), "f")
    for size in range(1, 7):
        assert in_batches(metrics.get(worst), size, true, pred) == pytest.approx(1.6)
        assert in_batches(metrics.get("mean_squared_error"), size, true, pred) == 4
    assert (metrics.get(worst).name, metrics.get(worst).mode) == ("worst", None)
    assert metrics.get("binary_cross_entropy").wants_probabilities
    on_logits = metrics.get(partial(losses.binary_cross_entropy, from_logits=True))
    assert (on_logits.mode, on_logits.wants_probabilities) == ("min", False)


def test_a_users_state_grows_to_fit():
    class TotalMAE(metrics.Metric):
        def init(self):
            return 0

        def update(self, state, y_true, y_pred):
            return state + rv.sum(abs(y_true - y_pred), axis=0)

        def result(self, state):
            return rv.sum(state)

    metric = metrics.get(TotalMAE())
    assert metric.name == "total_mae"
    assert metric.init_for(rv.Spec((5, 2), rv.float64), GUESSES[:5]).tolist() == [0.0, 0.0]
    assert in_batches(metric, 5, TARGETS, GUESSES) == pytest.approx(np.abs(TARGETS - GUESSES).sum())


BAD = [
    (lambda: metrics.get("acuracy"), "Did you mean 'accuracy'"),
    (lambda: metrics.get(metrics.Metric), "instance of nn.Metric"),
    (lambda: metrics.get(partial(metrics.f1, treshold=0.3)), "no option 'treshold'"),
    (lambda: metrics.get(partial(metrics.auc, exact_up_to=0)), "exact_up_to"),
    (lambda: metrics.f1(BITS, CHANCES, average="marco"), "Did you mean 'macro'"),
    (lambda: metrics.f1(LABELS, SHARES, average="binary"), "needs two classes"),
    (lambda: metrics.top_k_categorical_accuracy(LABELS, SHARES, k=0), "at least 1"),
    (lambda: metrics.accuracy(LABELS[:5], SHARES), r"\(5,\) .* \(42, 4\)"),
    (lambda: metrics.r2(TARGETS, GUESSES[:, :1]), r"\(42, 2\) .* \(42, 1\)"),
    (lambda: metrics.auc(BITS, CHANCES, sample_weight=WEIGHTS[:5]), "sample_weight"),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[case[1] for case in BAD])
def test_bad_input_is_named(call, message):
    with pytest.raises(rv.Error, match=message):
        call()


@pytest.mark.parametrize("loss", ["hinge", "soft_margin"])
def test_the_scores_of_a_margin_loss_part_at_zero(loss):
    scores = CHANCES - 0.45
    assert metrics.get("accuracy", loss)(BITS, scores).item() == sk.accuracy_score(BITS, scores > 0)
