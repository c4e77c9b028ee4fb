"""Every function's values, derivatives and batching, against the table in `cases`."""

import inspect

import numpy as np
import pytest

import ranvier as rv
from tests.ops import cases
from tests.ops.cases import FAMILIES, assert_matches

ROWS = [row for family in FAMILIES.values() for row in family]
SMOOTH = [row for row in ROWS if row.smooth]
STEP = 1e-6


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_values_unjitted(row, backend):
    assert_matches(row, row.ours(*map(rv.asarray, row.args)))


@pytest.mark.parametrize("family", FAMILIES)
def test_values_jitted(family, backend):
    rows = FAMILIES[family]

    def everything(arguments):
        return [row.ours(*args) for row, args in zip(rows, arguments, strict=True)]

    for row, results in zip(rows, rv.jit(everything)([row.args for row in rows]), strict=True):
        assert_matches(row, results)


def moved(args, directions, distance):
    return [a if d is None else a + distance * d for a, d in zip(args, directions, strict=True)]


def weighted(fn, cotangents, xp):
    """The scalar whose gradient is `fn`'s pullback of `cotangents`."""

    def scalar(*args):
        pairs = zip(rv.tree.leaves(fn(*args)), cotangents, strict=True)
        return sum(xp.sum(out * cotangent) for out, cotangent in pairs)

    return scalar


def slope(fn, directions):
    """The derivative of the scalar `fn` along `directions`, by reverse mode."""
    argnums = tuple(i for i, d in enumerate(directions) if d is not None)

    def derivative(*args):
        gradients = rv.grad(fn, argnums)(*args)
        return sum(rv.sum(g * directions[i]) for i, g in zip(argnums, gradients, strict=True))

    return derivative


def difference(fn, args, directions):
    ahead, behind = (float(fn(*moved(args, directions, step))) for step in (STEP, -STEP))
    return (ahead - behind) / (2 * STEP)


@pytest.mark.parametrize("row", SMOOTH, ids=repr)
def test_derivatives_to_second_order(row):
    rng = np.random.default_rng(1)
    cotangents = [rng.normal(size=np.shape(out)) for out in rv.tree.leaves(cases.expected(row))]
    directions = [rng.normal(size=a.shape) if a.dtype == np.float64 else None for a in row.args]
    args = [rv.asarray(a) for a in row.args]
    first = slope(weighted(row.ours, cotangents, rv), directions)
    wanted = difference(weighted(row.oracle, cotangents, np), row.args, directions)
    assert float(first(*args)) == pytest.approx(wanted, rel=1e-6, abs=1e-7)
    wanted = difference(first, args, directions)
    assert float(slope(first, directions)(*args)) == pytest.approx(wanted, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("compiler", ["native", "xla"])
def test_compiled_gradients_of_the_scientific_functions_are_numpys(compiler):
    rows = [row for row in FAMILIES["science"] if row.smooth]

    def gradient(row, args):
        places = tuple(i for i, a in enumerate(args) if a.dtype == np.float64)
        squares = lambda *args: sum(rv.sum(y * y) for y in rv.tree.leaves(row.ours(*args)))  # noqa: E731
        return rv.grad(squares, places)(*args)

    def everything(arguments):
        return list(map(gradient, rows, arguments))

    arguments = [row.args for row in rows]
    found, wanted = (rv.jit(everything, backend=name)(arguments) for name in (compiler, "numpy"))
    for row, ours, theirs in zip(rows, found, wanted, strict=True):
        for x, y in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(x, y, 1e-11, 1e-13, err_msg=row.name)


@pytest.mark.parametrize("row", [row for row in ROWS if row.args], ids=repr)
def test_vmap(row):
    other = row._replace(args=[np.flip(a) if a.dtype == np.float64 else a for a in row.args])
    results = rv.vmap(row.ours)(*map(np.stack, zip(row.args, other.args, strict=True)))
    for i, member in enumerate((row, other)):
        assert_matches(member, [result[i] for result in rv.tree.leaves(results)])


@pytest.mark.parametrize("dtype", [rv.float16, rv.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_half_types_stay_and_round_once(family, dtype):
    compound = ("operators", "astype", "pad-value")
    for row in FAMILIES[family]:
        if not row.smooth or row.name in compound or row.name.count(",") > 1:
            continue
        args = [a.astype(dtype) if a.dtype == np.float64 else a for a in row.args]
        exact = cases.expected(
            row._replace(args=[a.astype(b.dtype) for a, b in zip(args, row.args, strict=True)])
        )
        results = rv.tree.leaves(row.ours(*map(rv.asarray, args)))
        for ours, theirs in zip(results, rv.tree.leaves(exact), strict=True):
            if np.asarray(theirs).dtype == np.float64:
                assert ours.dtype == dtype, row
                eps = rv.finfo(dtype).eps
                values = np.asarray(ours).astype(np.float64)
                np.testing.assert_allclose(values, theirs, eps, 1e-6, err_msg=row.name)


def test_the_table_names_every_function():
    tested_elsewhere = {
        *("empty", "empty_like", "from_dlpack", "heatmap", "nonzero", "__array_namespace_info__"),
        *("can_cast", "finfo", "iinfo", "isdtype", "result_type"),
        *("unique_all", "unique_counts", "unique_inverse", "unique_values"),
    }
    words = {word for row in ROWS for word in row.name.split("-")}
    functions = {name for name in rv.ops.__all__ if inspect.isfunction(getattr(rv, name))}
    assert functions - words == tested_elsewhere
