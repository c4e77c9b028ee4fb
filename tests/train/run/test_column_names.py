"""Weights keep the names of their columns, and all later data is matched to them."""

import csv
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.train.loops import bits, digest, examples, quietly

pytestmark = pytest.mark.usefixtures("on_numpy")

FRAME = pd.DataFrame(examples(12)[0], columns=list("abcd"))
LABELS = pd.Series(examples(12)[1], name="label")
# The same rows as they come back: in another order of columns, with others among them.
LATER = FRAME[list("dcba")].assign(who="text", gap=np.nan)
X = nn.Input("x")
MODEL = X >> nn.Dense(3, "softmax")
LOOP = train.trainer(MODEL, "categorical_cross_entropy", optim.sgd(0.5))
EVALUATOR = train.evaluator(MODEL, "categorical_cross_entropy")
APPLY = MODEL.build()[1]


@pytest.fixture
def weights():
    return quietly(LOOP, batches(FRAME)).weights


def batches(x, y=LABELS):
    return data.batches((x, y), 4)


def pieces(x):
    return [(x[start : start + 4], LABELS[start : start + 4]) for start in range(0, 12, 4)]


SOURCES = {
    "batches": batches,
    "Polars": lambda x: batches(pl.from_pandas(x)),
    "Arrow": lambda x: batches(pa.table(x)),
    "a dict": lambda x: batches({"x": x}),
    "a map": lambda x: batches(x).map(lambda batch, key: (batch[0] + 0, batch[1])).prefetch(),
    "a list": pieces,
    "a generator": lambda x: lambda epoch: (piece for piece in pieces(x)),
    "a function of batches": lambda x: lambda epoch: batches(x),
}
sources = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)

USES = {
    "predict": MODEL.predict,
    "in batches": lambda weights, x: MODEL.predict(weights, x, batch_size=12),
    "Polars": lambda weights, x: MODEL.predict(weights, pl.from_pandas(x)),
    "Arrow": lambda weights, x: MODEL.predict(weights, {"x": pa.table(x)}),
    "apply": APPLY,
    "train mode": lambda weights, x: MODEL.build("train")[1](weights, x, rv.random.key(0))[0],
    "a list of rows": lambda weights, x: MODEL.predict(weights, [row for _, row in x.iterrows()]),
    "row by row": lambda weights, x: np.stack([APPLY(weights, row) for _, row in x.iterrows()]),
}
# These read the whole frame before a model sees it.
NUMERIC_USES = {
    "jit": rv.jit(APPLY),
    "vmap": rv.vmap(APPLY, in_axes=(None, 0)),
    "asarray": lambda weights, x: MODEL.predict(weights, rv.asarray(x, rv.float32)),
    "jit of a closure": lambda weights, x: rv.jit(lambda x: rv.jit(APPLY)(weights, x))(x),
    "a batch": lambda weights, x: MODEL.predict(weights, next(iter(data.batches(x, 12)))),
    "a jitted batch": lambda weights, x: rv.jit(APPLY)(weights, next(iter(data.batches(x, 12)))),
}


@pytest.mark.parametrize("use", USES | NUMERIC_USES)
def test_a_model_takes_columns_by_name(weights, use):
    function, later = (USES[use], LATER) if use in USES else (NUMERIC_USES[use], FRAME[[*"dcba"]])
    expected = MODEL.predict(weights, FRAME.to_numpy())
    np.testing.assert_allclose(function(weights, later.assign(e=1.0)), expected, 1e-5)
    with pytest.raises(rv.Error, match=r"no column 'b' in input 'x'.*'B'"):
        function(weights, later.rename(columns={"b": "B"}))


@pytest.mark.parametrize("library", ["pandas", "Arrow"])
def test_a_column_that_is_there_twice(weights, library):
    def with_names(names):
        frame = FRAME.assign(e=1.0, f=2.0).set_axis(list(names), axis=1)
        arrays = [pa.array(column) for _, column in frame.items()]
        return frame if library == "pandas" else pa.Table.from_arrays(arrays, list(names))

    assert bits(MODEL.predict(weights, with_names("abcdee"))) == bits(MODEL.predict(weights, FRAME))
    twice = with_names("abcdeb")
    for use in lambda: MODEL.predict(weights, twice), lambda: quietly(LOOP, batches(twice)):
        with pytest.raises(rv.Error, match="more than one column 'b'"):
            use()


@sources
def test_validation_evaluation_and_further_training(weights, source):
    plain = batches(FRAME.to_numpy())
    expected = quietly(LOOP.validate(plain), plain)
    state = quietly(LOOP.validate(source(LATER)), source(FRAME))
    assert digest(state) == digest(expected)
    assert state.weights.columns == {"x": tuple("abcd")}

    loss = quietly(EVALUATOR, source(LATER), weights).metrics["loss"]
    assert loss == state.metrics["validation_loss"]
    further = bits(quietly(LOOP, plain, weights).weights)
    assert bits(quietly(LOOP, source(LATER), weights).weights) == further
    assert bits(quietly(LOOP.from_state(state), source(LATER), epochs=2).weights) == further
    with pytest.raises(rv.Error, match="no column 'a'"):
        quietly(LOOP.validate(source(LATER.drop(columns="a"))), source(FRAME))


@sources
def test_a_resume_on_the_frame_as_it_comes_back(tmp_path, source):
    loop = LOOP.validate(source(LATER))
    quietly(loop.checkpoint(tmp_path), source(FRAME))
    assert train.load_state(tmp_path).weights.columns == {"x": tuple("abcd")}
    resumed = quietly(loop.checkpoint(tmp_path), source(LATER), epochs=2, resume=True)
    assert digest(resumed) == digest(quietly(loop, source(FRAME), epochs=2))


def test_files_whose_columns_differ_within_one_run():
    mixed = [pieces(FRAME)[0], *pieces(LATER)[1:]]
    assert digest(quietly(LOOP, iter(mixed))) == digest(quietly(LOOP, batches(FRAME)))


def test_a_model_file_in_a_new_process(tmp_path, weights):
    nn.save(tmp_path / "model.safetensors", MODEL, weights)
    program = (
        "import pyarrow as pa, ranvier as rv\n"
        "model, weights = rv.nn.load('model.safetensors')\n"
        "with rv.use_backend('numpy'):\n"
        "    print(model.predict(weights, pa.table(dict(d=[4], c=[3], b=[2], a=[1]))).tolist())"
    )
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert shown.strip() == str(MODEL.predict(weights, [[1, 2, 3, 4]]).tolist())


def saved(weights, path):
    rv.save(path, weights)
    return rv.load(path)


KEEPERS = {
    "freeze": lambda w, _: w.freeze().unfreeze("dense_0"),
    "merge": lambda w, _: w.merge(params=w.params),
    "map": lambda w, _: rv.tree.map(lambda a, b: a + b, w, w.without_names()),
    "jit": lambda w, _: rv.jit(lambda w: w)(w),
    "grad": lambda w, _: rv.grad(lambda w: rv.sum(APPLY(w, LATER)))(w),
    "train mode": lambda w, _: MODEL.build("train")[1](w, LATER, rv.random.key(0))[1],
    "pickle": lambda w, _: pickle.loads(pickle.dumps(w)),
    "rv.save": saved,
    "a handler": lambda w, _: (
        quietly(
            LOOP.on("epoch_completed", lambda s: s.replace(weights=w.without_names())),
            batches(FRAME),
        ).weights
    ),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_names_survive(tmp_path, weights, name):
    assert KEEPERS[name](weights, tmp_path / "w").columns == {"x": tuple("abcd")}


def test_jit_gives_back_the_names_that_it_got(weights):
    same, other = rv.jit(lambda w: w), MODEL.init(FRAME[list("dcba")])
    for each in weights, weights.without_names(), other, weights:
        assert same(each).columns == each.columns
    with pytest.raises(rv.Error, match="one structure"):
        rv.tree.map(rv.add, weights, other)


def test_a_donated_tensor_of_a_frame_is_never_seen_to_change():
    with rv.use_backend("native"):
        rows = rv.asarray(FRAME)
        doubled = rv.jit(lambda x: x * 2, donate=0)(rows)
        assert (rows * 2).tolist() == doubled.tolist()


def test_names_compile_nothing():
    with rv.use_backend("native"):
        for x in FRAME.to_numpy(), FRAME, FRAME.add_prefix("other "):
            before = rv.compile_stats()
            trained = quietly(LOOP, batches(x)).weights
            MODEL.predict(trained, x)
            assert trained.columns == ({"x": tuple(x.columns)} if hasattr(x, "columns") else {})
            assert not hasattr(x, "columns") or rv.compile_stats().compiles == before.compiles


def test_what_has_no_names_goes_by_position(weights):
    rows = FRAME.to_numpy()
    expected = bits(MODEL.predict(weights, rows))
    assert bits(MODEL.predict(weights, pd.DataFrame(rows))) == expected
    assert bits(MODEL.predict(weights.without_names(), FRAME.add_prefix("_"))) == expected
    renamed = quietly(LOOP, batches(FRAME.add_prefix("_")), weights.without_names()).weights
    assert renamed.columns == {"x": ("_a", "_b", "_c", "_d")}

    numbered = MODEL.init(pd.DataFrame(rows))
    expected = bits(MODEL.predict(numbered, rows))
    assert bits(MODEL.predict(numbered, FRAME)) == expected
    assert bits(MODEL.predict(numbered, pd.DataFrame(rows)[[3, 2, 1, 0]])) == expected


def test_each_input_and_each_output_has_its_own_columns():
    trunk = nn.Concatenate()(X, nn.Input("z"))
    model = nn.outputs({"pair": trunk >> nn.Dense(2), "one": trunk >> nn.Dense(1)})

    def source(x, z, pair):
        return data.batches(({"x": x, "z": z}, {"pair": pair, "one": LABELS}), 4)

    first = source(FRAME[["a", "b"]], FRAME[["d", "c"]], FRAME[["c", "a"]])
    loop = train.trainer(model, "mean_squared_error", optim.sgd(0.1))
    state = quietly(loop.validate(source(LATER, LATER, LATER)).validate(first, name="same"), first)
    assert state.metrics["validation_loss"] == state.metrics["same_loss"]
    assert state.weights.columns == {"x": ("a", "b"), "z": ("d", "c")}
    assert state.weights.target_columns == {"pair": ("c", "a")}


def test_the_columns_of_targets():
    model = X >> nn.Dense(2)
    first = batches(FRAME, FRAME[["b", "a"]])
    weights = quietly(train.trainer(model, "mean_squared_error", optim.sgd(0.1)), first).weights
    assert weights.target_columns == ("b", "a")
    measure = train.evaluator(model, "mean_squared_error")
    later = quietly(measure, batches(FRAME, FRAME[["a", "b"]]), weights)
    assert later.metrics == quietly(measure, first, weights).metrics


def test_a_custom_loop(tmp_path):
    def step(weights, batch, key):
        return weights, {
            "loss": nn.losses.categorical_cross_entropy(batch[1], APPLY(weights, batch[0]))
        }

    loop = train.Loop(step, lambda batch, key: MODEL.init(batch[0], key))
    state = quietly(loop.validate(batches(LATER)), batches(FRAME))
    assert state.metrics["validation_loss"] == state.metrics["loss"]
    assert state.weights.columns == {"x": tuple("abcd")}
    again = quietly(loop, batches(FRAME[list("dcba")]), state.weights)
    assert again.metrics["loss"] == state.metrics["loss"]

    firsts = train.Loop(
        lambda total, b, key: (total + rv.sum(b[0][:, 0]), {}), lambda b, key: np.float64(0)
    )
    firsts = firsts.validate(batches(LATER)).checkpoint(tmp_path)
    quietly(firsts, SOURCES["a generator"](FRAME))
    resumed = quietly(firsts, SOURCES["a generator"](LATER), epochs=2, resume=True)
    assert resumed.carry.item() == 2 * FRAME["a"].sum()


def test_a_map_that_makes_other_columns():
    def source(x):
        return batches(x).map(lambda batch, key: (batch[0][:, :2], batch[1]))

    state = quietly(
        LOOP.validate(source(LATER)).validate(source(FRAME), name="same"), source(FRAME)
    )
    assert state.metrics["validation_loss"] == state.metrics["same_loss"]
    assert state.weights.columns == {}


def test_normalize_keeps_its_statistics_with_their_columns(tmp_path):
    shifted = FRAME + np.array([0, 10, 100, 1000])
    layer, turned = nn.Normalize.from_data(shifted), shifted[list("dcba")]
    model = X >> layer
    nn.save(tmp_path / "model", model, model.init(shifted.to_numpy()).without_names())
    for each, weights in (model, model.init(turned)), nn.load(tmp_path / "model"):
        assert np.abs(each.predict(weights, turned).mean(axis=0)).max() < 1e-6

    loop = train.trainer(model >> nn.Dense(1), "mean_squared_error", optim.sgd(0.1))
    assert digest(quietly(loop, batches(turned))) == digest(quietly(loop, batches(shifted)))
    with pytest.raises(rv.Error, match=r"made from the columns 'a', 'b'.* has 'd', 'c'"):
        (X >> nn.Dropout(0.1) >> layer).init(turned)


SHUFFLED = FRAME.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: batches(x),
        lambda x: data.batches((FRAME.to_numpy(), LABELS, x["a"].abs()), 4),
        lambda x: quietly(LOOP, iter([(x, LABELS)])),
        lambda x: nn.Add()(X, nn.Input("z")).init({"x": x, "z": FRAME}),
        lambda x: nn.losses.mean_squared_error(LABELS, x["a"]),
        lambda x: nn.metrics.get("auc")(LABELS > 0, x["a"].abs() / 2),
    ],
    ids=["batches", "sample weights", "a ready batch", "inputs", "a loss", "a metric"],
)
def test_indexes_that_pair_the_rows_otherwise(use):
    with pytest.raises(rv.Error, match="same labels in another order"):
        use(SHUFFLED)
    use(SHUFFLED.reset_index(drop=True))
    use(FRAME.set_axis(range(100, 112)))


def test_a_loss_or_metric_of_two_frames():
    for function in nn.losses.mean_absolute_error, nn.metrics.get("mean_absolute_error"):
        assert function(LATER, FRAME).item() == 0
        assert function(FRAME, FRAME.add_prefix("predicted ")).item() == 0


@pytest.mark.parametrize("loss", ["categorical_cross_entropy", "mean_squared_error"])
@pytest.mark.parametrize("x", [FRAME["a"], pl.Series(FRAME["a"]), FRAME["a"].to_numpy()])
def test_one_feature_as_a_series_is_blamed_and_not_the_labels(loss, x):
    with pytest.raises(rv.Error, match=r"input 'x' has shape \(4,\).*one feature"):
        quietly(train.trainer(MODEL, loss, optim.sgd(0.1)), batches(x))


READERS = {
    "pandas": pd.read_csv,
    "nullable": lambda path: pd.read_csv(path, dtype_backend="numpy_nullable"),
    "pandas on Arrow": lambda path: pd.read_csv(path, dtype_backend="pyarrow"),
    "Polars": pl.read_csv,
}


def with_cell(text):
    return FRAME.astype(object).assign(c=[text, *FRAME["c"][1:]])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("frame", "options", "blamed"),
    [
        (FRAME[list("cadb")], {}, None),
        (FRAME, {"index": True}, None),
        (LATER.assign(when="2024-01-02"), {}, None),
        (
            LATER,
            {"quoting": csv.QUOTE_ALL, "lineterminator": "\r\n", "encoding": "utf-8-sig"},
            None,
        ),
        (with_cell(None), {}, "c"),
        (with_cell("n/a"), {}, "c"),
        (with_cell("1,5"), {}, "c"),
        (FRAME.assign(c=None), {}, "c"),
        (FRAME.rename(columns={"c": " c"}), {}, "c"),
        (FRAME, {"sep": ";"}, "a"),
    ],
)
def test_a_csv_as_people_save_it(tmp_path, weights, reader, frame, options, blamed):
    frame.to_csv(tmp_path / "saved.csv", **{"index": False, **options})
    read = READERS[reader](tmp_path / "saved.csv")
    if blamed is None:
        assert bits(MODEL.predict(weights, read)) == bits(MODEL.predict(weights, FRAME))
    else:
        with pytest.raises(rv.Error, match=f"column '{blamed}'"):
            MODEL.predict(weights, read)


@pytest.mark.parametrize("lengths", [(3, 3, 3, 3), (2, 5, 3, 4)])
def test_examples_that_are_frames_are_matched_by_name(lengths):
    random = np.random.default_rng(0)
    frames = [pd.DataFrame(random.normal(size=(n, 2)), columns=["a", "b"]) for n in lengths]
    swapped, y = [frame[["b", "a"]] for frame in frames], np.arange(4.0)
    model = nn.Input("x") >> nn.GlobalAvgPool() >> nn.Dense(1)
    loop = train.trainer(model, "mean_squared_error", optim.sgd(0.1))
    loop = loop.validate(data.batches((frames, y), 4), name="same")
    loop = loop.validate(data.batches((swapped, y), 4), name="swapped")
    with rv.use_backend("numpy"):
        state = loop.run(data.batches((frames, y), 4), progress=False)
        predictions = [model.predict(state.weights, each) for each in (frames, swapped)]
    assert state.metrics["same_loss"] == state.metrics["swapped_loss"]
    np.testing.assert_array_equal(*predictions)
