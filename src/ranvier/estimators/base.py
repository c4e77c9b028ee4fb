"""What `Classifier` and `Regressor` share: their options, and the way from a table to outputs."""

import numbers
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ranvier import nn
from ranvier.core import intake
from ranvier.core.arguments import finite, whole_number
from ranvier.core.cells import read_table
from ranvier.core.columns import Cells, is_numbered
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.estimators import fitting, network
from ranvier.estimators.inputs import as_our_errors, as_table, sample_weights_of

# From this many rows on, those that are held out are not missed, and say when to stop.
_ENOUGH_TO_HOLD_OUT = 10_000
_SPREAD = nn.initializers.normal(0.5)


class Estimator(BaseEstimator):  # type: ignore[misc]
    """`Features`, a body and a head. A subclass stores the options and chooses the head."""

    #: The strength of the automatic weight decay, for the subclass's loss.
    _PRIOR: ClassVar[float]

    model: Any
    width: int
    depth: int
    dropout: float
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float | str
    early_stopping: bool | str
    validation_fraction: float
    patience: int
    kinds: dict[str, str] | None
    random_state: Any
    verbose: bool
    _weights: nn.Weights

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_weights")

    @property
    def weights_(self) -> nn.Weights:
        """The trained weights of `model_`. Only `fit` changes them."""
        return self._weights

    @weights_.setter
    def weights_(self, weights: nn.Weights) -> None:
        raise ArgumentError(
            "An estimator predicts with the weights that fit gave it. To use others, call "
            "model_.predict(weights, X)."
        )

    def _read(
        self, x: Any, y: Any, sample_weight: Any
    ) -> tuple[dict[str, Cells], NDArray[np.float64]]:
        """The columns of `x` and the weights of its rows. What an earlier fit learnt is gone."""
        for name in ("_weights", "feature_names_in_"):
            self.__dict__.pop(name, None)
        if y is None:
            raise ArgumentError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if np.ma.is_masked(y):  # scikit-learn's checks would read what lies under the mask.
            raise ArgumentError("Some of y is masked. Give those rows a target, or drop them.")
        intake.require_paired_rows({"X": x, "y": y, "sample_weight": sample_weight})
        table = as_table(x)
        columns = read_table(table, "X")
        if not columns:
            raise ArgumentError("There are no columns in X.")
        self.n_features_in_, self._had_matrix = len(columns), isinstance(table, np.ndarray)
        if not is_numbered(columns):
            self.feature_names_in_ = np.array(list(columns), object)
        return columns, sample_weights_of(sample_weight, len(next(iter(columns.values())).values))

    def _present(self, y: NDArray[Any], weights: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which rows count. The others reach no statistic and no vocabulary."""
        if len(y) != len(weights):
            raise ShapeError(f"X has {len(weights):,} rows, but y has {len(y):,}.")
        if not weights.any():
            raise ArgumentError("Every row has the weight zero, so there is nothing to learn from.")
        return weights > 0

    def _fit(
        self,
        columns: dict[str, Cells],
        y: NDArray[Any],
        weights: NDArray[np.float64],
        head: nn.Dense,
        loss: Any,
    ) -> nn.Weights:
        """Train, and give the weights of `model_`."""
        present = self._present(y, weights)
        if not present.all():
            y, weights = y[present], weights[present]
            columns = {name: c._replace(values=c.values[present]) for name, c in columns.items()}
        settings = self._settings(len(y), head.units)
        features = nn.Features.from_frame(columns, kinds=self.kinds, name=network.FEATURES)
        self.model_ = nn.Input(network.INPUT) >> features >> self._body() >> head
        examples = fitting.Examples(_encoded(features, columns), y, weights / weights.max())
        self._network, first = network.stand_in(self.model_, examples.x, settings.seed)
        self._trained, self.history_ = fitting.fit(self._network, first, loss, examples, settings)
        self.n_iter_ = int(self.history_[-1]["epoch"])
        return network.weights_for(self.model_, self._trained)

    def _outputs(self, x: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        table = as_table(x)
        if self._had_matrix or isinstance(table, np.ndarray):
            table = self._by_position(table)
        rows = _encoded(self.model_.layers[network.FEATURES], table)
        if not len(rows):
            raise ArgumentError("There are no rows in X.")
        return network.outputs_of(self._network, self._trained, rows)

    def _by_position(self, table: Any) -> dict[str, Cells]:
        """The columns of `table` under the names of those that `fit` had in their places."""
        columns = read_table(table, "X").values()
        if len(columns) != self.n_features_in_:
            raise ShapeError(
                f"X has {len(columns)} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        names = getattr(self, "feature_names_in_", map(str, range(len(columns))))
        return dict(zip(names, columns, strict=True))

    def _body(self) -> nn.Block:
        if self.model is not None:
            return nn.Block([nn.Block(self.model), nn.Dropout(self.dropout)])
        width, depth = whole_number("width", self.width, 1), whole_number("depth", self.depth, 0)
        # With Dense's own start, the units of a table of few columns would all bend at its mean.
        hidden = nn.Dense(
            width, "relu", kernel_initializer="lecun_uniform", bias_initializer=_SPREAD
        )
        return nn.Block([hidden.copy() >> nn.Dropout(self.dropout) for _ in range(depth)])

    def _settings(self, rows: int, outputs: int) -> fitting.Settings:
        if self.early_stopping not in ("auto", True, False):
            raise ArgumentError(
                f"early_stopping is True, False or 'auto', not {self.early_stopping!r}."
            )
        if not 0 < (fraction := finite("validation_fraction", self.validation_fraction)) < 1:
            raise ArgumentError(f"validation_fraction must lie between 0 and 1, not {fraction}.")
        stops = (
            rows >= _ENOUGH_TO_HOLD_OUT if self.early_stopping == "auto" else self.early_stopping
        )
        decay: Any = self.weight_decay
        if decay == "auto":
            # Like a prior, it fades as rows come. The limits keep it from zeroing every weight.
            decay = self._PRIOR * min(self.n_features_in_, 30) / outputs / max(rows, 200)
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            with as_our_errors():
                seed = check_random_state(seed).randint(2**31 - 1)
        return fitting.Settings(
            whole_number("epochs", self.epochs, 1),
            whole_number("batch_size", self.batch_size, 1),
            finite("learning_rate", self.learning_rate, least=0),
            finite("weight_decay", decay, least=0),
            fraction if stops else 0,
            whole_number("patience", self.patience, 1),
            int(seed),
            bool(self.verbose),
        )


def _encoded(features: Any, table: Any) -> NDArray[np.float32]:
    rows: NDArray[np.float64] = features.encode_input(table, "X")
    return rows.astype(np.float32)
