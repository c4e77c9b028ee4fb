"""The estimators against scikit-learn's MLP after its `StandardScaler`, on its four small tables.

`error` is 1 less the accuracy, or 1 less R², with each side's defaults, as the mean of five folds
over several seeds. `fit` has one hidden layer of equal width, equal epochs, and compiled code.
"""

import warnings

import numpy as np
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.worker import Figures, best_seconds

SEEDS = range(3)
WIDTH, EPOCHS = 100, 200  # The MLP's defaults.


def measure(contender: str, table: str, budget: float) -> Figures:
    """The figures of "ranvier-native" or "sklearn"."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    x, y = getattr(datasets, f"load_{table}")(return_X_y=True)
    classifies = table != "diabetes"
    make = _ours if contender == "ranvier-native" else _theirs
    scores = []
    for seed in SEEDS:
        folds = (StratifiedKFold if classifies else KFold)(5, shuffle=True, random_state=seed)
        scores.append(cross_val_score(make(classifies, seed, equal=False), x, y, cv=folds))
    timed = make(classifies, 0, equal=True).fit(x, y)
    return {"error": 1 - np.mean(scores), "fit_s": best_seconds(lambda: timed.fit(x, y), budget)}


def _ours(classifies: bool, seed: int, equal: bool):
    from ranvier.estimators import Classifier, Regressor

    options = {"width": WIDTH, "depth": 1, "epochs": EPOCHS} if equal else {}
    return (Classifier if classifies else Regressor)(random_state=seed, **options)


def _theirs(classifies: bool, seed: int, equal: bool):
    options = {"hidden_layer_sizes": (WIDTH,), "max_iter": EPOCHS, "n_iter_no_change": EPOCHS}
    kind = MLPClassifier if classifies else MLPRegressor
    mlp = kind(random_state=seed, **(options if equal else {}))
    return make_pipeline(StandardScaler(), mlp)
