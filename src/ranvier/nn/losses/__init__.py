"""Losses: `f(y_true, y_pred, reduction="mean", *, sample_weight=None)`.

An example's loss comes from the last axis. `reduction` then gives "none" (each example's loss times
its weight), "sum" (their sum), "weight" (the sum of the weights) or "mean" (the one over the
other). Set options with `functools.partial`.
"""

from ranvier.nn.losses.cross_entropy import (
    binary_cross_entropy,
    categorical_cross_entropy,
    kl_divergence,
)
from ranvier.nn.losses.ctc import connectionist_temporal_classification
from ranvier.nn.losses.margin import categorical_hinge, hinge, margin_ranking, soft_margin
from ranvier.nn.losses.regression import (
    cosine_similarity,
    huber,
    log_cosh,
    mean_absolute_error,
    mean_squared_error,
    poisson,
)

# The names that are repeated with `as` serve the training loop, and are not public.
from ranvier.nn.losses.selection import get
from ranvier.nn.losses.selection import logits_form as logits_form
from ranvier.nn.losses.selection import logits_head as logits_head
from ranvier.nn.losses.selection import mean_and_weight as mean_and_weight
from ranvier.nn.losses.selection import missing_head as missing_head
from ranvier.nn.losses.selection import name_of as name_of
from ranvier.nn.losses.selection import takes_logits as takes_logits
from ranvier.nn.losses.selection import takes_probabilities as takes_probabilities

__all__ = [
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "categorical_hinge",
    "connectionist_temporal_classification",
    "cosine_similarity",
    "get",
    "hinge",
    "huber",
    "kl_divergence",
    "log_cosh",
    "margin_ranking",
    "mean_absolute_error",
    "mean_squared_error",
    "poisson",
    "soft_margin",
]
