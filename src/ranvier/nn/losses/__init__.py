"""Losses: `f(y_true, y_pred, reduction="mean", *, sample_weight=None)`.

An example's loss comes from the last axis. `reduction` then gives "none" (each example's loss times
its weight), "sum" (their sum), "weight" (the sum of the weights) or "mean" (the one over the
other). Set options with `functools.partial`.
"""

from ranvier.core import exports
from ranvier.nn.losses.cross_entropy import binary_cross_entropy as binary_cross_entropy
from ranvier.nn.losses.cross_entropy import categorical_cross_entropy as categorical_cross_entropy
from ranvier.nn.losses.cross_entropy import kl_divergence as kl_divergence
from ranvier.nn.losses.ctc import (
    connectionist_temporal_classification as connectionist_temporal_classification,
)
from ranvier.nn.losses.margin import categorical_hinge as categorical_hinge
from ranvier.nn.losses.margin import hinge as hinge
from ranvier.nn.losses.margin import margin_ranking as margin_ranking
from ranvier.nn.losses.margin import soft_margin as soft_margin
from ranvier.nn.losses.regression import cosine_similarity as cosine_similarity
from ranvier.nn.losses.regression import huber as huber
from ranvier.nn.losses.regression import log_cosh as log_cosh
from ranvier.nn.losses.regression import mean_absolute_error as mean_absolute_error
from ranvier.nn.losses.regression import mean_squared_error as mean_squared_error
from ranvier.nn.losses.regression import poisson as poisson
from ranvier.nn.losses.selection import get as get

exports.publish(globals())
