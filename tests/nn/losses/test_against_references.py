"""Losses beside Keras's and PyTorch's: values and gradients."""

import functools
from functools import partial

import jax
import keras
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ranvier as rv
from ranvier.nn import losses
from ranvier.nn.losses.selection import name_of

RNG = np.random.default_rng(0)
ROWS, CLASSES = 6, 4
REAL, SCORES = (2 * RNG.normal(size=(2, ROWS, CLASSES))).astype("f")
SHARES, SOFT = RNG.dirichlet(np.ones(CLASSES), size=(2, ROWS)).astype("f")
INDICES = RNG.integers(CLASSES, size=ROWS)
ONE_HOT = np.eye(CLASSES, dtype="f")[INDICES]
BITS = RNG.integers(2, size=(ROWS, CLASSES)).astype("f")
SIGNS = 2 * BITS - 1
COTANGENT = RNG.normal(size=ROWS).astype("f")
CLASS_WEIGHT = np.array([0.5, 2.0, 1.0, 3.0], "f")
FRAMES = RNG.normal(size=(ROWS, 7, CLASSES)).astype("f")
WORDS = np.array([[1, 2, 3], [2, 2, 0], [3, 0, 0], [0, 0, 0], [1, 1, 1], [3, 1, 3]])
FRAME_COUNTS = np.array([7, 3, 1, 4, 5, 6])


def by_keras(name, **options):
    def run(true, pred):
        def both(pred):
            values, pull = jax.vjp(lambda p: getattr(keras.losses, name)(true, p, **options), pred)
            return values, pull(COTANGENT)[0]

        return jax.jit(both)(pred)

    return run


def by_torch(fn):
    def run(true, pred):
        pred = torch.tensor(pred, requires_grad=True)
        values = fn(pred, torch.tensor(true))
        values = values.mean(-1) if values.ndim == 2 else values
        return values.detach(), torch.autograd.grad(values, pred, torch.tensor(COTANGENT))[0]

    return run


def torch_ctc(logits, words, frames=(7,) * ROWS, blank=0):
    lengths = (torch.tensor(WORDS) != 0).sum(1)
    logs = logits.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(logs, words, torch.tensor(frames), lengths, blank, reduction="none")


def torch_none(fn, **options):
    return by_torch(partial(fn, reduction="none", **options))


def same_in_keras(ours, theirs, true, pred, **options):
    return partial(losses.get(ours), **options), true, pred, by_keras(theirs, **options)


BINARY = "binary_cross_entropy", "binary_crossentropy"
CATEGORICAL = "categorical_cross_entropy", "categorical_crossentropy"
CTC = losses.connectionist_temporal_classification
CASES = {
    "binary": same_in_keras(*BINARY, BITS, SHARES),
    "binary logits": same_in_keras(*BINARY, SOFT, SCORES, from_logits=True, label_smoothing=0.1),
    "binary weights": (
        partial(losses.binary_cross_entropy, from_logits=True, class_weight={1: 3.0}),
        BITS,
        SCORES,
        torch_none(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor(3.0)),
    ),
    "categorical": same_in_keras(*CATEGORICAL, ONE_HOT, SHARES, label_smoothing=0.2),
    "categorical logits": same_in_keras(*CATEGORICAL, SOFT, SCORES, from_logits=True),
    "categorical indices": (
        partial(losses.categorical_cross_entropy, from_logits=True, label_smoothing=0.1),
        INDICES,
        SCORES,
        torch_none(F.cross_entropy, label_smoothing=0.1),
    ),
    "categorical weights": (
        partial(losses.categorical_cross_entropy, from_logits=True, class_weight=CLASS_WEIGHT),
        INDICES,
        SCORES,
        torch_none(F.cross_entropy, weight=torch.tensor(CLASS_WEIGHT)),
    ),
    "kl": same_in_keras("kl_divergence", "kl_divergence", SOFT, SHARES),
    "kl one-hot": same_in_keras("kl_divergence", "kl_divergence", ONE_HOT, SHARES),
    "squared": same_in_keras("mean_squared_error", "mean_squared_error", REAL, SCORES),
    "absolute": same_in_keras("mean_absolute_error", "mean_absolute_error", REAL, SCORES),
    "huber": same_in_keras("huber", "huber", REAL, SCORES, delta=1.5),
    "log cosh": (losses.log_cosh, REAL, SCORES, by_torch(lambda p, t: (p - t).cosh().log())),
    "poisson": same_in_keras("poisson", "poisson", 3 * BITS, SHARES),
    "cosine": same_in_keras("cosine_similarity", "cosine_similarity", REAL, SCORES),
    "hinge": same_in_keras("hinge", "hinge", SIGNS, SCORES),
    "hinge bits": same_in_keras("hinge", "hinge", BITS, SCORES),
    "categorical hinge": same_in_keras("categorical_hinge", "categorical_hinge", ONE_HOT, SCORES),
    "soft margin": (losses.soft_margin, SIGNS, SCORES, torch_none(F.soft_margin_loss)),
    "ranking": (
        partial(losses.margin_ranking, margin=0.5),
        SIGNS[:, 0],
        SCORES[:, :2],
        by_torch(lambda p, t: F.margin_ranking_loss(*p.T, t, margin=0.5, reduction="none")),
    ),
    "ctc": (CTC, WORDS, FRAMES, by_torch(torch_ctc)),
    "ctc lengths": (
        partial(CTC, blank=3, input_lengths=FRAME_COUNTS, label_lengths=(WORDS != 0).sum(1)),
        WORDS - 1,
        FRAMES,
        by_torch(partial(torch_ctc, frames=FRAME_COUNTS, blank=3)),
    ),
}


@functools.cache
def expected(name):
    _, true, pred, reference = CASES[name]
    return [np.asarray(part) for part in reference(true, pred)]


def values_and_gradient(name, true, pred):
    values, pull = rv.vjp(lambda pred: CASES[name][0](true, pred, "none"), pred)
    return values, pull(rv.asarray(COTANGENT))[0]


def check(name, results):
    for got, wanted in zip(results, expected(name), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-6, err_msg=name, strict=True)


def test_every_loss_has_a_reference():
    assert {name_of(case[0]) for case in CASES.values()} == set(losses.__all__) - {"get"}


@pytest.mark.parametrize("name", CASES)
def test_un_jitted(name):
    check(name, values_and_gradient(name, *CASES[name][1:3]))


def test_compiled(backend):
    run = rv.jit(lambda batches: {n: values_and_gradient(n, *b) for n, b in batches.items()})
    for name, results in run({name: case[1:3] for name, case in CASES.items()}).items():
        check(name, results)


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_match_finite_differences(name):
    loss, true, pred, _ = CASES[name]
    pred, direction = pred.astype(float), np.random.default_rng(1).normal(size=pred.shape)
    slope = rv.grad(lambda pred: loss(true, pred))
    difference = (slope(pred + 1e-7 * direction) - slope(pred - 1e-7 * direction)) / 2e-7
    np.testing.assert_allclose(rv.jvp(slope, (pred,), (direction,))[1], difference, 1e-5, 1e-7)


@pytest.mark.parametrize("name", [name for name in CASES if "weights" not in name])
def test_reductions_and_sample_weights(name):
    loss, true, pred, _ = CASES[name]
    each, weights = expected(name)[0], np.array([1.0, 0.0, 2.5, 0.5, 3.0, 1.0])
    close = partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)
    close(loss(true, pred), each.mean())
    close(loss(true, pred, "sum"), each.sum())
    close(loss(true, pred, "none", sample_weight=weights), each * weights)
    close(loss(true, pred, "sum", sample_weight=weights[:, None]), each @ weights)
    close(loss(true, pred, sample_weight=weights), np.average(each, weights=weights))
    assert loss(true, pred, "weight").item() == ROWS
    assert loss(true, pred, "weight", sample_weight=weights).item() == weights.sum()
    assert loss(true, pred, sample_weight=0 * weights).item() == 0


def test_the_mean_with_class_weights_is_pytorchs():
    wanted = F.cross_entropy(*map(torch.tensor, (SCORES, INDICES, CLASS_WEIGHT)))
    for labels in (INDICES, ONE_HOT):
        got = CASES["categorical weights"][0](labels, SCORES)
        assert got.item() == pytest.approx(wanted.item(), rel=1e-6)
