import collections
import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch

import ranvier as rv
from ranvier import data
from ranvier.data import shuffling

X, Y = np.arange(22.0).reshape(11, 2), np.arange(11)


def listed(batches):
    return [rv.tree.map(lambda tensor: tensor.tolist(), batch) for batch in batches]


class Recording:
    def __init__(self, example=lambda index: (X[index], index)):
        self.example, self.read = example, []

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.read.append(index)
        return self.example(index)


@pytest.mark.parametrize("size", [1, 4, 11])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_match_pytorchs_loader(size, drop_last):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = torch.utils.data.DataLoader(dataset, size, drop_last=drop_last)
    expected = [(x.tolist(), y.tolist()) for x, y in loader]
    rows = list(zip(X, range(11), strict=True))
    for source in (X, Y), dataset, dataset.tensors, rows, (X.tolist(), range(11)), Recording():
        batches = data.batches(source, size, drop_last=drop_last)
        assert listed(batches) == expected
        assert [batches.rows(k) for k in range(len(batches))] == [len(y) for _, y in expected]


def test_structure_and_dtypes_are_kept(backend):
    pair = collections.namedtuple("pair", "a b")
    source = (
        {"x": rv.asarray(X), "half": X.astype(rv.bfloat16)},
        pair(Y > 3, Y.astype(">i2")),
        None,
    )
    batches = data.batches(source, 4)
    for result in next(iter(batches)), batches.tensors():
        assert rv.tree.map(lambda tensor: tensor.dtype.name, result) == (
            {"x": "float64", "half": "bfloat16"},
            pair("bool", "int16"),
            None,
        )
        assert (result[1].b[:4] + 1).tolist() == [1, 2, 3, 4]


def test_examples_collate_as_asarray_would():
    dataset = Recording(lambda i: {"pair": [X[i], i], "list": [i, 0.5], "wide": np.float64(i)})
    batch = next(iter(data.batches(dataset, 3)))
    assert rv.tree.map(lambda tensor: str(tensor.spec), batch) == {
        "pair": ("float64[3,2]", "int64[3]"),
        "list": "float32[3,2]",
        "wide": "float64[3]",
    }


def test_the_hash_is_splitmix64():
    assert shuffling.mix(0) == 0xE220A8397B1DCDAF  # Its first output for the seed 0.


@pytest.mark.parametrize("count", [1, 2, 16, 17, 1000])
def test_the_order_is_that_of_plain_integer_arithmetic(count):
    def key(index):
        value = (shuffling.mix(-5, 2) + index * 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        return (value ^ value >> 27) * 0x94D049BB133111EB % 2**64

    order = data.batches(np.zeros(count), 3, shuffle=True, seed=-5).order(2)
    assert order.tolist() == sorted(range(count), key=key)


def test_the_order_never_changes_between_releases():
    assert data.batches(Y, 4, shuffle=True).order(0).tolist() == [1, 8, 9, 3, 6, 10, 5, 0, 7, 4, 2]


@pytest.mark.parametrize("vary", ["seed", "epoch"])
def test_every_order_is_equally_likely(vary):
    orders = [shuffling.permutation(4, **{"seed": 0, "epoch": 0, vary: n}) for n in range(4800)]
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == 24
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.001


def test_neighbouring_seeds_and_epochs_are_unrelated():
    orders = [shuffling.permutation(2000, s, e) for s, e in itertools.product(range(4), repeat=2)]
    correlations = np.corrcoef([np.arange(2000), *map(np.argsort, orders)]) - np.eye(17)
    assert np.abs(correlations).max() < 4.5 / np.sqrt(2000)


def test_gathering_from_the_whole_tensors_gives_the_same_batches():
    batches = data.batches((X, Y), 4, shuffle=True, seed=3)
    x, y = map(np.asarray, batches.tensors())
    parts = np.split(batches.order(5), [4, 8])
    assert listed(batches.epoch(5)) == [(x[part].tolist(), y[part].tolist()) for part in parts]
    assert np.shares_memory(x, X)
    assert X.flags.writeable


@pytest.mark.parametrize("start", range(4))
def test_a_resumed_epoch_repeats_its_randomness_and_replays_nothing(start):
    def noisy(dataset):
        batches = data.batches(dataset, 4, shuffle=True)
        return batches.map(lambda b, key: (b[0] + rv.random.uniform(key, b[0].shape), b[1]))

    dataset = Recording()
    assert listed(noisy(dataset).epoch(2, start)) == listed(noisy(Recording()).epoch(2))[start:]
    assert dataset.read == noisy(dataset).order(2)[4 * start :].tolist()


def test_keys_differ_by_seed_epoch_batch_and_map():
    keys = []

    def record(batch, key):
        keys.append(tuple(key.tolist()))
        return batch

    for seed, epoch in itertools.product(range(2), repeat=2):
        list(data.batches(Y, 4, seed=seed).map(record).map(record).epoch(epoch))
    assert len(set(keys)) == 2 * 2 * 3 * 2


@pytest.mark.parametrize(("count", "multiple", "widths"), [(2, 1, [4, 2]), (3, 2, [4, 2])])
def test_shares_make_up_each_batch(count, multiple, widths):
    dataset = Recording(lambda index: index)
    batches = data.batches(dataset, 8, shuffle=True)
    shares = [listed(batches.share(1, 0, (i, count, multiple))) for i in range(count)]
    for whole, width, *parts in zip(listed(batches.epoch(1)), widths, *shares, strict=True):
        assert parts == np.resize(whole, (count, width)).tolist()
    dataset.read.clear()
    list(batches.share(1, 0, (0, count, multiple)))
    assert len(dataset.read) == sum(widths)


def test_a_memory_map_larger_than_memory(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**16, 2**20))
    rows[-1, -1] = 7
    batches = data.batches(np.asarray(rows)[1:], 2)
    assert batches.tensors() is None
    (last,) = batches.epoch(0, len(batches) - 1)
    assert (last.shape, last[0, -1].item()) == ((1, 2**20), 7)
    before = batches.identity()
    rows[-1, -1] = 8
    assert batches.identity() != before


def test_identity_names_what_differs():
    def differences(source=(X, Y), size=4, **options):
        base = data.batches((X, Y), 4, shuffle=True).identity()
        other = data.batches(source, size, **{"shuffle": True, **options}).identity()
        return [key for key in base if base[key] != other[key]]

    changed = X.copy()
    changed[5, 1] += 1
    assert differences((np.asfortranarray(X), rv.asarray(Y))) == []
    assert differences((changed, Y)) == differences((X, Y.astype(np.uint64))) == ["contents"]
    assert differences((X[::-1], Y)) == differences({"x": X, "y": Y}) == ["contents"]
    assert differences((X[1:], Y[1:])) == ["examples", "contents"]
    assert differences(size=5) == ["batch size"]
    assert differences(seed=1) == ["shuffle seed"]
    assert differences(shuffle=False, drop_last=True) == ["shuffle", "drop_last"]


def test_a_datasets_identity_is_its_fingerprint_and_reads_nothing():
    first, second = Recording(), Recording()
    second.fingerprint = "v2"
    assert data.batches(first, 4).identity() != data.batches(second, 4).identity()
    assert first.read == []


def test_batches_pickle():
    batches = data.batches((X, Y), 4, shuffle=True)
    assert listed(pickle.loads(pickle.dumps(batches))) == listed(batches)


BAD = {
    r"source\[0\] has 11, the source\[1\] has 10": lambda: data.batches((X, Y[1:]), 2),
    "no examples": lambda: data.batches((X[:0], Y[:0]), 2),
    "no examples in the source": lambda: data.batches({}, 2),
    "drop_last drops": lambda: data.batches(X, 12, drop_last=True),
    "at least 1": lambda: data.batches(X, 0),
    "integer, not 2.5": lambda: data.batches(X, 2.5),
    "seed must be": lambda: data.batches(X, 2, seed=None),
    r"batches\(\(x, y\), size\)": lambda: data.batches(X, Y, 2),
    "go in a tuple": lambda: data.batches([X, Y], 2),
    r"shape \(\)": lambda: data.batches(np.array(1.0), 2),
    r"\['y'\] holds text.*'cat'": lambda: data.batches({"y": np.array(["cat"])}, 2),
    "holds text.*'dog'": lambda: data.batches(np.array(["dog"], np.dtypes.StringDType()), 2),
    "dtype object": lambda: data.batches([1, None], 2),
    "masked": lambda: data.batches(np.ma.masked_less(Y, 2), 2),
    "toarray": lambda: data.batches(scipy.sparse.eye(3), 2),
    "type generator": lambda: data.batches((x for x in X), 2),
    "image_folder": lambda: data.batches("photos", 2),
    r"example 1 has \(1,\)": lambda: list(data.batches(Recording(np.ones), 2)),
    "example 1 is a sequence of 1": lambda: list(data.batches(Recording(lambda i: (0,) * i), 2)),
    "StopIteration": lambda: list(data.batches(Recording(lambda _: next(iter(()))), 2)),
    "must return": lambda: list(data.batches(X, 2).map(lambda batch, key: None)),
    "function of": lambda: data.batches(X, 2).map("flip"),
    "start at batch 7": lambda: data.batches(X, 2).epoch(0, 7),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(rv.Error, match=message):
        BAD[message]()


def test_a_datasets_own_error_gains_the_examples_number():
    with pytest.raises(ZeroDivisionError, match="example 5"):
        list(data.batches(Recording(lambda index: 1 / (index - 5)), 4))


def test_python_floats_keep_their_whole_part():
    times = [[1.7e9 + second] for second in range(4)]
    assert next(iter(data.batches(times, 4))).tolist() == times
    assert next(iter(data.batches([0.1, 1e30, np.nan, 2.0**40], 4))).dtype == rv.float32
