import itertools
import threading

import numpy as np
import pandas as pd
import pytest
import torch

import ranvier as rv
from ranvier import data
from ranvier.data.streams import is_one_shot, open_epoch

SOURCES = {
    "list": lambda: [0, 1, 2],
    "iterator": lambda: iter([0, 1, 2]),
    "function": lambda: lambda epoch: (n + epoch - 4 for n in range(3)),
    "batches": lambda: data.batches(np.arange(3), 1),
    "function of batches": lambda: lambda _: data.batches(np.arange(3), 1),
}
wrappers = pytest.mark.parametrize("wrap", [lambda x: x, data.prefetch], ids=["plain", "prefetch"])


def threads_end():
    threads = [thread for thread in threading.enumerate() if thread.name == "prefetch"]
    for thread in threads:
        thread.join(30)
    return not any(thread.is_alive() for thread in threads)


@wrappers
@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("start", range(4))
def test_every_kind_of_source_starts_anywhere(wrap, name, start):
    source = wrap(SOURCES[name]())
    assert [int(batch) for batch in open_epoch(source, 4, start)] == [0, 1, 2][start:]
    assert is_one_shot(source) == (name == "iterator")


@wrappers
def test_an_endless_stream_loses_nothing_between_epochs(wrap):
    source = wrap(n for n in itertools.count())
    for epoch in range(3):
        batches = open_epoch(source, epoch)
        assert list(itertools.islice(batches, 2)) == [2 * epoch, 2 * epoch + 1]
        batches.close()


@pytest.mark.parametrize(
    ("source", "start", "message"),
    [
        (iter(()), 0, "one-shot iterator.*spent"),
        ([], 0, "Epoch 1 is empty: the source gave no"),
        (lambda _: iter(()), 0, "Epoch 1 is empty: the source gave no"),
        ([1, 2], 3, "has only 2"),
        ((np.ones(3), np.ones(3)), 0, r"data\.batches"),
        (np.ones((3, 2)), 0, "single examples"),
        ({"x": np.ones(3)}, 0, "single examples"),
        (lambda _: None, 0, "not a NoneType"),
        ("train.csv", 0, "not a str"),
    ],
)
def test_bad_sources(source, start, message):
    with pytest.raises(rv.Error, match=message):
        list(open_epoch(source, 1, start))


def test_prefetch_reads_ahead_up_to_its_depth_and_stops_when_dropped():
    made, is_full = [], threading.Event()

    def source():
        for number in itertools.count():
            made.append(number)
            if number == 3:
                is_full.set()
            yield number

    stream = data.prefetch(source(), depth=3)
    assert next(stream) == 0
    assert is_full.wait(30)
    del stream
    assert threads_end()
    assert made == [0, 1, 2, 3]


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda n: pd.DataFrame(np.zeros(n))])
def test_prefetch_keeps_batches_that_their_source_refills(make):
    def refilling():
        buffer = make(2)
        for number in range(4):
            buffer[:] = number
            yield {"x": buffer}

    kept = list(data.prefetch(refilling()))
    assert [np.asarray(batch["x"]).max() for batch in kept] == [0, 1, 2, 3]


def test_prefetch_passes_an_error_on_in_its_turn():
    batches = data.batches(np.arange(4), 1).map(lambda x, key: 6 // (2 - int(x))).prefetch(4)
    stream = iter(batches)
    assert [next(stream), next(stream)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert threads_end()


def test_prefetch_keeps_the_callers_backend():
    with rv.use_backend("numpy"):
        assert list(data.prefetch(rv.asarray(n).device for n in range(1))) == ["numpy"]
