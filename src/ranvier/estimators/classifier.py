"""The estimator of classes."""

import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from ranvier import nn
from ranvier.core.arguments import finite
from ranvier.core.cells import text_labels
from ranvier.core.errors import ArgumentError
from ranvier.estimators.base import Estimator
from ranvier.estimators.inputs import as_our_errors, sample_weights_of
from ranvier.estimators.network import HEAD

# Without any smoothing, the gradients of rows that are learnt sink to subnormals, which are slow.
_LOSS = functools.partial(nn.losses.categorical_cross_entropy, label_smoothing=1e-4)


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """A network that predicts one class of several, from an array or a raw frame.

    It is `nn.Features`, a body, and a softmax, trained with Adam. The body is `depth` layers of
    `width`, or the block of layers `model`. `class_weight` is "balanced" or a dict by class. After
    `fit`, `model_` and `weights_` are an ordinary model and its weights.

    >>> from ranvier.estimators import Classifier
    >>> frame = {"legs": [4, 2, None, 2], "coat": ["fur", "feathers", "fur", "feathers"]}
    >>> fitted = Classifier().fit(frame, ["cat", "hen", "cat", "hen"])
    >>> fitted.predict({"coat": ["fur"], "legs": [4]}).tolist()
    ['cat']
    """

    _PRIOR = 0.4

    def __init__(
        self,
        model: Any = None,
        *,
        width: int = 256,
        depth: int = 1,
        dropout: float = 0.2,
        epochs: int = 100,
        batch_size: int = 64,
        learning_rate: float = 0.01,
        weight_decay: float | str = "auto",
        early_stopping: bool | str = "auto",
        validation_fraction: float = 0.1,
        patience: int = 10,
        class_weight: dict[Any, float] | str | None = None,
        kinds: dict[str, str] | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.width = width
        self.depth = depth
        self.dropout = dropout
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.class_weight = class_weight
        self.kinds = kinds
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train afresh on the rows of `X` and their labels `y`, of shape `(rows,)`."""
        columns, weights = self._read(X, y, sample_weight)
        text_labels(y, "y")  # It names a missing label, where NumPy would fail to sort it.
        with as_our_errors():
            labels = column_or_1d(y, warn=True)
            assert_all_finite(labels, input_name="y")
            check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        self._present(codes, weights)
        if len(self.classes_) < 2:
            raise ArgumentError(f"There is only one class in y, {self.classes_[0]}. Add another.")
        weights = sample_weights_of(weights * self._class_weights(codes, weights), len(codes))
        head = nn.Dense(len(self.classes_), "softmax", name=HEAD)
        trained = self._fit(columns, codes, weights, head, _LOSS)
        names = trained.names.filled(classes={"": list(self.classes_)})
        self._weights = dataclasses.replace(trained, names=names)
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The probability of each of `classes_`, as `(rows, classes)`."""
        rounded = self._outputs(X)
        # They were float32, and scikit-learn's metrics want sums of 1 in the dtype that they get.
        return rounded / np.cumsum(rounded, axis=1)[:, -1:]

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        """The logarithms of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest of `classes_` for each row."""
        likeliest = self._outputs(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def _class_weights(self, codes: NDArray[Any], weights: NDArray[np.float64]) -> Any:
        """The weight that its class gives each row."""
        if self.class_weight is None:
            return 1
        if self.class_weight == "balanced":
            totals = np.bincount(codes, weights)
            return 1 / np.where(totals > 0, totals, 1)[codes]
        # scikit-learn's own function fails on classes that are digits as text, such as "1".
        given, classes = self.class_weight, self.classes_.tolist()
        if not isinstance(given, Mapping):
            raise ArgumentError(f"class_weight is 'balanced' or a dict by class, not {given!r}.")
        # A fold may lack a class, so a key is only suspect if some class has none.
        if (strays := given.keys() - classes) and set(classes) - given.keys():
            raise ArgumentError(
                f"class_weight has the key {min(map(repr, strays))}, which is no class of y. "
                f"Those are {reprlib.repr(classes)}."
            )
        each = [finite("A class's weight", given.get(name, 1), least=0) for name in classes]
        return np.array(each)[codes]
