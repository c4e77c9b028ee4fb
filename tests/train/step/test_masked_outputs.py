"""A mask that reaches an output holds for that output's loss and metrics."""

from functools import partial

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import Worst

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


class WorstRow(Worst):
    def update(self, state, y_true, y_pred):
        return rv.maximum(state, rv.max(rv.sum(abs(y_true - y_pred), axis=1)))


def root(t, p):
    return rv.sqrt(rv.mean((t - p) ** 2))


@pytest.mark.parametrize(
    "loss",
    [
        root,
        lambda t, p: rv.sum(rv.where(t > 0, (t - p) ** 2, 0)) / rv.sum(t > 0),
        lambda t, p: rv.max(abs(t - p)),
        lambda t, p: 1 - 2 * rv.sum(t * p) / (rv.sum(t * t) + rv.sum(p * p)),
    ],
)
def test_a_function_that_pools_all_positions_gets_the_kept_ones(loss):
    wanted = loss(rv.asarray(Y[MASK]), rv.asarray(predicted(MODEL)[MASK])).item()
    loop = train.evaluator(MODEL, loss).metric(loss, name="again")
    found = figures(loop, MODEL, np.where(MASK[..., None], Y, 50))
    assert found == pytest.approx({"loss": wanted, "again": wanted}, rel=1e-5)


def test_padding_reaches_no_gradient_of_such_a_loss():
    loop = train.trainer(MODEL, root, optim.sgd(0.5))
    plain, spoilt = (
        loop.run([(X, y)], epochs=2, progress=False).history
        for y in (Y, np.where(MASK[..., None], Y, np.nan))
    )
    assert plain == spoilt


@pytest.mark.parametrize("loss", [root, lambda t, p: rv.max(abs(t - p))])
def test_such_a_loss_trains_on_sequences_of_unequal_length_as_on_their_steps(loss):
    x, y = ([row[kept] for row, kept in zip(each, MASK, strict=True)] for each in (X["x"], Y))
    loop = train.trainer(nn.Input("x") >> nn.Dense(1), loss, optim.sgd(0.1))
    found, wanted = (
        [epoch["loss"] for epoch in loop.run(batches, epochs=3, progress=False).history]
        for batches in (data.batches((x, y), 3), [(X["x"][MASK], Y[MASK])])
    )
    assert found == pytest.approx(wanted, rel=1e-5)


def test_a_metric_with_no_weights_gets_the_kept_positions():
    found = figures(train.evaluator(MODEL).metric(Worst()), MODEL, np.where(MASK[..., None], Y, 50))
    assert found["worst"] == pytest.approx(abs(Y - predicted(MODEL))[MASK].max())


@pytest.mark.parametrize(
    "loop",
    [
        train.evaluator(MODEL, lambda t, p: rv.sum((t - p) ** 2) / len(t)),
        train.trainer(MODEL, lambda t, p: rv.sum(abs(t - p), axis=(1, 2)), optim.sgd(0.1)),
        train.evaluator(MODEL).metric(lambda t, p: rv.mean(abs(t - p)[:, -1])),
        train.evaluator(MODEL).metric(lambda t, p: rv.mean((t != 0) * p * p, axis=(1, 2))),
        train.evaluator(MODEL).metric(WorstRow()),
    ],
)
def test_pooling_by_row_that_counts_the_padding_is_refused(loop):
    with pytest.raises(rv.Error, match=r"depends on the masked positions.*sample_weight"):
        figures(loop, MODEL, Y * MASK[..., None])


@pytest.mark.parametrize(
    "loss",
    [
        lambda t, p: rv.mean(rv.sum((t != -100) * (t - p) ** 2, 1) / rv.sum(t != -100, 1)),
        lambda t, p: rv.mean(abs(t - p)[:, 0]),
    ],
)
def test_pooling_by_row_that_leaves_the_padding_out_is_kept(loss):
    y = np.where(MASK[..., None], Y, -100)
    wanted = loss(rv.asarray(y), rv.asarray(predicted(MODEL))).item()
    found = figures(train.evaluator(MODEL, loss).metric(loss, name="again"), MODEL, y)
    assert found == pytest.approx({"loss": wanted, "again": wanted})


def mean_of_rows(t, p):
    return rv.mean(rv.sum((t != 0) * (t - p) ** 2, 1) / rv.sum(t != 0, 1))


@pytest.mark.parametrize("rows", [None, ROWS])
@pytest.mark.parametrize("is_list", [False, True])
def test_rows_that_are_pooled_count_alike_whatever_their_length(rows, is_list):
    weighting = () if rows is None else (rows,)
    if is_list:
        model = nn.Input("x") >> nn.Dense(1)
        x, y = ([row[kept] for row, kept in zip(each, MASK, strict=True)] for each in (X["x"], Y))
        weights, batches = model.init(X["x"]), data.batches((x, y, *weighting), 2)
        errors = (Y - model.predict(weights, X["x"])) ** 2
    else:
        model, weights, errors = MODEL, MODEL.init(X), (Y - predicted(MODEL)) ** 2
        batches = [
            (
                *rv.tree.map(lambda a, part=part: a[part], (X, Y * MASK[..., None])),
                *(each[part[0]] for each in weighting),
            )
            for part in (np.s_[:1, :], np.s_[1:, :3])
        ]
    wanted = np.average(np.mean(errors[..., 0], axis=1, where=MASK), weights=rows)
    loop = train.evaluator(model, mean_of_rows).metric(mean_of_rows, name="again")
    found = loop.run(batches, weights, progress=False).metrics
    assert found == pytest.approx({"loss": wanted, "again": wanted}, rel=1e-5)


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
