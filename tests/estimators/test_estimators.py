"""`Classifier` and `Regressor`, as scikit-learn and its users call them."""

import functools
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn import datasets
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator, estimator_checks_generator

import ranvier as rv
from ranvier import nn
from ranvier.estimators import Classifier, Regressor

_BY_CHANCE = "Rows are drawn by weight, which equals repeating them in distribution, not in bits."
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": _BY_CHANCE,
    "check_sample_weight_equivalence_on_sparse_data": _BY_CHANCE,
}
# These ask for equal bits in float32, so they run on native alone.
ON_NATIVE = dict.fromkeys(
    ("check_methods_sample_order_invariance", "check_methods_subset_invariance"),
    "On some CPUs, NumPy's BLAS rounds a row according to its place in the matrix.",
)


@pytest.fixture(autouse=True)
def on_native():
    with rv.use_backend("native"):
        yield


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_checks_pass(kind):
    # The checks use dozens of shapes for a few steps each, so compiling would be most of the time.
    estimator = kind(width=16, epochs=8, batch_size=128, learning_rate=0.1)
    with rv.use_backend("numpy"):
        check_estimator(
            estimator, expected_failed_checks=EXPECTED_FAILURES | ON_NATIVE, on_skip=None
        )
    checks = {
        check.func.__name__: (each, check) for each, check in estimator_checks_generator(estimator)
    }
    for each, check in map(checks.get, ON_NATIVE):
        check(each)


@functools.cache
def tumours():
    """The breast-cancer data with gaps, a category, ids, a text and a date that tell nothing."""
    bunch, random = datasets.load_breast_cancer(as_frame=True), np.random.default_rng(0)
    rows, words = len(bunch.data), ["seen", "again", "by", "nurse", "after", "scan", "pain"]
    frame = bunch.data.mask(random.random(bunch.data.shape) < 0.05).assign(
        clinic=random.choice(["north", "south", None], rows),
        patient=[f"p{n}" for n in range(rows)],
        note=[" ".join(random.choice(words, 4)) for _ in range(rows)],
        seen=pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900, rows), "D"),
    )
    return train_test_split(frame, bunch.target_names[bunch.target], test_size=0.4, random_state=0)


@pytest.fixture
def fitted():
    x, _, y, _ = tumours()
    return Classifier().fit(x, y)


def test_a_raw_frame_is_learnt_with_no_arguments(fitted):
    _, x, _, y = tumours()
    assert fitted.score(x, y) >= 0.95
    assert list(fitted.feature_names_in_) == list(x) and fitted.n_iter_ == 100
    probabilities = fitted.predict_proba(x)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-14)
    for table in (pl.from_pandas(x), x.iloc[:, ::-1].assign(more=1), x.to_dict("records")):
        assert np.array_equal(fitted.predict_proba(table), probabilities)
    assert np.array_equal(fitted.predict_proba(x[200:201]), probabilities[200:201])


def test_the_seed_fixes_every_bit_and_so_does_a_file(fitted, tmp_path):
    x, later, y, _ = tumours()
    expected = fitted.predict_proba(later)
    assert np.array_equal(clone(fitted).fit(x, y).predict_proba(later), expected)
    assert not np.array_equal(Classifier(random_state=1).fit(x, y).predict_proba(later), expected)
    joblib.dump(fitted, tmp_path / "fitted")
    assert np.array_equal(joblib.load(tmp_path / "fitted").predict_proba(later), expected)
    nn.save(tmp_path / "model", fitted.model_, fitted.weights_)
    model, weights = nn.load(tmp_path / "model")
    assert weights.classes == ("benign", "malignant")
    np.testing.assert_allclose(model.predict(weights, later), expected, rtol=1e-6)


def test_a_search_compiles_nothing_more_whatever_its_folds(fitted):
    x, _, y, _ = tumours()
    fitted.predict(x)
    grid = {"learning_rate": [0.02], "dropout": [0, 0.3], "random_state": [1, 2], "epochs": [3]}
    grid = {f"classifier__{name}": values for name, values in grid.items()}
    folds = [(np.arange(rows), np.arange(rows, len(x))) for rows in (40, 130, 300)]
    search = GridSearchCV(make_pipeline(FunctionTransformer(), Classifier()), grid, cv=folds)
    before = rv.compile_stats()
    scores = search.fit(x, y).cv_results_["mean_test_score"]
    after = rv.compile_stats()
    assert (after.traces, after.compiles) == (before.traces, before.compiles)
    with joblib.parallel_config("threading"):
        again = clone(search).set_params(n_jobs=2).fit(x, y)
    assert np.array_equal(again.cv_results_["mean_test_score"], scores) and len(set(scores)) > 1


X = np.random.default_rng(0).normal(size=(20_000, 2))
SMALL = {"width": 16, "epochs": 10, "early_stopping": False}


def test_weights_set_the_odds_even_of_a_rare_class():
    y = np.arange(len(X)) % 100 == 0

    def share(weights=None, **options):
        return Classifier(**SMALL, **options).fit(X, y, weights).predict_proba(X)[:, 1].mean()

    assert share() == pytest.approx(0.01, abs=0.003)
    assert share(class_weight="balanced") == pytest.approx(0.5, abs=0.03)
    assert share(1 + 2 * y, class_weight={True: 11}) == pytest.approx(0.25, abs=0.03)


def test_classes_that_are_digits_as_text_can_be_weighed():
    x, y = X[:100], (X[:100, 0] > 0) * 1
    expected = Classifier(**SMALL).fit(x, y, 1 + 4 * y).predict_proba(x)
    for weights in ({"1": 5}, {"0": 1, "1": 5, "not in this fold": 2}):
        given = Classifier(**SMALL, class_weight=weights).fit(x, y.astype(str))
        assert np.array_equal(given.predict_log_proba(x), np.log(expected))


def test_columns_go_by_position_if_either_table_has_no_names():
    x, y = X[:100], X[:100, 0] > 0
    frame = pd.DataFrame(x, columns=[1, 0])
    by_frame, by_matrix = (Classifier(**SMALL).fit(table, y) for table in (frame, x))
    expected = by_matrix.predict_proba(x)
    for fitted, table in [(by_matrix, frame), (by_frame, x), (by_frame, frame[[0, 1]])]:
        assert np.array_equal(fitted.predict_proba(table), expected)
    with pytest.raises(rv.Error, match="X has 3 features"):
        by_matrix.predict(pd.DataFrame(x[:, [1, 0, 1]]))


def test_a_small_table_with_no_noise_is_learnt_with_no_arguments():
    x = np.random.default_rng(0).uniform(-3, 3, (400, 1))
    y = np.sin(2 * x[:, 0])
    assert Regressor().fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.98


def test_a_row_of_no_weight_is_as_good_as_absent():
    x, y = X[:100].copy(), X[:100, 0] > 0
    expected = Classifier(**SMALL).fit(x[1:], y[1:]).predict_proba(X[:9])
    x[0] = np.inf
    given = Classifier(**SMALL).fit(x, y, np.arange(100) > 0)
    assert np.array_equal(given.predict_proba(X[:9]), expected)


def test_a_large_table_stops_early_and_keeps_its_best_epoch():
    stopped = Classifier(width=16, patience=2).fit(X, np.arange(len(X)) % 2)
    losses = [figures["validation_loss"] for figures in stopped.history_]
    assert stopped.n_iter_ == len(losses) == np.argmin(losses) + 3 < 100
    assert min(losses) == pytest.approx(np.log(2), abs=0.01)


def test_targets_of_any_scale_are_learnt_by_a_body_of_the_users_own():
    x = X[:500]
    y = np.stack([1e6 + 1e3 * x[:, 0] * x[:, 1], 1e-6 * x[:, 0], np.full(500, 7.0)], axis=1)
    body = nn.Dense(32, "tanh") >> nn.Dropout(0.01) >> nn.Dense(32, "relu")
    fitted = Regressor(body).fit(scipy.sparse.csr_array(x), y)
    predicted = fitted.predict(x)
    assert fitted.score(x, y) > 0.95 and (predicted[:, 2] == 7).all()
    by_model = fitted.model_.predict(fitted.weights_, x)
    assert (abs(by_model - predicted) <= 1e-5 * abs(y).max(axis=0)).all()


def test_the_dropout_that_is_trained_with_has_its_rate_and_keeps_the_mean():
    model = nn.Input("x") >> rv.estimators.TunedDropout(name="d")
    x = np.ones((101, 99), np.float32)
    weights = model.init(x).merge(buffers={"d/rate": 0.25})
    with rv.use_backend("numpy"):
        dropped = np.asarray(model.build("train")[1](weights, x, rv.random.key(0))[0])
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert dropped.mean() == pytest.approx(1, abs=0.02)


Y = np.arange(4) % 2
MISUSES = {
    "position 2 is missing": lambda: Classifier().fit(X[:4], ["a", "b", None, "a"]),
    "one class": lambda: Classifier().fit(X[:4], np.ones(4)),
    "Unknown label type": lambda: Classifier().fit(X[:4], X[:4, 0]),
    "y contains NaN": lambda: Regressor().fit(X[:2], [1, np.nan]),
    "y is masked": lambda: Regressor().fit(X[:4], np.ma.masked_equal(Y, 1)),
    "dates or durations": lambda: Regressor().fit(X[:2], pd.to_timedelta([1, None])),
    "'1', which is no class": lambda: Classifier(class_weight={"1": 2}).fit(X[:4], Y),
    "class's weight": lambda: Classifier(class_weight={1: -2}).fit(X[:4], Y),
    "dict by class": lambda: Classifier(class_weight=[1, 2]).fit(X[:4], Y),
    "y has 3": lambda: Regressor().fit(X[:4], Y[:3]),
    "not negative": lambda: Regressor().fit(X[:4], Y, -Y),
    "another order": lambda: Regressor().fit(pd.DataFrame(X[:4]), pd.Series(Y)[::-1]),
    "column 'pay'": lambda: Regressor().fit({"pay": ["1,5", "2,5", "3", "4"]}, Y),
    "made dense": lambda: Regressor().fit(scipy.sparse.coo_array((4, 2**40)), Y),
    "epochs": lambda: Regressor(epochs=0).fit(X[:4], Y),
    "early_stopping is": lambda: Regressor(early_stopping="yes").fit(X[:4], Y),
    "none can be held out": lambda: Classifier(early_stopping=True).fit(X[:2], Y[:2]),
    "Expected a layer": lambda: Regressor(nn.Input("x")).fit(X[:4], Y),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(message):
    with pytest.raises(rv.Error, match=message):
        MISUSES[message]()


def test_without_scikit_learn_the_error_names_the_extra():
    program = "import sys; sys.modules['sklearn'] = None; from ranvier.estimators import Regressor"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ranvier[sklearn]" in result.stderr


def test_other_weights_are_refused_and_not_ignored():
    x, y = datasets.load_wine(return_X_y=True)
    fitted = Classifier(epochs=1).fit(x, y)
    with pytest.raises(rv.Error, match=r"model_\.predict"):
        fitted.weights_ = fitted.model_.init(x)


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [
        (1e40, 0, rv.float64),
        (1e-50, 0, rv.float64),
        (1, 1.7e9, rv.float64),
        (0, 1e300, rv.float64),
        (10, 2000, rv.float32),
    ],
)
def test_a_regressors_model_predicts_as_it_does_for_targets_of_any_size(
    scale, offset, dtype, tmp_path
):
    x = np.linspace(0, 1, 64)[:, None]
    fitted = Regressor(epochs=5).fit(x, offset + scale * x[:, 0])
    nn.save(tmp_path / "model", fitted.model_, fitted.weights_)
    model, weights = nn.load(tmp_path / "model")
    with rv.use_backend("numpy"):
        found = np.asarray(model.predict(weights, x))[:, 0]
    assert found.dtype == dtype
    np.testing.assert_allclose(found, fitted.predict(x), rtol=0, atol=1e-4 * scale)
