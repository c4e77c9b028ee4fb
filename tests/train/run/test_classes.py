"""A stream's text labels get the classes that the whole file has, or fail before any step."""

import numpy as np
import pandas as pd
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import digest, examples, quietly

pytestmark = pytest.mark.usefixtures("on_numpy")

X = examples(12)[0]
# Sorted by label, and the class that sorts first comes last.
LABELS = ["owl"] * 4 + ["dog"] * 4 + ["cat"] * 4
PIECES = [(X[start : start + 4], LABELS[start : start + 4]) for start in (0, 4, 8)]


def trainer(units=3):
    model = nn.Input("x") >> nn.Dense(units, "softmax")
    return train.trainer(model, "categorical_cross_entropy", optim.sgd(0.5))


class Loader:
    def __init__(self, pieces=PIECES, seed=None):
        self.pieces, self.read = pieces, 0
        self.random = None if seed is None else np.random.default_rng(seed)

    def __iter__(self):
        places = range(len(self.pieces))
        for place in places if self.random is None else self.random.permutation(places):
            self.read += 1
            yield self.pieces[place]


def test_a_csv_that_is_sorted_by_label_trains_and_resumes_as_the_whole_file_does(tmp_path):
    pd.DataFrame(X).add_prefix("x").assign(label=LABELS).to_csv(tmp_path / "a.csv", index=False)

    def chunks(epoch):
        with pd.read_csv(tmp_path / "a.csv", chunksize=4) as reader:
            yield from ((chunk.drop(columns="label"), chunk["label"]) for chunk in reader)

    loop = trainer().validate(PIECES[2:])
    quietly(loop.checkpoint(tmp_path / "run"), chunks)
    state = quietly(loop.checkpoint(tmp_path / "run"), chunks, epochs=2, resume=True)
    assert state.weights.classes == ("cat", "dog", "owl")
    assert digest(state) == digest(quietly(loop, data.batches((X, LABELS), 4), epochs=2))


@pytest.mark.parametrize("units", [3, 5])
@pytest.mark.parametrize("source", [Loader, lambda: data.prefetch(Loader())])
def test_a_loader_that_can_be_read_again(source, units):
    expected = quietly(trainer(units), PIECES, epochs=2)
    assert digest(quietly(trainer(units), source(), epochs=2)) == digest(expected)


@pytest.mark.parametrize("form", [list, iter, lambda pieces: data.batches(pieces[0], 4)])
def test_a_class_that_only_a_later_epochs_file_has(form):
    state = quietly(trainer(), lambda epoch: form([PIECES[[0, 0, 1, 2][epoch]]]), epochs=4)
    assert state.weights.classes == ("cat", "dog", "owl")


def test_a_class_that_comes_after_the_search_loses_no_work(tmp_path):
    def files(epoch):
        return PIECES[: 2 + (epoch >= 3)]

    def numbered(epoch):
        return [
            (x, np.array([["dog", "owl", "cat"].index(y) for y in ys])) for x, ys in files(epoch)
        ]

    loop = trainer().checkpoint(tmp_path)
    with pytest.raises(rv.Error, match=r"'cat'.*checkpoint: give the labels as numbers") as caught:
        quietly(loop, files, epochs=None)
    assert caught.value.state.step == train.load_state(tmp_path).step == 6
    resumed, unbroken = (
        quietly(loop, numbered, epochs=5, resume=True),
        quietly(trainer(), numbered, epochs=5),
    )
    np.testing.assert_equal(
        *(rv.tree.map(np.asarray, s.weights.params) for s in (resumed, unbroken))
    )


def test_a_sigmoid_has_two_classes():
    model = nn.Input("x") >> nn.Dense(1, "sigmoid")
    loop = train.trainer(model, "binary_cross_entropy", optim.sgd(0.5))
    assert digest(quietly(loop, Loader(PIECES[:2]))) == digest(quietly(loop, PIECES[:2]))


def test_each_output_has_its_own_classes():
    x = nn.Input("x")
    model = nn.outputs({"kind": x >> nn.Dense(3, "softmax"), "size": x >> nn.Dense(2, "softmax")})
    loop = train.trainer(model, "categorical_cross_entropy", optim.sgd(0.5))
    pieces = [(rows, {"kind": kinds, "size": ["s", "l"] * 2}) for rows, kinds in PIECES]
    assert digest(quietly(loop, Loader(pieces))) == digest(quietly(loop, pieces))


def test_a_custom_loop_keeps_its_numbers_when_it_goes_on_with_fewer_classes():
    loop = train.Loop(lambda _, batch, key: (batch[1], {}), lambda batch, key: batch[1])
    state = quietly(loop, Loader())
    assert state.carry.tolist() == [0] * 4
    assert quietly(loop.from_state(state), iter(PIECES[:1]), epochs=2).carry.tolist() == [2] * 4


def test_no_more_is_read_than_it_takes_to_find_them_all():
    complete, late = Loader([(X, LABELS)] * 5), Loader(PIECES * 20)
    quietly(trainer(), complete)
    quietly(trainer(), late)
    assert (complete.read, late.read) == (5, 60 + 3 + 3)


def continuing():
    stream = iter(PIECES * 2)
    return lambda epoch: (piece for piece in stream)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: iter(PIECES), "only once"),
        (lambda: Loader(seed=2), "other batches each time"),
        (continuing, "other batches each time"),
    ],
)
def test_a_source_that_cannot_be_searched_fails_before_any_step(source, cause):
    with pytest.raises(rv.Error, match=f"room for 3.*{cause}.*function of the epoch.*as numbers"):
        quietly(trainer().on("started", pytest.fail), source())
