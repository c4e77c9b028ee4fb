"""Optimizers, the gradient transforms they are made of, and schedules, under Optax's names."""

from ranvier.core import exports
from ranvier.optim import groups, quasi_newton
from ranvier.optim.accumulation import MultiSteps as MultiSteps
from ranvier.optim.chaining import chain as chain
from ranvier.optim.groups import multi_transform as multi_transform
from ranvier.optim.masking import masked as masked
from ranvier.optim.momentum import ema as ema
from ranvier.optim.momentum import trace as trace
from ranvier.optim.norms import centralize as centralize
from ranvier.optim.norms import clip as clip
from ranvier.optim.norms import clip_by_global_norm as clip_by_global_norm
from ranvier.optim.norms import global_norm as global_norm
from ranvier.optim.norms import scale_by_trust_ratio as scale_by_trust_ratio
from ranvier.optim.optimizers import adabelief as adabelief
from ranvier.optim.optimizers import adagrad as adagrad
from ranvier.optim.optimizers import adam as adam
from ranvier.optim.optimizers import adamw as adamw
from ranvier.optim.optimizers import lamb as lamb
from ranvier.optim.optimizers import noisy_sgd as noisy_sgd
from ranvier.optim.optimizers import radam as radam
from ranvier.optim.optimizers import rmsprop as rmsprop
from ranvier.optim.optimizers import sgd as sgd
from ranvier.optim.optimizers import yogi as yogi
from ranvier.optim.quasi_newton import lbfgs as lbfgs
from ranvier.optim.quasi_newton import value_and_grad_from_state as value_and_grad_from_state
from ranvier.optim.regularizers import add_decayed_weights as add_decayed_weights
from ranvier.optim.regularizers import add_noise as add_noise
from ranvier.optim.rms import scale_by_rms as scale_by_rms
from ranvier.optim.rms import scale_by_rss as scale_by_rss
from ranvier.optim.rms import scale_by_stddev as scale_by_stddev
from ranvier.optim.scaling import identity as identity
from ranvier.optim.scaling import scale as scale
from ranvier.optim.scaling import scale_by_learning_rate as scale_by_learning_rate
from ranvier.optim.scaling import scale_by_schedule as scale_by_schedule
from ranvier.optim.schedules import Schedule as Schedule
from ranvier.optim.schedules import constant_schedule as constant_schedule
from ranvier.optim.schedules import cosine_decay_schedule as cosine_decay_schedule
from ranvier.optim.schedules import exponential_decay as exponential_decay
from ranvier.optim.schedules import join_schedules as join_schedules
from ranvier.optim.schedules import linear_schedule as linear_schedule
from ranvier.optim.schedules import piecewise_constant_schedule as piecewise_constant_schedule
from ranvier.optim.schedules import piecewise_interpolate_schedule as piecewise_interpolate_schedule
from ranvier.optim.schedules import polynomial_schedule as polynomial_schedule
from ranvier.optim.tables import lazy as lazy
from ranvier.optim.transform import GradientTransformation as GradientTransformation
from ranvier.optim.transform import Transform as Transform
from ranvier.optim.transform import apply_updates as apply_updates
from ranvier.optim.transform import learning_rate as learning_rate
from ranvier.optim.transform import scale_learning_rate as scale_learning_rate
from ranvier.optim.transform import set_learning_rate as set_learning_rate
from ranvier.optim.two_moments import scale_by_adam as scale_by_adam
from ranvier.optim.two_moments import scale_by_belief as scale_by_belief
from ranvier.optim.two_moments import scale_by_radam as scale_by_radam
from ranvier.optim.two_moments import scale_by_yogi as scale_by_yogi
from ranvier.optim.warmup import cosine_onecycle_schedule as cosine_onecycle_schedule
from ranvier.optim.warmup import linear_onecycle_schedule as linear_onecycle_schedule
from ranvier.optim.warmup import warmup_constant_schedule as warmup_constant_schedule
from ranvier.optim.warmup import warmup_cosine_decay_schedule as warmup_cosine_decay_schedule
from ranvier.optim.warmup import (
    warmup_exponential_decay_schedule as warmup_exponential_decay_schedule,
)

exports.publish(globals(), pickled=[Schedule, Transform, groups.HasLabel, quasi_newton.Minimum])
