"""Sequences of unequal length, and windows of a series."""

import pickle

import numpy as np
import pandas as pd
import pytest

import ranvier as rv
from ranvier import data

RANDOM = np.random.default_rng(0)
LENGTHS = {
    "even": RANDOM.integers(1, 601, 1001),
    "long tail": np.clip(RANDOM.lognormal(3.5, 0.7, 3001), 7, 256).astype(int),
    "two": np.array([3, 50] * 100),
}


def numbered(lengths):
    return [np.full(length, number) for number, length in enumerate(lengths)]


class Dataset:
    def __init__(self, sequences):
        self.sequences = sequences

    def __len__(self):
        return len(self.sequences)

    def __getitem__(self, number):
        return {"ids": self.sequences[number], "features": np.zeros(3)}, number


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", LENGTHS)
def test_epochs_have_every_example_in_few_shapes_with_little_padding(name, shuffle):
    lengths, shapes = LENGTHS[name], set()
    batches = data.batches((numbered(lengths), np.arange(len(lengths))), 16, shuffle=shuffle)
    batches = batches if shuffle else batches.in_any_order()
    for epoch in range(3):
        seen, steps = [], 0
        for x, numbers in batches.epoch(epoch):
            expected = [[number] * lengths[number] for number in numbers.tolist()]
            assert [sequence.tolist() for sequence in x.unpadded()] == expected
            seen, steps = seen + x.examples.tolist(), steps + x.values.size
            shapes.add(x.shape)
        assert seen == batches.order(epoch).tolist()
        assert sorted(seen) == list(range(len(lengths)))
        assert lengths.sum() >= 0.79 * steps
    assert len(shapes) <= (9 if name == "long tail" else 6)
    assert (batches.order(0) != batches.order(1)).any() == shuffle


@pytest.mark.parametrize("kind", ["list", "dataset", "dataset with lengths", "mapped"])
def test_without_shuffle_examples_come_in_the_given_order(kind):
    lengths = LENGTHS["even"][:163]
    dataset = Dataset(numbered(lengths))
    if kind == "dataset with lengths":
        dataset.lengths = lengths
    batches = data.batches(dataset if "dataset" in kind else [dataset[n] for n in range(163)], 4)
    if kind == "mapped":  # A map's key goes by the batch, so even a sum would show another order.
        batches = batches.map(lambda batch, key: batch).in_any_order()
    joined = [row.tolist() for x, _ in batches for row in x["ids"].unpadded()]
    assert joined == [row.tolist() for row in dataset.sequences]
    assert batches.order(1).tolist() == list(range(163))
    assert len({x["ids"].shape for x, _ in batches}) <= (9 if kind == "dataset" else 6)


@pytest.mark.parametrize("drop_last", [False, True])
def test_any_small_source_is_cut_whole(drop_last):
    for count in range(2, 14):
        for size in range(1, count + 1 if drop_last else 15):
            lengths = [1, *RANDOM.integers(2, 30, count - 1)]
            batches = data.batches(numbered(lengths), size, shuffle=True, drop_last=drop_last)
            seen = [number for x in batches for number in x.examples.tolist()]
            assert len(set(seen)) == len(seen) == count - drop_last * (count % size)


def test_the_order_is_recorded_and_an_epoch_can_be_entered_anywhere():
    batches = data.batches(numbered([9, 1, 8, 2, 9, 1, 2]), 2, shuffle=True, seed=3)
    assert batches.order(1).tolist() == [5, 2, 0, 4, 1, 6, 3]
    copy = pickle.loads(pickle.dumps(batches))
    later = [x.values.tolist() for x in copy.epoch(1, start=2)]
    assert later == [x.values.tolist() for x in batches.epoch(1)][2:]
    assert copy.identity() == batches.identity()
    assert data.batches([[1], [1, 1]], 2).identity() != data.batches([[1, 1], [1]], 2).identity()


def test_lists_of_numbers_and_of_pairs():
    ((x, y),) = data.batches([([0.5], 1), ([1, 2], 0)], 2)
    assert (x.values.tolist(), x.values.dtype, y.tolist()) == (
        [[0.5, 0], [1, 2]],
        rv.float32,
        [1, 0],
    )
    assert [x.shape for x in data.batches([[1, 2], [3, 4]], 2)] == [(2, 2)]


def test_a_map_gets_a_padded_batch():
    def doubled(x, key):
        return data.Padded(x.values * 2, x.mask)

    (x,) = data.batches([[1], [2, 3]], 2).map(rv.jit(doubled, backend="numpy"))
    assert [sequence.tolist() for sequence in x.unpadded()] == [[2], [4, 6]]


def test_a_dataset_is_padded_in_every_batch_if_it_has_lengths():
    lengths = [3, 40, 3, 40, 20, 20]
    dataset = Dataset(numbered(lengths))
    kinds = [(type(x["ids"]), x["ids"].shape) for x, _ in data.batches(dataset, 2)]
    assert kinds == [(data.Padded, (2, 48)), (data.Padded, (2, 48)), (rv.Tensor, (2, 20))]
    dataset.lengths = lengths
    batches = list(data.batches(dataset, 2))
    assert [numbers.tolist() for _, numbers in batches] == [[0, 1], [2, 3], [4, 5]]
    assert {(type(x["ids"]), type(x["features"])) for x, _ in batches} == {(data.Padded, rv.Tensor)}
    dataset.sequences = numbered([40] * 6)  # It pads its examples itself.
    assert data.batches(dataset, 2).order(0).tolist() == list(range(6))


def test_a_dataset_with_no_lengths_is_grouped_alike_from_any_start():
    lengths = LENGTHS["even"][:163].copy()
    lengths[8:12] = 7
    frame = pd.DataFrame({"number": np.arange(163)})
    batches = data.batches((Dataset(numbered(lengths)), frame), 4).in_any_order()
    whole, steps = list(batches), 0
    for (x, numbers), rows in whole:
        ids = x["ids"].unpadded() if isinstance(x["ids"], data.Padded) else x["ids"]
        assert [row.tolist() for row in ids] == [[n] * lengths[n] for n in numbers.tolist()]
        assert (rows.columns, rows[:, 0].tolist()) == (("number",), numbers.tolist())
        steps += np.prod(x["ids"].shape)
    order = [numbers.tolist() for (_, numbers), _ in whole]
    assert sorted(np.concatenate(order)) == list(range(163))
    assert lengths.sum() >= 0.75 * steps
    for start in (1, 2, 16, 21, 40, 41):
        assert [numbers.tolist() for (_, numbers), _ in batches.epoch(0, start)] == order[start:]


def test_processes_pad_their_shares_alike():
    sequences = numbered([1, 2, 3, 9])
    shares = [next(data.batches(sequences, 4).share(0, 0, (own, 2, 1))) for own in range(2)]
    assert [(x.shape, x.examples.tolist()) for x in shares] == [((2, 9), [0, 1]), ((2, 9), [2, 3])]
    with pytest.raises(rv.Error, match="Give the dataset `lengths`"):
        next(data.batches(Dataset(sequences), 4).share(0, 0, (0, 2, 1)))


@pytest.mark.parametrize(("length", "horizon", "stride"), [(3, 1, 1), (4, 2, 3), (9, 1, 5)])
def test_windows_are_views(length, horizon, stride):
    series = np.arange(20.0).reshape(10, 2)
    source = data.windows(series, length, horizon, stride)
    assert all(np.shares_memory(part, series) for part in source)
    starts = range(0, 10 - length - horizon + 1, stride)
    for start, (past, future) in zip(starts, data.batches(source, 1), strict=True):
        assert past.tolist() == [series[start:][:length].tolist()]
        assert future.tolist() == [series[start + length :][:horizon].tolist()]


BAD = {
    r"empty sequence in the source\[0\]: example 1": lambda: data.batches(([[1], []], [0, 1]), 2),
    r"example 1 has \(3, 5\)": lambda: data.batches([np.ones((2, 4)), np.ones((3, 5))], 2),
    r"example 1 has \(\)": lambda: data.batches([[1, 2], 3], 2),
    "Example 1 has 2 steps": lambda: data.Padded.of([[1], [1, 2]], steps=1),
    "Use its .values": lambda: rv.mean(data.Padded.of([[1]])),
    "at least 5": lambda: data.windows(np.arange(4), 3, 2),
    "stride": lambda: data.windows(np.arange(4), 2, stride=0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(rv.Error, match=message):
        BAD[message]()
