"""`nn.Features`: every form of one table gives the same bits, or an error that names the column."""

import datetime
import decimal
import hashlib
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.preprocessing import StandardScaler

import ranvier as rv
from ranvier import nn

CSV = """\
age,pay,member,town,note,seen,blank,fixed
30,1500.5,True,Ayr,paid late and in cash,2021-03-01 09:30:00,,7
,2250.25,False,Bath,asked for a refund today,2021-09-14 17:00:00,,7
50,980.0,True,,paid early and by card,,,7
41,,False,Ayr,,2022-06-30 00:00:00,,7
"""
FRAME = pd.read_csv(io.StringIO(CSV), parse_dates=["seen"])
FEATURES = nn.Features.from_frame(FRAME)
ENCODED = FEATURES.encode(FRAME)
PLAIN = pl.read_csv(io.StringIO(CSV), try_parse_dates=True).to_dict(as_series=False)

FORMS = {
    "dates as text": lambda: pd.read_csv(io.StringIO(CSV)),
    "all as text": lambda: pd.read_csv(io.StringIO(CSV), dtype=str, keep_default_na=False),
    "padded text": lambda: pd.read_csv(io.StringIO(CSV), dtype=str).fillna("").map(" {} ".format),
    "nullable": FRAME.convert_dtypes,
    "backed by Arrow": lambda: FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda: FRAME.astype(object),
    "categorical": lambda: FRAME.astype({"town": pd.CategoricalDtype(["Cork", "Bath", "Ayr"])}),
    "seconds": lambda: FRAME.astype({"seen": "datetime64[s]"}),
    "nanoseconds": lambda: FRAME.astype({"seen": "datetime64[ns]"}),
    "Polars": lambda: pl.DataFrame(PLAIN),
    "Polars' text": lambda: pl.read_csv(io.StringIO(CSV), infer_schema=False),
    "Polars' own types": lambda: pl.DataFrame(PLAIN).cast(
        {"town": pl.Categorical, "pay": pl.Decimal(10, 2), "seen": pl.Datetime("ms")}
    ),
    "Arrow": lambda: pa.table(PLAIN),
    "columns": lambda: PLAIN,
    "rows": lambda: FRAME.to_dict("records"),
    "series": lambda: dict(FRAME.items()),
    "decimals": lambda: PLAIN | {"pay": [x and decimal.Decimal(x) for x in PLAIN["pay"]]},
    "words for gaps": lambda: PLAIN | {"age": ["30", "N/A", "5e1", "+41.0"]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_layer_and_the_same_bits(form):
    table = FORMS[form]()
    assert nn.Features.from_frame(table).fields == FEATURES.fields
    assert FEATURES.encode(table).tobytes() == ENCODED.tobytes()


def test_kinds_and_bits_are_the_same_on_every_machine():
    kinds = ["number", "number", "boolean", "category", "text", "date", "empty", "number"]
    assert FEATURES.kinds == dict(zip(FRAME, kinds, strict=True))
    assert hashlib.sha256(ENCODED.astype("<f8").tobytes()).hexdigest()[:16] == "e53d764e692b2314"


@pytest.mark.parametrize("row", range(4))
def test_a_row_alone_is_encoded_as_in_company_whatever_dtypes_its_gaps_give_it(row):
    lines = CSV.splitlines()
    text = f"{lines[0]}\n{lines[row + 1]}\n"
    alone = [pd.read_csv(io.StringIO(text)), pl.read_csv(io.StringIO(text)), FRAME.iloc[row]]
    for table in [*alone, {name: column[row] for name, column in PLAIN.items()}]:
        assert FEATURES.encode(table).tolist() == ENCODED[row : row + 1].tolist()


def test_numbers_are_scaled_as_by_scikit_learn_and_gaps_are_filled_and_flagged():
    x = np.random.default_rng(0).normal(size=(50, 3)) * [1e-9, 1, 1e3] + [0, 5, 1.7e9]
    x[::7, 1] = np.nan
    encoded = nn.Features.from_frame(x).encode(x)[:, 0]
    expected = np.nan_to_num(StandardScaler().fit_transform(x))
    np.testing.assert_allclose(encoded[:, ::2], expected, atol=1e-8)
    assert np.array_equal(encoded[:, 1::2], np.isnan(x))


def test_extreme_and_constant_numbers_stay_finite():
    table = {"huge": [1e300, -1e300], "long": [10**30, 3 * 10**30], "same": [0.1, 0.1]}
    features = nn.Features.from_frame(table)
    np.testing.assert_allclose(features.encode(table)[:, 0], [[1, -1, 0], [-1, 1, 0]])
    assert features.encode({"huge": None, "long": 1e308, "same": 9}).tolist() == [[[0, 1e4, 0]]]


def test_an_instant_is_the_same_in_every_zone_and_a_date_is_its_midnight():
    utc = pd.DataFrame({"at": pd.date_range("1960-01-01", periods=9, freq="1001h", tz="UTC")})
    tokyo = utc.assign(at=utc["at"].dt.tz_convert("Asia/Tokyo"))
    features = nn.Features.from_frame(tokyo)
    arrow = tokyo.convert_dtypes(dtype_backend="pyarrow")
    for table in (utc, tokyo.astype(str), pl.from_pandas(tokyo), pa.table(tokyo), arrow):
        assert np.array_equal(features.encode(table), features.encode(tokyo))
    with pytest.raises(rv.Error, match=r"'at'.*no time zone"):
        features.encode({"at": ["1960-01-01"]})
    days = [datetime.date(2021, 1, 4), "2021/1/4", np.datetime64("2021-01-04"), "2021-01-04T00:00Z"]
    encoded = FEATURES.encode(PLAIN | {"seen": days})[:, 0, 6:14]
    assert (encoded == encoded[0]).all() and encoded.any()


def test_the_phases_of_a_date_come_round_again():
    at = np.datetime64("2020-01-01") + np.arange(0, 9000, 7).astype("m8[h]")
    encoded = nn.Features.from_frame({"at": at}).encode({"at": at})[:, 0]
    assert np.allclose(encoded[0, 1:5], encoded[24, 1:5])  # A week later.
    assert np.allclose(np.hypot(encoded[:, 5], encoded[:, 6]), 1, atol=0.07)


def test_durations_are_seconds():
    spans = pd.DataFrame({"for": pd.to_timedelta([90, 90_000, None], unit="s")})
    features = nn.Features.from_frame(spans)
    for table in (spans.astype(str), pl.from_pandas(spans), {"for": [90, 90_000, None]}):
        assert np.array_equal(features.encode(table), features.encode(spans))


def test_a_category_is_found_however_a_reader_changed_it():
    table = {"zip": ["02134", "10001", "NA"], "id": [2**60, 2**60 + 1, None]}
    features = nn.Features.from_frame(table, kinds={"id": "category"})
    ids = features.encode(table)
    assert len(np.unique(ids)) == 6
    assert np.array_equal(features.encode(pl.DataFrame(table | {"zip": [2134, 10001, None]})), ids)
    assert np.array_equal(features.encode(table | {"zip": [2134.0, 10001.0, np.nan]}), ids)
    with pytest.raises(rv.Error, match=r"'id'.*lost its last digits"):
        features.encode(pd.DataFrame(table))


def test_ids_take_no_room_and_long_texts_keep_their_rarest_words():
    common = " ".join(f"w{n}" for n in range(200))
    table = {"id": [f"u{n}" for n in range(40)], "text": [common] * 38 + [f"{common} rare"] * 2}
    features = nn.Features.from_frame(table)
    encoded = features.encode(table)[:, 0]
    assert not encoded[:, 0].any() and encoded[-1].max() == 201 > encoded[0].max()


REFUSED = {
    "infinite values in the column 'pay'.*position 1": {"pay": [1, np.inf, 2, 3]},
    "infinite values in the column 'age'": {"age": [1, 10**400, 2, 3]},
    "'old' in the column 'age'.*position 2": {"age": [1, 2, "old", 3]},
    "'1,500' in the column 'pay'": {"pay": ["1,500"] * 4},
    "'01/02/2024' in the column 'seen'": {"seen": ["01/02/2024"] * 4},
    "'2021-02-30' in the column 'seen'": {"seen": ["2021-02-30"] * 4},
    "'1700000000' in the column 'seen'": {"seen": [1_700_000_000] * 4},
    "'seen'.*have a time zone": {"seen": ["2021-01-01T00:00+02:00"] * 4},
    "'seen'.*others have none": {"seen": ["2021-01-01T00:00+02:00", "2021-01-01"] * 2},
    "'town'.*a number": {"town": [0, 1, 1, 0]},
    "'town'.*one value": {"town": [["Ayr"]] * 4},
    "bytes in the column 'town'": {"town": [b"Ayr"] * 4},
    "'town' has 1": {"town": ["Ayr"]},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_value_that_cannot_be_read_names_its_column(message):
    with pytest.raises(rv.Error, match=message):
        FEATURES.encode(PLAIN | REFUSED[message])


@pytest.mark.parametrize(
    "values",
    [
        ["1,5", "2,25", "3"],
        ["$1,200.50", "$3.00", "($4.00)"],
        ["12%", "7.5%"],
        ["1.5", "2.25", "#DIV/0!"],
        ["2024-01-31", "2024-02-01", "soon"],
        [*map(str, range(20)), "unknown"],
        ["01/02/2024", "03/04/2024 10:00"],
        ["5 Jan 2024", "March 3, 2024"],
    ],
)
def test_numbers_and_dates_in_a_local_spelling_are_not_taken_for_categories(values):
    with pytest.raises(rv.Error, match=r"column 'c'.*kinds=\{'c': 'category'\}"):
        nn.Features.from_frame({"c": values})
    assert nn.Features.from_frame({"c": values}, kinds={"c": "category"}).kinds["c"] == "category"


MISUSES = {
    "no rows": lambda: nn.Features.from_frame(FRAME[:0]),
    "no columns": lambda: nn.Features.from_frame({}),
    "one column": lambda: nn.Features.from_frame(FRAME["age"]),
    "collect": lambda: nn.Features.from_frame(pl.LazyFrame(PLAIN)),
    "more than one column 'age'": lambda: nn.Features.from_frame(FRAME[["age", "age"]]),
    "'agee'": lambda: nn.Features.from_frame(FRAME, kinds={"agee": "number"}),
    "'words'": lambda: nn.Features.from_frame(FRAME, kinds={"note": "words"}),
    "from_frame": lambda: nn.Features(FRAME),
    "no column 'town'": lambda: FEATURES.encode(FRAME.drop(columns="town")),
    "straight to an Input": lambda: (nn.Input("x") >> nn.Dense(8) >> FEATURES).init(np.eye(8)),
    "cannot take it too": lambda: nn.Add()(x := nn.Input("x"), FEATURES(x)).init(FRAME),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(message):
    with pytest.raises(rv.Error, match=message):
        MISUSES[message]()


def test_a_saved_model_takes_raw_frames_and_gives_unseen_values_zeros(tmp_path):
    model = nn.Input("age", (None, 8)) >> FEATURES
    weights = model.init(FRAME)
    expected = model.predict(weights, FRAME)
    kernel = np.asarray(weights.params["features_0"]["kernel"])
    ids = ENCODED[0, 0, -33:].astype(int)
    np.testing.assert_allclose(expected[0, -16:-8], kernel[ids[0]])
    np.testing.assert_allclose(expected[0, -8:], kernel[ids[1:6]].sum(0) / 5**0.5, atol=1e-7)

    nn.save(tmp_path / "model", model, weights)
    later = FRAME[FRAME.columns[::-1]].assign(other=[[1], {}, None, b""])
    for copy, own in (nn.load(tmp_path / "model"), pickle.loads(pickle.dumps((model, weights)))):
        assert copy == model
        for table in (later, PLAIN, {"age": PLAIN}, FRAME.to_numpy(), ENCODED):
            assert np.array_equal(copy.predict(own, table), expected)
    unseen = model.predict(weights, FRAME.assign(town="Cork", note="never heard before"))
    assert not unseen[:, -16:].any() and np.array_equal(unseen[:, :-16], expected[:, :-16])


def test_a_raw_matrix_is_never_taken_for_an_encoded_one():
    x = np.array([[1.0, 10.0], [3.0, 30.0]])
    model = nn.Input("x") >> nn.Features.from_frame(x)
    weights = model.init(rv.Spec((1, 2), "float32"))
    for given in (x, x, rv.asarray(x), x.tolist()):
        assert model.predict(weights, given).tolist() == [[-1, -1], [1, 1]]
    with pytest.raises(rv.Error, match=r"features\.encode"):
        rv.jit(model.build()[1])(weights, x)


def test_a_matrix_goes_by_position_even_where_the_names_are_numbers():
    x = np.array([[1.0, 10.0], [3.0, 50.0]])
    for table in (x, pd.DataFrame(x, columns=[1, 0])):
        features = nn.Features.from_frame(table)
        assert features.encode(x).tolist() == [[[-1, -1]], [[1, 1]]]
        with pytest.raises(rv.Error, match="3 columns with no names"):
            features.encode(x[:, [0, 0, 1]])


def test_every_backend_embeds_and_differentiates_alike(backend):
    model = nn.Input("x") >> FEATURES
    apply, weights = model.build()[1], model.init(FRAME)

    def total(params):
        return rv.sum(apply(weights.merge(params=params), ENCODED) ** 2) / 2

    kernel, ids = np.asarray(weights.params["features_0"]["kernel"]), ENCODED[:, 0, -33:]
    bags = [(part[..., None] == np.arange(len(kernel))).sum(1) for part in np.hsplit(ids, [1])]
    bags = np.concatenate(bags) * (np.arange(len(kernel)) > 0)
    bags = bags / np.sqrt(np.maximum(bags.sum(1, keepdims=True), 1))
    vectors = model.predict(weights, FRAME)[:, -16:]
    np.testing.assert_allclose(np.vstack(np.hsplit(vectors, 2)), bags @ kernel, atol=1e-7)
    slopes = rv.jit(rv.grad(total))(weights.params)["features_0"]["kernel"]
    np.testing.assert_allclose(slopes, bags.T @ bags @ kernel, atol=1e-7)


def test_ids_survive_weights_of_half_precision():
    table = {"c": [f"k{n}" for n in range(600)] * 2}
    features = nn.Features.from_frame(table, width=2)
    model = nn.Input("x") >> features
    weights = model.init(table, dtype="bfloat16")
    rows = np.asarray(weights.params["features_0"]["kernel"])[features.encode(table).astype(int)]
    assert np.array_equal(model.predict(weights, table), rows[:, 0, 0])


IDS = "id user_id userId UserID userid PassengerId ID_client zip ZIPCode zip5 store_code SKU"
COUNTS = "age year paid valid grid lines_of_code n_id id_count code_length floor_number zipper 0 %"


@pytest.mark.parametrize("values", [[94110, 7], [94110.0, np.nan], ["94110", "7"]], ids=str)
def test_the_name_tells_ids_and_codes_from_counts(values):
    ids = [*IDS.split(), "Account No.", "Unnamed: 0"]
    kinds = nn.Features.from_frame(dict.fromkeys([*ids, *COUNTS.split()], values)).kinds
    assert kinds == dict.fromkeys(ids, "category") | dict.fromkeys(COUNTS.split(), "number")


def test_fractions_are_no_ids_and_kinds_has_the_last_word():
    table = {"id": [1.5, 2], "code": [1, 2], "ward": [1, 2]}
    kinds = nn.Features.from_frame(table, kinds={"code": "number", "ward": "category"}).kinds
    assert kinds == {"id": "number", "code": "number", "ward": "category"}


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_a_saved_index_does_not_give_away_the_order_of_the_rows(read):
    frame = read(io.StringIO(pd.DataFrame({"same": [1] * 40}).to_csv()))
    assert not nn.Features.from_frame(frame).encode(frame).any()
