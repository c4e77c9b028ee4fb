"""From whatever a user calls a metric to a `Metric`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.nn.losses.selection import BY_NAME as LOSSES
from ranvier.nn.losses.selection import built_in_name, name_of, takes_probabilities, unwrap
from ranvier.nn.metrics import confusion, correctness, ranking, regression
from ranvier.nn.metrics.metric import FunctionMean, Metric

# Each built-in function, and its running form at the defaults.
_RUNNING: dict[Callable[..., Any], Any] = {
    correctness.accuracy: correctness.Accuracy(),
    correctness.top_k_categorical_accuracy: correctness.TopK(),
    regression.mean_absolute_error: regression.MeanAbsoluteError(),
    regression.root_mean_squared_error: regression.RootMeanSquaredError(),
    regression.r2: regression.R2(),
    **{getattr(confusion, name): confusion.Confusion(name) for name in confusion.NAMES},
    **{getattr(ranking, name): ranking.Ranking(name) for name in ranking.NAMES},
}
_BY_NAME = LOSSES | {function.__name__: function for function in _RUNNING}
# Under a built-in loss, outputs cannot be logits without the loop knowing.
_AS_THEY_ARE: dict[str, Any] = {"threshold": 0.5, "from_logits": False}
# What a loss tells of the outputs: each is a yes or no, and a margin's scores part at 0.
_IMPLIED: dict[str, dict[str, Any]] = {
    "binary_cross_entropy": {"multilabel": True, "soft_labels": True},
    "hinge": {"multilabel": True, "threshold": 0.0},
    "soft_margin": {"multilabel": True, "threshold": 0.0},
}


def get(
    metric: str | Callable[..., Any] | Metric, loss: str | Callable[..., Any] | None = None
) -> Metric:
    """The `Metric` for a name, a function, a `functools.partial` with options, or a loss.

    It gives the figure of all batches together, or an error for a function that cannot, such as a
    median. If the model's `loss` is binary cross-entropy, `multilabel` and `soft_labels` are true
    by default. Hinge and soft margin make the defaults `multilabel=True` and `threshold=0`.

    >>> metric = nn.metrics.get("precision")
    >>> state = metric.update(metric.init(), [1], [0.9])
    >>> metric.result(metric.update(state, [0, 0, 0], [0.8, 0.7, 0.6])).item()
    0.25
    """
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str):
        if metric not in _BY_NAME:
            raise unknown_name("metric", metric, _BY_NAME)
        metric = _BY_NAME[metric]
    if isinstance(metric, type) or not callable(metric):
        raise DTypeError(
            "A metric is a name such as 'accuracy', a function of (y_true, y_pred), or an instance "
            f"of nn.Metric, but got {metric!r}."
        )
    function, options = unwrap(metric)
    running = next((form for known, form in _RUNNING.items() if known is function), None)
    if running is not None:
        return _with_options(running, options, loss)
    name = built_in_name(metric)
    if name is None:
        return FunctionMean(metric, name_of(metric).strip("<>"), None, False)
    return FunctionMean(metric, name, "min", takes_probabilities(metric))


def _with_options(running: Any, options: dict[str, Any], loss: Any) -> Metric:
    known = {field.name for field in dataclasses.fields(running)} - {"name"}
    if unknown := options.keys() - known:
        raise ArgumentError(
            f"The metric {running.name} has no option {min(unknown)!r}. "
            f"Its options are: {', '.join(sorted(known)) or 'none'}."
        )
    loss_name = None if loss is None else built_in_name(loss)
    implied = {} if loss_name is None else _AS_THEY_ARE | _IMPLIED.get(loss_name, {})
    options = {name: value for name, value in implied.items() if name in known} | options
    configured: Metric = dataclasses.replace(running, **options)
    return configured
