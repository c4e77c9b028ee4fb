"""Every entry point reads data in one way."""

import decimal
import io
import subprocess
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import ranvier as rv
from ranvier import data, nn, train

pytestmark = pytest.mark.usefixtures("on_numpy")

COLUMNS = {"a": [1, 2, 3], "b": [0.5, 1.5, 2.5], "c": [True, False, True]}
ROWS = [[1, 0.5, 1], [2, 1.5, 0], [3, 2.5, 1]]
SAME = nn.Input("x") >> nn.Activation("linear")
KEEP = train.Loop(lambda carry, x, key: (x, {}), lambda x, key: x)


def lazily(x):
    return lambda epoch: iter([x])


ENTRIES = {
    "asarray": rv.asarray,
    "a tensor function": rv.positive,
    "jit": rv.jit(lambda x: x),
    "batches": lambda x: next(iter(data.batches(x, 3))),
    "a loop": lambda x: KEEP.run(data.batches(x, 3), progress=False).carry,
    "a loop over a list": lambda x: KEEP.run([x], progress=False).carry,
    "a loop over an iterator": lambda x: KEEP.run(lazily(x), progress=False).carry,
    "predict": lambda x: SAME.predict(SAME.init(x), x),
    "apply": lambda x: SAME.build()[1](SAME.init(x), x),
}
OTHER_ENTRIES = {
    "Normalize": nn.Normalize.from_data,
    "a loss": lambda x: nn.losses.mean_squared_error(x, np.zeros((3, len(x.columns)))),
    "a metric": lambda x: nn.metrics.get("mean_absolute_error")(x, np.zeros((3, len(x.columns)))),
}
FRAMES = {
    "pandas": pd.DataFrame(COLUMNS),
    "nullable": pd.DataFrame(COLUMNS).convert_dtypes(),
    "pandas on Arrow": pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "boxed": pd.DataFrame(COLUMNS).astype(object),
    "polars": pl.DataFrame(COLUMNS),
    "a square Arrow table": pa.table(COLUMNS),
    "an Arrow batch": pa.record_batch(COLUMNS),
    "decimals": pa.table(COLUMNS | {"b": list(map(decimal.Decimal, COLUMNS["b"]))}),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_gives_its_rows(entry, frame):
    assert ENTRIES[entry](FRAMES[frame]).tolist() == ROWS


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_series_gives_its_values(entry):
    values = [4, 5, 6]
    kinds = pd.Series(values, dtype="Int64"), pl.Series(values), pa.chunked_array([values])
    for series in (*kinds, pa.array(values)):
        assert ENTRIES[entry](series).tolist() == values


@pytest.mark.parametrize("entry", ENTRIES | OTHER_ENTRIES)
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, None, 3], "missing.*'bad'.*position 1"),
        (["1", "2,5", "3"], "'bad'.*'2,5' at position 1"),
        (np.arange(3).astype("datetime64[ms]"), "'bad'.*1970"),
        ([1, 2, 2**53 + 1], "9007199254740993, at position 2 in the column 'bad'"),
    ],
    ids=["null", "text", "dates", "a huge id"],
)
def test_what_no_tensor_can_hold_is_refused_by_column(entry, values, message):
    table = pa.table({"good": [0.5, 1.5, 2.5], "bad": values})
    for frame in table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype):
        with pytest.raises(rv.Error, match=message):
            (ENTRIES | OTHER_ENTRIES)[entry](frame)


def test_a_nan_is_a_number_to_tensor_functions_and_a_gap_to_models():
    frame = pd.read_csv(io.StringIO("a,b\n1,\n2,3\n"))
    assert rv.isnan(frame).tolist() == [[False, True], [False, False]]
    for entry in ("batches", "a loop over an iterator", "predict", "apply"):
        with pytest.raises(rv.Error, match=r"missing.*'b'"):
            ENTRIES[entry](frame)


def test_a_lazy_frame_is_to_be_collected():
    for entry in ("asarray", "batches", "predict"):
        with pytest.raises(rv.Error, match="collect"):
            ENTRIES[entry](pl.LazyFrame(COLUMNS))


def test_batches_keep_the_frame_that_they_were_given():
    frame = pd.DataFrame(COLUMNS)
    batches = data.batches(frame, 3)
    frame["a"], frame["d"] = 0, "text"
    assert next(iter(batches)).tolist() == ROWS


@pytest.mark.parametrize("read", [rv.asarray, rv.from_dlpack, ENTRIES["jit"], ENTRIES["batches"]])
def test_bfloat16_of_other_libraries(read):
    values = [[1.5, -(2.0**100)], [0.25, 3.0], [0.0, 2.0**-100]]
    tensor = torch.tensor(values, dtype=torch.bfloat16)
    for foreign in tensor, tensor.T.contiguous().T, jnp.array(values, jnp.bfloat16):
        ours = read(foreign)
        assert (ours.dtype, ours.tolist()) == (rv.bfloat16, values)


def test_a_pytorch_tensor_that_cannot_be_read_is_our_error():
    for read in rv.asarray, rv.from_dlpack:
        with pytest.raises(rv.Error, match="detach"):
            read(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: np.lib.stride_tricks.sliding_window_view(a, 500),
        lambda a: np.lib.stride_tricks.sliding_window_view(a, 1000)[::2],
        lambda a: np.broadcast_to(a[:500], (len(a), 500)),
    ],
    ids=["windows", "strided windows", "broadcast"],
)
def test_a_view_that_repeats_its_memory_is_not_expanded(view):
    rows = view(np.arange(50_000, dtype=np.float32))
    tracemalloc.start()
    last = KEEP.run(data.batches(rows, 4), iterations=2, progress=False).carry
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last.tolist() == rows[4:8].tolist()
    assert peak < rows.nbytes / 10


def test_plain_data_imports_no_narwhals():
    program = (
        "import sys, numpy as np, ranvier as rv\n"
        "sys.modules['pandas'] = np\n"
        "model, x = rv.nn.Input('x') >> rv.nn.Dense(1), [[1.0, 2.0]]\n"
        "with rv.use_backend('numpy'):\n"
        "    loop = rv.train.trainer(model, 'mean_squared_error', rv.optim.sgd(0.1))\n"
        "    model.predict(loop.run(rv.data.batches((x, np.ones(1)), 1)).weights, {'x': x})\n"
        "assert 'narwhals' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
