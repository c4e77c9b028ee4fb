"""The cast of a model's inputs changes no id, and comes after a mean is taken off."""

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

import ranvier as rv
from ranvier import data, nn, optim, train

pytestmark = pytest.mark.usefixtures("on_numpy")

X = nn.Input("x")
IDS = [30_000_001, 30_000_003]
FRAME = pd.DataFrame({"id": IDS, "price": [0.5, 1.5]})
TIMES = 1_700_000_000 + np.arange(600)[:, None]


def first_as_id(x):
    return rv.astype(x[:, 0], rv.int64)


def in_a_while_loop(x):
    zeros = rv.zeros(len(x), dtype=rv.int64)
    return rv.while_loop(lambda ids: ids[0] == 0, lambda _: first_as_id(x), zeros)


def in_a_scan(x):
    return rv.scan(lambda carry, row: (carry, first_as_id(row[None])[0]), 0, x)[1]


def carried(x):
    """Each row is cast a step after it was read."""
    rows = rv.concat([x, x[:1]])
    return rv.scan(lambda last, row: (row, first_as_id(last[None])[0]), x[0] * 0, rows)[1][1:]


def written_in_a_loop(x):
    def copy_row(state):
        place, rows = state
        return place + 1, rows.at[place].set(x[place])

    start = rv.asarray(0), rv.zeros_like(x)
    return first_as_id(rv.while_loop(lambda state: state[0] < len(x), copy_row, start)[1])


def through_many_loops(x):
    for _ in range(6):
        x = rv.scan(lambda carry, row: (carry, row + 1), 0, x - 1)[1]
    return first_as_id(x)


def with_vjp(fn):
    custom = rv.custom_vjp(fn)
    custom.defvjp(lambda x: (custom(x), None), lambda _, cotangent: (None,))
    return custom


def with_jvp(fn):
    custom = rv.custom_jvp(fn)
    custom.defjvps(None)
    return custom


NESTED = {
    "custom_vjp": with_vjp(first_as_id),
    "custom_jvp": with_jvp(first_as_id),
    "from custom_vjp": lambda x: first_as_id(with_vjp(lambda x: x[:, :1])(x)),
    "from custom_jvp": lambda x: first_as_id(with_jvp(lambda x: x[:, :1])(x)),
    "from cond": lambda x: first_as_id(rv.cond(x[0, 1] > 0, lambda x: x, lambda x: -x, x)),
    "from remat": lambda x: first_as_id(rv.remat(lambda x: x[:, :1])(x)),
    "from scan": through_many_loops,
    "last carry": lambda x: first_as_id(rv.scan(lambda c, _: (c + 1, None), x - 2, x)[0]),
    "carried": carried,
    "written in a loop": written_in_a_loop,
    "donated": lambda x: rv.jit(first_as_id, donate=0)(x + 0),
    "jit": rv.jit(first_as_id),
    "after jit": lambda x: first_as_id(rv.jit(lambda x: x[:, :1])(x)),
    "cond": lambda x: rv.cond(x[0, 1] > 0, first_as_id, lambda x: -first_as_id(x), x),
    "remat": rv.remat(first_as_id),
    "scan": in_a_scan,
    "while in jit": rv.jit(in_a_while_loop),
    "scan in cond": lambda x: rv.cond(x[0, 1] < 0, first_as_id, in_a_scan, x),
}


@pytest.mark.parametrize("name", NESTED)
def test_ids_are_followed_into_nested_graphs(name):
    model = X >> nn.Lambda(NESTED[name])
    assert model.predict(model.init(FRAME), FRAME).tolist() == IDS
    assert model.build()[1](model.init(FRAME), FRAME).tolist() == IDS


@pytest.mark.parametrize("cast_inside", [False, True])
def test_integers_that_a_loop_turns_into_floats(cast_inside):
    def step(carry, row):
        floats = rv.astype(row, rv.float32)
        return carry, rv.astype(floats, rv.int64) if cast_inside else floats

    model = X >> nn.Lambda(lambda x: first_as_id(rv.scan(step, 0, x)[1]))
    assert predicted(model, np.array(IDS)[:, None]).tolist() == IDS


def test_a_loop_that_ids_pass_through_prints_once(capsys):
    def step(carry, row):
        rv.debug.print("step")
        return carry, row

    model = X >> nn.Lambda(lambda x: first_as_id(rv.scan(step, 0, x)[1]))
    assert predicted(model, FRAME).tolist() == IDS
    assert capsys.readouterr().out.count("step") == len(IDS)


def test_a_loop_that_casts_ids_trains(backend):
    class Recurrent(nn.Layer):
        def apply(self, scope, x):
            table = scope.param("table", (5,), nn.initializers.ones)

            def step(total, row):
                return total + row[1] * table[rv.astype(row[0], rv.int64) % 5], None

            return rv.scan(step, x[0, 1] * 0, x)[0]

    init, apply = (X >> Recurrent()).build()
    weights, x = init(FRAME), FRAME.to_numpy()
    grads = rv.jit(rv.grad(lambda params: apply(weights.merge(params=params), x)))(weights.params)
    assert rv.tree.leaves(grads)[0].tolist() == [0, 0.5, 0, 1.5, 0]


def place_of(x):
    return rv.astype(x[:, 0], rv.int64) % 5


def look_up_by_vjp():
    custom = rv.custom_vjp(lambda table, x: table[place_of(x)])
    custom.defvjp(
        lambda table, x: (custom(table, x), x),
        lambda x, cotangent: (rv.zeros(5).at[place_of(x)].add(2 * cotangent), None),
    )
    return custom


def look_up_by_jvp():
    custom = rv.custom_jvp(lambda table, x: table[place_of(x)])
    custom.defjvps(lambda tangent, _, table, x: 2 * tangent[place_of(x)], None)
    return custom


@pytest.mark.parametrize("make", [look_up_by_vjp, look_up_by_jvp])
def test_a_derivative_of_ones_own_gets_the_same_ids(make):
    class LookUp(nn.Layer):
        def apply(self, scope, x):
            return rv.sum(make()(scope.param("table", (5,), nn.initializers.ones), x) * x[:, 1])

    init, apply = (X >> LookUp()).build()
    weights, x = init(FRAME), FRAME.to_numpy()
    grad = rv.grad(lambda params: apply(weights.merge(params=params), x))
    for run in (grad, rv.jit(grad)):
        assert rv.tree.leaves(run(weights.params))[0].tolist() == [0, 1, 0, 3, 0]


def test_a_derivative_of_ones_own_holds_before_normalize():
    reverse = rv.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    times = 1.7e9 + np.array([[0.0], [2.0]])
    model = X >> nn.Lambda(reverse) >> nn.Normalize.from_data(times)
    weights, apply = model.init(times), model.build()[1]
    np.testing.assert_allclose(model.predict(weights, times), [[-1], [1]], rtol=1e-5)
    slopes = rv.grad(lambda x: rv.sum(apply(weights, x)))(rv.asarray(times, dtype=rv.float64))
    np.testing.assert_allclose(slopes, [[-1], [-1]], rtol=1e-5)


def predicted(model, x):
    return model.predict(model.init(x), x)


def test_ids_beside_a_float_column(backend):
    model = X >> nn.Lambda(first_as_id)
    assert predicted(model, FRAME).tolist() == IDS
    assert model.build()[1](model.init(FRAME), FRAME).tolist() == IDS


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (nn.Lambda(lambda x: x[:, :1]) >> nn.Dropout(0.5) >> nn.Lambda(first_as_id), IDS),
        (nn.Lambda(lambda x: first_as_id(rv.round(x))), IDS),
        (nn.Lambda(lambda x: first_as_id(x % 10)), [1, 3]),
        (nn.Lambda(lambda x: first_as_id(x // 2)), [15_000_000, 15_000_001]),
        (nn.Lambda(lambda x: first_as_id(x - 30_000_000)), [1, 3]),
        (nn.Lambda(lambda x: first_as_id(rv.flip(x, axis=1)[:, [1]])), IDS),
    ],
)
def test_ids_that_are_moved_or_reckoned_with_first(layers, expected):
    assert predicted(X >> layers, FRAME).tolist() == expected


def test_ids_under_mixed_precision_and_half_weights():
    model, x = X >> nn.Lambda(first_as_id), np.float32([[257, 0.5], [4099, 1]])
    assert predicted(model.mixed_precision("bfloat16"), x).tolist() == [257, 4099]
    assert model.predict(model.init(x, dtype="float16"), x).tolist() == [257, 4099]


def test_ids_that_a_layer_joins_to_floats():
    model = nn.Concatenate()(nn.Input("ids"), X) >> nn.Lambda(first_as_id)
    assert predicted(model, {"ids": FRAME[["id"]], "x": FRAME[["price"]]}).tolist() == IDS


def test_a_fraction_becomes_the_integer_that_its_narrow_form_gives():
    assert predicted(X >> nn.Lambda(first_as_id), np.array([[3 - 1e-12], [2.5]])).tolist() == [3, 2]


@pytest.mark.parametrize(
    "batches",
    [
        data.batches((FRAME, np.ones(2)), 2),
        data.batches(([[id_, 0.5] for id_ in IDS], np.ones(2)), 2),
        [([[id_, 0.5] for id_ in IDS], np.ones(2))],
    ],
    ids=["a frame", "a list of rows", "a batch of lists"],
)
def test_training_moves_the_rows_of_those_ids(batches):
    model = X >> nn.Lambda(lambda x: first_as_id(x) % 5) >> nn.Embedding(5, 1)
    state = train.trainer(model, "mean_squared_error", optim.sgd(1.0)).run(batches, progress=False)
    before, after = (w.params["embedding_0"]["kernel"] for w in (model.init(FRAME), state.weights))
    assert np.flatnonzero(before != after).tolist() == [1, 3]


@pytest.mark.parametrize("times", [TIMES, TIMES + 0.25, pd.DataFrame(TIMES, columns=["at"])])
def test_the_mean_of_unix_times_comes_off_first(backend, times):
    found = predicted(X >> nn.Normalize.from_data(times), times)
    assert (len(np.unique(found)), found.dtype) == (600, np.float32)
    np.testing.assert_allclose(found, StandardScaler().fit_transform(times), atol=1e-6)


def test_times_that_are_cut_from_a_wider_input_or_have_given_statistics():
    wide = np.hstack([np.ones((600, 1)), TIMES])
    model = X >> nn.Lambda(lambda x: x[:, 1:]) >> nn.Normalize(1_700_000_000, 1)
    assert predicted(model, wide).ravel().tolist() == list(range(600))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ([0.3, 0.1 + 0.2] * 5, 0.31),
        ([1e9, np.nextafter(1e9, 2e9)] * 5, 1e9 + 1),
        ([sum([0.01] * 100), 1.0] * 5, 2.0),
        ([1e-20, 3e-20] * 5, 4e-20),
    ],
)
def test_a_column_that_varies_only_by_rounding_is_constant(column, value):
    rows, x = np.array(column)[:, None], np.array([[value]])
    expected = StandardScaler().fit(rows).transform(x)
    np.testing.assert_allclose(predicted(X >> nn.Normalize.from_data(rows), x), expected, 1e-6)


def test_a_float32_column_that_varies_by_one_step_is_constant():
    rows = np.float32([[0.3], [np.nextafter(np.float32(0.3), 1)]])
    found = predicted(X >> nn.Normalize.from_data(rows), np.float32([[0.31]]))
    assert found.item() == pytest.approx(0.01, rel=1e-4)
