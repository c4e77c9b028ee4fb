"""Examples that are frames, or rows of one, are matched to the trained columns by name."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import digest, examples, quietly

pytestmark = pytest.mark.usefixtures("on_numpy")

FRAME = pd.DataFrame(examples(12)[0], columns=list("abcd"))
TURNED = FRAME[list("dcba")]
Y = np.arange(4.0)
BY_ROW = nn.Input("x") >> nn.Dense(1)
BY_FRAME = nn.Input("x") >> nn.GlobalAvgPool() >> nn.Dense(1)


class Dataset:
    def __init__(self, *parts, join=tuple):
        self.parts, self.join = parts, join

    def __len__(self):
        return len(self.parts[0])

    def __getitem__(self, index):
        return self.join([part[index] for part in self.parts])


def keyed(parts):
    return {"x": parts[0]}, parts[1]


def trainer(model):
    return train.trainer(model, "mean_squared_error", optim.sgd(0.1))


def rows(frame):
    return [frame.iloc[place] for place in range(4)]


EXAMPLES = {
    "rows": (BY_ROW, rows),
    "frames": (BY_FRAME, lambda frame: [frame[n : n + 3] for n in (0, 3, 6, 9)]),
    "ragged Polars": (BY_FRAME, lambda frame: [pl.from_pandas(frame[:n]) for n in (2, 5, 3, 4)]),
}
SOURCES = {
    "a dataset": lambda xs: data.batches(Dataset(xs, Y), 2),
    "one at a time": lambda xs: data.batches(Dataset(xs, Y, join=list), 1),
    "a dataset of dicts": lambda xs: data.batches(Dataset(xs, Y, join=keyed), 2).prefetch(),
    "a function": lambda xs: lambda epoch: data.batches(Dataset(xs, Y), 2),
    "a list of pairs": lambda xs: data.batches(list(zip(xs, Y, strict=True)), 2),
    "a list": lambda xs: data.batches((xs, Y), 2),
    "ready batches": lambda xs: [(xs[:2], Y[:2]), (xs[2:], Y[2:])],
    "a generator": lambda xs: lambda epoch: iter([(xs[:2], Y[:2]), (xs[2:], Y[2:])]),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(("model", "cut"), EXAMPLES.values(), ids=EXAMPLES)
def test_validation_and_further_training(source, model, cut):
    same, turned = source(cut(FRAME)), source(cut(TURNED))
    loop = trainer(model)
    state = quietly(loop.validate(same, name="same").validate(turned), same)
    assert state.metrics["validation_loss"] == state.metrics["same_loss"]
    assert state.weights.columns == {"x": tuple("abcd")}
    further = quietly(loop, turned, state.weights)
    assert digest(further) == digest(quietly(loop, same, state.weights))
    with pytest.raises(rv.Error, match="no column 'b'"):
        quietly(loop, source(cut(FRAME.rename(columns={"b": "B"}))), state.weights)


def test_examples_of_one_dataset_may_differ_in_order_and_have_other_columns():
    loop = trainer(BY_ROW)
    weights = quietly(loop, data.batches((FRAME[:4], Y), 2)).weights
    mixed = [rows(FRAME)[0], *rows(TURNED.assign(who="text"))[1:]]
    state = quietly(loop, data.batches(Dataset(mixed, Y), 2), weights)
    assert digest(state) == digest(quietly(loop, data.batches((FRAME[:4], Y), 2), weights))


def test_targets_that_are_rows():
    def source(frame):
        return data.batches(Dataset(rows(FRAME), rows(frame)), 2)

    loop = trainer(nn.Input("x") >> nn.Dense(4)).validate(source(FRAME), name="same")
    state = quietly(loop.validate(source(TURNED)), source(FRAME))
    assert state.metrics["validation_loss"] == state.metrics["same_loss"]
    assert state.weights.target_columns == tuple("abcd")


def test_a_custom_loop_resumes_with_the_columns_of_its_dataset(tmp_path):
    loop = train.Loop(lambda c, batch, key: (c, {"a": batch[0][0, 0]}), lambda batch, key: 0)
    loop = loop.validate(SOURCES["a dataset"](rows(TURNED))).checkpoint(tmp_path)
    for epochs in (1, 2):
        state = quietly(loop, SOURCES["a dataset"](rows(FRAME)), epochs=epochs, resume=True)
        assert state.metrics["validation_a"] == state.metrics["a"]


def test_a_batch_that_is_one_row():
    loop = train.Loop(lambda c, row, key: (c, {"a": row.flatten()[0]}), lambda batch, key: 0)
    state = quietly(loop.validate(rows(TURNED)[:1]), [FRAME[:1]])
    assert state.metrics["validation_a"] == state.metrics["a"]


def test_series_whose_labels_are_dates_are_sequences():
    series = pd.Series(Y, index=[f"2024-01-0{day}" for day in (1, 2, 3, 4)])
    growing = Dataset([series[:n] for n in (2, 3, 4, 4)])
    loop = train.Loop(lambda c, x, key: (c + rv.sum(x[0].mask), {}), lambda batch, key: 0)
    assert quietly(loop, data.batches(growing, 4)).carry.item() == 13
    with pytest.raises(rv.Error, match=r"steps of a sequence.*to_numpy"):
        quietly(train.Loop(lambda c, x, key: (c, {}), lambda x, key: 0), data.batches(growing, 1))
