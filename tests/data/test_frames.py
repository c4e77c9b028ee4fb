import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ranvier as rv
from ranvier import data

libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


@libraries
def test_frames_and_series(library):
    frame = library.DataFrame({"age": [30, 40, 50], "pay": [1.5, 2, 3], "own": [True, False, True]})
    batches = data.batches((frame, frame["age"], frame[["pay"]]), 2)
    x, y, pay = next(iter(batches))
    assert (x.tolist(), x.dtype) == ([[30, 1.5, 1], [40, 2, 0]], rv.float64)
    assert (y.tolist(), y.dtype, pay.shape) == ([30, 40], rv.int64, (2, 1))
    assert batches.tensors()[0].shape == (3, 3)


def test_pandas_nullable_and_object_columns_in_the_order_of_rows():
    columns = {
        "nullable": pd.array([1, 2], "Int64"),
        "flag": pd.array([True, False], "boolean"),
        "object": np.array([3, 4.5], object),
        "category": pd.Categorical([7, 8]),
    }
    frame = pd.DataFrame(columns, index=[9, 0]).set_axis(["a", "a", 0, ("b", 1)], axis=1)
    assert data.batches(frame, 2).tensors().tolist() == [[1, 1, 3, 7], [2, 0, 4.5, 8]]


@libraries
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, float("nan"), 3.0], "missing.*'bad'.*1 of 3 rows.*position 1"),
        ([1, 2, None], "missing.*'bad'.*position 2"),
        ([1.0, -float("inf"), 3.0], "infinite.*'bad'"),
        (["1", "2,5", "3"], "'bad'.*'2,5' at position 1"),
        ([datetime.datetime(2020, 1, 1)] * 3, "'bad'.*2020"),
    ],
)
def test_a_bad_column_is_named(library, values, message):
    frame = library.DataFrame({"good": [1, 2, 3], "bad": values})
    for source in frame, (np.ones(3), frame["bad"]):
        with pytest.raises(rv.Error, match=message):
            next(iter(data.batches(source, 2)))


def test_a_polars_column_of_arrays_goes_on_its_own():
    frame = pl.DataFrame({"pixels": np.ones((3, 2)), "label": [0, 1, 2]})
    assert data.batches(frame["pixels"], 2).tensors().shape == (3, 2)
    with pytest.raises(rv.Error, match=r"'pixels'.*on its own"):
        next(iter(data.batches(frame, 2)))


@libraries
def test_empty_frames(library):
    for frame in library.DataFrame(), library.DataFrame({"a": np.zeros(0, str)}):
        with pytest.raises(rv.Error, match="no examples"):
            data.batches(frame, 2)


def test_a_frame_with_rows_but_no_columns():
    with pytest.raises(rv.Error, match="no columns"):
        data.batches(pd.DataFrame({"a": [1]})[[]], 2)


def test_two_samples_of_one_table_do_not_pair():
    table = pd.DataFrame({"x": np.arange(10.0)})
    first, second = (table.sample(8, random_state=seed) for seed in (0, 1))
    with pytest.raises(rv.Error, match="another order"):
        data.batches((first, second), 4)
    for pair in [(first, second.reset_index(drop=True)), (table[1:-1], table[2:])]:
        assert len(list(data.batches(pair, 4))) == 2
