"""What a training loop asks of a loss, be it a name, a function or a `functools.partial`."""

import functools
from collections.abc import Callable
from typing import Any

from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.nn import activations
from ranvier.nn.losses import cross_entropy, ctc, margin, regression
from ranvier.nn.losses.heads import applied_twice

Loss = Callable[..., Any]

_BUILT_IN: tuple[Loss, ...] = (
    cross_entropy.binary_cross_entropy,
    cross_entropy.categorical_cross_entropy,
    cross_entropy.kl_divergence,
    ctc.connectionist_temporal_classification,
    margin.categorical_hinge,
    margin.hinge,
    margin.margin_ranking,
    margin.soft_margin,
    regression.cosine_similarity,
    regression.huber,
    regression.log_cosh,
    regression.mean_absolute_error,
    regression.mean_squared_error,
    regression.poisson,
)
BY_NAME = {loss.__name__: loss for loss in _BUILT_IN}

# The activation that turns each cross-entropy's logits into probabilities.
_HEADS: dict[str, activations.Function] = {
    "binary_cross_entropy": activations.sigmoid,
    "categorical_cross_entropy": activations.softmax,
}


def get(loss: str | Loss) -> Loss:
    """The loss with this name. A function is returned as it is.

    >>> nn.losses.get("huber") is nn.losses.huber
    True
    """
    if isinstance(loss, str):
        if loss.lower().replace("_", "").removesuffix("loss") in ("crossentropy", "ce"):
            raise ArgumentError(
                f"Unknown loss {loss!r}. Use 'categorical_cross_entropy' for one class of several "
                "(softmax), or 'binary_cross_entropy' for yes-or-no outputs (sigmoid)."
            )
        if loss not in BY_NAME:
            raise unknown_name("loss", loss, BY_NAME)
        return BY_NAME[loss]
    if not callable(loss):
        raise DTypeError(
            "A loss is a name such as 'mean_squared_error', or a function of (y_true, y_pred), "
            f"but got {loss!r}."
        )
    return loss


def unwrap(function: Loss) -> tuple[Loss, dict[str, Any]]:
    """The function under any partials that bind only keywords, and those keywords."""
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial) and not function.args:
        keywords = function.keywords | keywords
        function = function.func
    return function, keywords


def built_in_name(loss: str | Loss) -> str | None:
    """The name of the built-in loss under `loss`, or None for a user's own."""
    function, _ = unwrap(get(loss))
    return function.__name__ if function in _BUILT_IN else None


def name_of(loss: str | Loss) -> str:
    """The name of the function under `loss`."""
    function = get(loss)
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def is_ctc(loss: str | Loss) -> bool:
    """Whether `loss` is the one whose targets have lengths of their own."""
    return unwrap(get(loss))[0] is ctc.connectionist_temporal_classification


def measures_distance(loss: str | Loss) -> bool:
    """Whether `loss` is a built-in one whose targets are quantities, and so cannot be classes."""
    name = built_in_name(loss)
    return name is not None and hasattr(regression, name)


def takes_logits(loss: str | Loss) -> bool:
    """Whether `loss` is a cross-entropy with `from_logits=True`."""
    return built_in_name(loss) in _HEADS and bool(unwrap(get(loss))[1].get("from_logits"))


def takes_probabilities(loss: str | Loss) -> bool:
    """Whether `loss` is a built-in one whose predictions are probabilities."""
    return built_in_name(loss) in (*_HEADS, "kl_divergence") and not takes_logits(loss)


def logits_form(loss: str | Loss, head: Callable[..., Any] | None) -> Loss | None:
    """`loss` as a function of the input of the activation `head`, or None if it has no such form.

    That form stays exact where the activation saturates.
    """
    name = built_in_name(loss)
    if name == "categorical_cross_entropy" and head is activations.log_softmax:
        return functools.partial(get(loss), from_logits=True)  # Log-probabilities are logits too.
    if name not in _HEADS or head is not _HEADS[name]:
        return None
    if takes_logits(loss):
        raise applied_twice(name_of(head), name)
    return functools.partial(get(loss), from_logits=True)


def missing_head(loss: str | Loss) -> str | None:
    """The activation that raw scores need before `loss` can take them, if they need one."""
    name = built_in_name(loss)
    return name_of(_HEADS[name]) if name in _HEADS and not takes_logits(loss) else None


def logits_head(loss: str | Loss | None) -> activations.Function | None:
    """The sigmoid or softmax that `loss` applies itself, if it takes logits."""
    return _HEADS[name_of(loss)] if loss is not None and takes_logits(loss) else None
