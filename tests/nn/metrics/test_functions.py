"""A function's figure in a loop is its value on the whole epoch, whatever the batch size."""

import numpy as np
import pytest
from sklearn import metrics as reference

import ranvier as rv
from ranvier import data, nn, train

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.random((7, 1)).astype(np.float32)
BITS = np.array([[1], [0], [1], [1], [0], [0], [1]], np.float32)
WEIGHTS = np.array([1, 0, 2.5, 1, 0.5, 3, 0], np.float32)
MODEL = nn.Input("x") >> nn.Lambda(lambda x: x)


def figure(function, size, *batch, backend="numpy"):
    batch = batch or (SCORES, BITS)
    with rv.use_backend(backend):
        loop = train.evaluator(MODEL).metric(function, "own")
        state = loop.run(data.batches(batch, size), MODEL.init(batch[0]), progress=False)
    return state.metrics["own"]


def root(t, p):
    return rv.sqrt(rv.mean((t - p) ** 2))


def weighted_root(t, p, sample_weight=None):
    weights = rv.ones_like(p) if sample_weight is None else sample_weight
    return rv.sqrt(rv.sum(weights * (t - p) ** 2) / rv.sum(weights))


def f1(t, p):
    hits = rv.sum((p > 0.5) & (t == 1))
    return 2 * hits / (rv.sum(p > 0.5) + rv.sum(t == 1))


def r2(t, p):
    return 1 - rv.sum((t - p) ** 2) / rv.sum((t - rv.mean(t)) ** 2)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (root, reference.root_mean_squared_error(BITS, SCORES)),
        (weighted_root, reference.root_mean_squared_error(BITS, SCORES)),
        (f1, reference.f1_score(BITS, SCORES > 0.5)),
        (lambda t, p: rv.max(-abs(t - p)), -abs(BITS - SCORES).min()),
        (lambda t, p: rv.sum(p), SCORES.sum()),
        (lambda t, p: 1 / len(p) * rv.sum(p), SCORES.mean()),
        (lambda t, p: rv.sqrt(t[:, 0] @ p[:, 0] / len(p)), np.sqrt((BITS * SCORES).mean())),
        (lambda t, p: rv.sum(p) / len(p), SCORES.mean()),
        (lambda t, p: rv.sum(p * p) / (len(p) + 1), (SCORES**2).sum() / 8),
        (lambda t, p: rv.mean(rv.sqrt(rv.mean(p * p, axis=0))), np.sqrt((SCORES**2).mean())),
        (
            lambda t, p: rv.exp(nn.losses.binary_cross_entropy(t, p)),
            np.exp(reference.log_loss(BITS, SCORES)),
        ),
        (lambda t, p: nn.metrics.accuracy(t, p), reference.accuracy_score(BITS, SCORES > 0.5)),
    ],
)
def test_the_figure_is_that_of_the_whole_epoch(function, wanted, size):
    assert figure(function, size) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(("function", "backend"), [(root, "native"), (weighted_root, "numpy")])
def test_sample_weights_weigh_the_sums(function, backend):
    wanted = reference.root_mean_squared_error(BITS, SCORES, sample_weight=WEIGHTS)
    spoilt = np.where(WEIGHTS[:, None], BITS, np.nan)
    assert figure(function, 3, SCORES, spoilt, WEIGHTS, backend=backend) == pytest.approx(wanted)


def test_a_last_batch_of_one_with_flat_targets():
    wanted = reference.root_mean_squared_error(BITS, SCORES)
    assert figure(root, 3, SCORES, BITS[:, 0]) == pytest.approx(wanted)


def test_a_run_that_stops_within_an_epoch_keeps_its_totals():
    def batches(epoch):
        yield from data.batches((SCORES[:3], BITS[:3]), 3)
        if not stopped:
            stopped.append(True)
            raise OSError
        yield from data.batches((SCORES[3:], BITS[3:]), 3)

    loop, stopped = train.evaluator(MODEL).metric(root), []
    with rv.use_backend("numpy"):
        with pytest.raises(OSError) as stop:
            loop.run(batches, MODEL.init(SCORES), progress=False)
        state = loop.from_state(stop.value.state).run(batches, progress=False)
    assert state.metrics["root"] == figure(root, 3)


def test_counts_in_integers_take_no_fractions():
    with pytest.raises(rv.Error, match="Convert what it sums to floats"):
        figure(f1, 3, SCORES, BITS, WEIGHTS + 0.1)


def test_sequences_count_by_their_steps():
    x, y = (np.split(each, [1, 4]) for each in (SCORES, BITS))
    assert figure(root, 2, x, y) == pytest.approx(reference.root_mean_squared_error(BITS, SCORES))


@pytest.mark.parametrize(
    "function",
    [
        r2,
        lambda t, p: rv.sort(p[:, 0])[len(p) // 2],
        lambda t, p: rv.var(t - p),
        lambda t, p: rv.sum(p) / len(p) ** 0.5,
    ],
)
def test_any_other_function_needs_a_single_batch(function):
    assert figure(function, 7) == pytest.approx(
        function(rv.asarray(BITS), rv.asarray(SCORES)).item()
    )
    with pytest.raises(rv.Error, match=r"is no formula.*'r2'.*nn\.Metric"):
        figure(function, 4)
