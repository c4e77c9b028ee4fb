"""Loops on frames that hold text, gaps and dates, with labels that are text."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train

FRAME = pd.DataFrame(
    {
        "size": [1.0, np.nan, 3.0, 4.0, 2.0, 6.0, np.nan, 8.0],
        "sound": ["woof", "woof", "woof", "woof", "purr", None, "purr", None],
        "born": pd.date_range("2020-01-01", periods=8, freq="100D"),
    }
)
LABELS = pd.Series(["dog"] * 4 + ["cat", "fish"] * 2)
FEATURES = nn.Features.from_frame(FRAME)
MODEL = nn.Input("x") >> FEATURES >> nn.Dense(3, "softmax")
LOOP = train.trainer(MODEL, "categorical_cross_entropy", optim.adam(0.1))
HALVES = [(FRAME[:4], LABELS[:4]), (FRAME[4:], LABELS[4:])]


def trained(source, loop=LOOP, epochs=20, **options):
    return loop.run(source, epochs=epochs, progress=False, **options)


def bits(state):
    return [np.asarray(leaf).tobytes() for leaf in rv.tree.leaves(state.weights)]


@pytest.fixture(scope="module")
def expected():
    return trained(data.batches((FRAME, LABELS), 4))


def test_a_raw_frame_is_learnt_and_the_weights_name_the_classes(expected):
    weights = expected.weights
    assert weights.classes == ("cat", "dog", "fish")
    assert [weights.classes[n] for n in MODEL.predict(weights, FRAME).argmax(1)] == list(LABELS)


SOURCES = {
    "Polars": lambda: data.batches((pl.from_pandas(FRAME), pl.from_pandas(LABELS)), 4),
    "other columns": lambda: data.batches((FRAME.iloc[:, ::-1].assign(y=LABELS), list(LABELS)), 4),
    "by name": lambda: data.batches(({"x": FRAME}, LABELS.astype("category")), 4),
    "NumPy's text": lambda: data.batches((FRAME, np.array(list(LABELS))), 4),
    "a frame of labels": lambda: data.batches((FRAME, LABELS.to_frame("y")), 4),
    "encoded": lambda: data.batches((FEATURES.encode(FRAME), LABELS), 4),
    "ready batches": lambda: HALVES,
    "ready columns": lambda: [(x.to_dict("list"), list(y)) for x, y in HALVES],
    "a function": lambda: lambda epoch: data.batches((FRAME, LABELS), 4),
}


@pytest.mark.parametrize("form", SOURCES)
def test_every_form_of_the_source_trains_to_the_same_bits(form, expected):
    state = trained(SOURCES[form]())
    assert bits(state) == bits(expected) and state.weights.classes == expected.weights.classes


def test_data_that_lacks_a_class_is_numbered_as_training_was(expected):
    dogs = data.batches(HALVES[0], 4)
    evaluator = train.evaluator(MODEL).metric("accuracy")
    assert evaluator.run(dogs, expected.weights, progress=False).metrics == {"accuracy": 1}
    loop = LOOP.metric("accuracy").validate(dogs)
    assert trained(data.batches((FRAME, LABELS), 4), loop).metrics["validation_accuracy"] == 1
    with pytest.raises(rv.Error, match="not trained on such labels"):
        evaluator.run(dogs, expected.weights.without_names(), progress=False)


def stream(epoch):
    yield FRAME[2:6], LABELS[2:6]
    yield from HALVES


@pytest.mark.parametrize("source", [data.batches((FRAME, LABELS), 4, shuffle=True), stream])
def test_a_resume_is_exact(source, tmp_path):
    loop = LOOP.checkpoint(tmp_path)
    trained(source, loop.on("iteration_completed", lambda s: s.halt(), once=4), epochs=3)
    resumed = trained(source, LOOP.from_state(train.load_state(tmp_path)), epochs=3)
    assert bits(resumed) == bits(trained(source, epochs=3))
    trained(source, loop, epochs=1, overwrite=True)
    assert bits(trained(source, loop, epochs=3, resume=True)) == bits(resumed)


def test_a_resume_notices_other_text(tmp_path):
    loop = LOOP.checkpoint(tmp_path)
    trained(data.batches((FRAME, LABELS), 4), loop, epochs=1)
    with pytest.raises(rv.Error, match="contents"):
        trained(data.batches((FRAME.assign(sound="purr"), LABELS), 4), loop, resume=True)


REGRESSION = train.trainer(nn.Input("x") >> FEATURES >> nn.Dense(1), "huber", optim.sgd(0.1))
NUMBERS = {"size": [1.0, 2.0]}
MISUSES = {
    "position 5 is missing": lambda: data.batches((FRAME, LABELS.replace("fish", None)), 4),
    "position 1 is 7": lambda: data.batches((FRAME[:2], ["a", 7]), 4),
    "another order": lambda: data.batches((FRAME, LABELS[::-1]), 4),
    "first batch has 'dog'.*room for 3": lambda: trained(iter(HALVES), epochs=1),
    "label 'owl'.*trained on": lambda: trained(iter([(FRAME, LABELS), (FRAME, ["owl"] * 8)])),
    "takes quantities": lambda: trained(data.batches((FRAME, ["10", "9"] * 4), 4), REGRESSION),
    "pass a frame or features.encode": lambda: data.batches((FRAME.to_dict("list"), LABELS), 4),
    "Give data.batches a frame": lambda: trained(
        data.batches((NUMBERS, [0.0, 1.0]), 2),
        train.trainer(nn.Input("x") >> nn.Features.from_frame(NUMBERS), "huber", optim.sgd(0.1)),
    ),
    "'sound'.*nn.Features": lambda: list(data.batches((FRAME[["sound"]], LABELS), 4)),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(message):
    with pytest.raises(rv.Error, match=message):
        MISUSES[message]()
