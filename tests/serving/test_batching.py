"""`Serving`, with plain functions."""

import asyncio
import concurrent.futures
import sys
import threading
import weakref

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.core.devices import default_device
from ranvier.serving import BusyError, ClosedError, Serving
from tests.serving.servers import until


class Held:
    """Doubles numbers, but not until it is let go."""

    def __init__(self):
        self.entered, self.go, self.batches = threading.Event(), threading.Event(), []

    def __call__(self, numbers):
        self.entered.set()
        assert self.go.wait(30)
        self.batches.append(list(numbers))
        if bad := [x for x in numbers if x < 0]:
            raise ValueError(f"{bad[0]} is negative")
        return [2 * x for x in numbers]

    def occupy(self, serving):
        serving.submit(0)
        assert self.entered.wait(30)


def test_examples_that_wait_are_batched_in_order_and_closing_answers_them():
    with Serving(fn := Held(), batch_size=4, batch_timeout=0) as serving:
        fn.occupy(serving)
        futures = [serving.submit(x) for x in range(1, 7)]
        fn.go.set()
    assert [future.result(0) for future in futures] == [2, 4, 6, 8, 10, 12]
    assert fn.batches == [[0], [1, 2, 3, 4], [5, 6]]
    assert serving.stats == (0, 7, 0, 0, 0, 3)
    with pytest.raises(ClosedError):
        serving(1)


def test_a_full_batch_or_closing_ends_the_wait_for_company():
    with Serving(lambda batch: [len(batch)] * len(batch), 2, batch_timeout=1000) as serving:
        first, second, last = map(serving.submit, "abc")
        assert (first.result(30), second.result(30), last.done()) == (2, 2, False)
    assert last.result(0) == 1


def test_a_bad_example_fails_alone_with_nothing_of_a_strangers():
    with Serving(fn := Held(), batch_timeout=0) as serving:
        fn.occupy(serving)
        futures = [serving.submit(x) for x in (1, -2, 3, 4, -5)]
        fn.go.set()
    assert [futures[i].result() for i in (0, 2, 3)] == [2, 6, 8]
    assert [str(futures[i].exception()) for i in (1, 4)] == ["-2 is negative", "-5 is negative"]
    assert futures[4].exception().__context__ is None
    assert serving.stats.failed == 2


def test_a_full_queue_refuses_and_cancelling_frees_a_place():
    with Serving(fn := Held(), batch_timeout=0, max_queue=2) as serving:
        fn.occupy(serving)
        cancelled, kept = serving.submit(1), serving.submit(2)
        with pytest.raises(BusyError, match="queue of 2 is full"):
            serving.submit(3)
        assert cancelled.cancel()
        assert concurrent.futures.wait([cancelled], 0).done == {cancelled}
        serving.submit(4)
        fn.go.set()
    assert (kept.result(), fn.batches[1:]) == (4, [[2, 4]])
    assert (serving.stats.cancelled, serving.stats.refused) == (1, 1)


def test_asyncio_and_threads_share_one_serving():
    async def main():
        task = asyncio.create_task(serving.call(99))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        fn.go.set()
        calls = [serving.call(x) if x % 2 else asyncio.to_thread(serving, x) for x in range(20)]
        return await asyncio.gather(*calls)

    with Serving(fn := Held()) as serving:
        fn.occupy(serving)
        assert asyncio.run(main()) == list(range(0, 40, 2))
    assert not any(99 in batch for batch in fn.batches)


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda batch: [], rv.Error),
        (lambda batch: {"a": 1}, rv.Error),
        (lambda batch: None, rv.Error),
        (lambda batch: next(iter(())), RuntimeError),
        (lambda batch: sys.exit(), SystemExit),
    ],
)
def test_the_thread_outlives_whatever_fn_does(fn, error):
    with Serving(fn, batch_timeout=0) as serving:
        for _ in range(2):
            assert isinstance(serving.submit(1).exception(30), error)


def test_calling_itself_is_an_error_and_no_deadlock():
    with Serving(lambda batch: [serving(1)]) as serving, pytest.raises(rv.Error, match="its own"):
        serving(1)


def test_fn_runs_on_the_backend_of_the_block_that_made_it():
    with rv.use_backend("numpy"):
        serving = Serving(lambda batch: [default_device()])
    with serving:
        assert serving(1) == "numpy"


def test_nothing_outlives_its_use():
    serving, example = Serving(lambda batch: [1]), np.ones(3)
    future, links = serving.submit(example), [weakref.ref(example), weakref.ref(serving)]
    assert future.result(30) == 1
    del serving, example
    until(lambda: links[0]() is None)
    del future
    until(lambda: links[1]() is None)


@pytest.mark.parametrize(
    "options",
    [
        {"fn": 3},
        {"batch_size": 0},
        {"max_queue": 1.5},
        {"batch_timeout": -1},
        {"batch_timeout": 1e99},
    ],
)
def test_bad_options(options):
    with pytest.raises(rv.Error, match=next(iter(options))):
        Serving(**{"fn": list} | options)


def served_in_fours(model, examples, join):
    """The answers to eight examples, what each gives alone, and the sizes of `fn`'s batches."""
    weights, sizes = model.init(join(examples)), []

    def fn(batch):
        sizes.append(len(batch))
        return model.predict(weights, join(batch))

    with rv.use_backend("numpy"):
        with Serving(fn, batch_size=4, batch_timeout=30) as batcher:
            futures = [batcher.submit(example) for example in examples]
        alone = [model.predict(weights, join([example]))[0] for example in examples]
    return [future.result() for future in futures], alone, sizes


@pytest.mark.parametrize(
    ("start", "examples", "join"),
    [
        (nn.Input("x"), list(np.arange(16.0).reshape(8, 2)), np.stack),
        (nn.Input("x") >> nn.GRU(2), [np.ones((n, 1)) for n in range(1, 9)], list),
    ],
)
def test_callers_share_a_batch_only_if_the_model_keeps_rows_apart(start, examples, join):
    centred = start >> nn.Lambda(lambda x: x - x.mean(axis=0) / 2)
    answers, alone, sizes = served_in_fours(centred, examples, join)
    np.testing.assert_allclose(answers, alone, atol=1e-6)
    assert sizes == [4] + [1] * 8

    watched = (start >> nn.Dense(2, name="last")).hook("last", lambda y: None)
    answers, alone, sizes = served_in_fours(watched, examples, join)
    np.testing.assert_allclose(answers, alone, atol=1e-5)
    assert sizes == [4, 4]
