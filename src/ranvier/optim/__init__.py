"""Optimizers, the gradient transforms they are made of, and schedules, under Optax's names."""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use
from ranvier.optim.chaining import chain
from ranvier.optim.optimizers import (
    adabelief,
    adagrad,
    adam,
    adamw,
    lamb,
    noisy_sgd,
    radam,
    rmsprop,
    sgd,
    yogi,
)
from ranvier.optim.scaling import identity, scale, scale_by_learning_rate, scale_by_schedule
from ranvier.optim.schedules import (
    Schedule,
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
)
from ranvier.optim.transform import (
    GradientTransformation,
    Transform,
    apply_updates,
    learning_rate,
    scale_learning_rate,
    set_learning_rate,
)
from ranvier.optim.transform import as_transform as as_transform  # For the training loop.

if TYPE_CHECKING:
    from ranvier.optim.accumulation import MultiSteps
    from ranvier.optim.masking import masked
    from ranvier.optim.momentum import ema, trace
    from ranvier.optim.norms import (
        centralize,
        clip,
        clip_by_global_norm,
        global_norm,
        scale_by_trust_ratio,
    )
    from ranvier.optim.regularizers import add_decayed_weights, add_noise
    from ranvier.optim.rms import scale_by_rms, scale_by_rss, scale_by_stddev
    from ranvier.optim.two_moments import (
        scale_by_adam,
        scale_by_belief,
        scale_by_radam,
        scale_by_yogi,
    )
    from ranvier.optim.warmup import (
        cosine_onecycle_schedule,
        linear_onecycle_schedule,
        warmup_constant_schedule,
        warmup_cosine_decay_schedule,
        warmup_exponential_decay_schedule,
    )

__all__ = [
    "GradientTransformation",
    "MultiSteps",
    "Schedule",
    "Transform",
    "adabelief",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "add_noise",
    "apply_updates",
    "centralize",
    "chain",
    "clip",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "ema",
    "exponential_decay",
    "global_norm",
    "identity",
    "join_schedules",
    "lamb",
    "learning_rate",
    "linear_onecycle_schedule",
    "linear_schedule",
    "masked",
    "noisy_sgd",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "radam",
    "rmsprop",
    "scale",
    "scale_by_adam",
    "scale_by_belief",
    "scale_by_learning_rate",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_learning_rate",
    "set_learning_rate",
    "sgd",
    "trace",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "yogi",
]

_LAZY = {
    "accumulation": ("MultiSteps",),
    "masking": ("masked",),
    "momentum": ("ema", "trace"),
    "norms": ("centralize", "clip", "clip_by_global_norm", "global_norm", "scale_by_trust_ratio"),
    "regularizers": ("add_decayed_weights", "add_noise"),
    "rms": ("scale_by_rms", "scale_by_rss", "scale_by_stddev"),
    "two_moments": ("scale_by_adam", "scale_by_belief", "scale_by_radam", "scale_by_yogi"),
    "warmup": (
        "cosine_onecycle_schedule",
        "linear_onecycle_schedule",
        "warmup_constant_schedule",
        "warmup_cosine_decay_schedule",
        "warmup_exponential_decay_schedule",
    ),
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY)
