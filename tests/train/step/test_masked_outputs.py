"""A mask that reaches an output holds for that output's loss and metrics."""

from functools import partial

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train

RANDOM = np.random.default_rng(0)
MASK = np.arange(4) < np.array([[4], [2], [1]])
X = {"x": RANDOM.normal(size=(3, 4, 2)).astype(np.float32), "mask": MASK}
Y = RANDOM.normal(size=(3, 4, 1)).astype(np.float32)
ROWS = np.array([1.0, 2.0, 4.0], np.float32)
STEPS = nn.GRU(3, return_sequences=True)(nn.Input("x"), mask=nn.Input("mask"))
MODEL = STEPS >> nn.Dense(1)


@pytest.fixture(autouse=True)
def _uncompiled():
    with rv.use_backend("numpy"):
        yield


def figures(loop, model, *batch):
    return loop.run([(X, *batch)], model.init(X), progress=False).metrics


def predicted(model):
    return model.predict(model.init(X), X)


def weighted(t, p, sample_weight=1.0):
    return rv.sum((t - p) ** 2 * sample_weight) / rv.sum(sample_weight)


@pytest.mark.parametrize(
    "loss",
    [
        "mean_squared_error",
        lambda t, p: rv.mean((t - p) ** 2),
        lambda t, p: (t - p) ** 2,
        lambda t, p: 2 * nn.losses.mean_squared_error(t, p) - rv.mean(rv.square(t - p)),
        weighted,
    ],
)
@pytest.mark.parametrize("rows", [None, ROWS])
def test_masked_positions_count_in_no_figure(loss, rows):
    loop = train.evaluator(MODEL, loss).metric(loss, name="again").metric("mean_absolute_error")
    spoilt = np.where(MASK[..., None], Y, np.nan)
    found = figures(loop, MODEL, spoilt, *([] if rows is None else [rows]))
    errors = (Y - predicted(MODEL))[..., 0]
    weights = MASK * (1 if rows is None else rows[:, None])
    assert found["loss"] == pytest.approx(np.average(errors**2, weights=weights))
    assert found["again"] == pytest.approx(found["loss"])
    assert found["mean_absolute_error"] == pytest.approx(np.average(abs(errors), weights=weights))


def test_training_is_that_of_weights_of_zero_for_each_output():
    model = nn.outputs(
        {"tags": STEPS >> nn.Dense(3, "softmax"), "sum": MODEL >> nn.GlobalAvgPool()}
    )
    losses = {"tags": "categorical_cross_entropy", "sum": "mean_squared_error"}
    loop = train.trainer(model, losses, optim.sgd(0.5)).metric("accuracy", output="tags")
    y = {"tags": np.where(MASK, RANDOM.integers(0, 3, MASK.shape), -100), "sum": Y[:, 0]}
    ours = loop.run([(X, y)], epochs=2, progress=False)
    by_hand = loop.run([(X, y, {"tags": MASK.astype(np.float32)})], epochs=2, progress=False)
    assert ours.history == by_hand.history


def test_an_output_whose_last_axis_is_the_steps():
    model = MODEL >> nn.Lambda(lambda y: y[..., 0])
    found = figures(train.evaluator(model, "mean_squared_error"), model, Y[..., 0])
    assert found["loss"] == pytest.approx(np.mean((Y[..., 0] - predicted(model))[MASK] ** 2))


def test_weights_for_each_position_overrule_the_mask():
    found = figures(train.evaluator(MODEL, "mean_squared_error"), MODEL, Y, np.ones(MASK.shape))
    assert found["loss"] == pytest.approx(np.mean((Y - predicted(MODEL)) ** 2))


@pytest.mark.parametrize(
    "loss",
    [
        lambda t, p: rv.sum(rv.where(t > 0, (t - p) ** 2, 0)) / rv.sum(t > 0),
        lambda t, p: rv.sum((t - p) ** 2) / len(t),
        lambda t, p: rv.mean(rv.max(t - p, axis=1)),
    ],
)
def test_a_function_that_pools_in_its_own_way_sees_every_position(loss):
    wanted = loss(rv.asarray(Y), rv.asarray(predicted(MODEL))).item()
    assert figures(train.evaluator(MODEL, loss), MODEL, Y)["loss"] == pytest.approx(wanted)


def test_ctc_reads_the_kept_frames():
    model, labels = STEPS >> nn.Dense(3), np.array([[1, 2], [2, 0], [1, 0]])
    ctc = nn.losses.connectionist_temporal_classification
    wanted = partial(ctc, input_lengths=MASK.sum(axis=1))(labels, predicted(model)).item()
    assert figures(train.evaluator(model, ctc), model, labels)["loss"] == pytest.approx(wanted)


def test_lengths_are_no_mask():
    with pytest.raises(rv.Error, match="If they are lengths"):
        MODEL.predict(MODEL.init(X), X | {"mask": MASK.sum(axis=1)})


def test_padding_in_front_of_a_sequence_is_refused():
    model = nn.Input("x") >> nn.PositionEmbedding(4) >> nn.GlobalAvgPool()
    with pytest.raises(rv.Error, match="steps must come first"):
        model.predict(model.init(X["x"]), data.Padded(X["x"], MASK[:, ::-1]))
