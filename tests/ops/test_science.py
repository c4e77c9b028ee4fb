"""Special functions, statistics and tables at their edges. `cases` has the ordinary arguments."""

import sys
import warnings
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import ranvier as rv

INF, NAN = np.inf, np.nan
EDGES = np.array(
    [0, -0.0, 1, 2, -1, -2, -0.5, 0.5, 1.5, 9.5, 10, 1e-30, -1e-30, 1e30, -1e30, INF, -INF, NAN]
)
SPECIAL = {"lgamma": special.gammaln, "digamma": special.digamma, "logit": special.logit}


@pytest.fixture(autouse=True)
def _quiet_oracles():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="numpy|scipy|tests")
        yield


def test_special_functions_at_poles_roots_and_infinities(backend):
    def everything(x):
        return [getattr(rv, name)(x) for name in SPECIAL] + [rv.xlogy(x[:, None], x), rv.angle(x)]

    wanted = [oracle(EDGES) for oracle in SPECIAL.values()]
    wanted[0][EDGES == -INF] = INF  # As in C and JAX. SciPy has -inf.
    wanted += [special.xlogy(EDGES[:, None], EDGES), np.angle(EDGES)]
    for ours, theirs in zip(rv.jit(everything)(EDGES), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-14)


def test_the_derivatives_of_special_functions_at_their_joins():
    x = np.array(
        [1e-30, 0.25, 0.5, 1, 1.5, 2, 2.5, 9, 9.5, 10, 1e30, 1e200, -0.5, -1.5, -1e-9, NAN]
    )
    slope = lambda fn, x: rv.grad(lambda x: fn(x).sum())(x)  # noqa: E731
    np.testing.assert_allclose(slope(rv.lgamma, x), special.digamma(x), 1e-12)
    np.testing.assert_allclose(slope(rv.digamma, x), special.polygamma(1, x), 1e-12)
    assert slope(rv.lgamma, np.array([INF])).item() == INF
    p = np.array([0, 1e-30, 0.25, 0.5, 1])
    np.testing.assert_allclose(slope(rv.logit, p), 1 / (p * (1 - p)), 1e-14)
    by_x, by_y = rv.grad(lambda x, y: rv.xlogy(x, y).sum(), (0, 1))(np.zeros(2), np.array([0, 2.0]))
    np.testing.assert_allclose([by_x, by_y], [[0, np.log(2)], [0, 0]])


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_take_integers_but_no_complex_numbers(name):
    function = getattr(rv, name)
    np.testing.assert_allclose(
        function([1, 7]), SPECIAL[name](np.float32([1, 7])), 1e-6, strict=True
    )
    assert function(rv.zeros((0, 2))).shape == (0, 2)
    with pytest.raises(rv.Error, match=name):
        function(1j)


def test_counts_of_bits_in_every_width(backend):
    arrays = [
        np.array([0, 1, 5, 77, info.max // 3, info.max, info.min, info.min // 5], info.dtype)
        for info in (np.iinfo(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
    ]
    counted = rv.jit(lambda xs: [(rv.bitwise_count(x), rv.count_leading_zeros(x)) for x in xs])
    for x, (ones, zeros) in zip(arrays, counted(arrays), strict=True):
        np.testing.assert_array_equal(ones, np.bitwise_count(x), strict=True)
        lengths = [int(n).bit_length() for n in x.view(f"u{x.itemsize}")]
        assert zeros.tolist() == [8 * x.itemsize - length for length in lengths]


@pytest.mark.parametrize("method", rv.ops.ranks._PLACES)
def test_every_method_of_quantile(method):
    q = np.concatenate([np.arange(17) / 16, [0.1, 0.33, 0.99]])
    for size in (1, 4, 5, 8):
        x = np.random.default_rng(size).normal(size=size)
        wanted = np.quantile(x, q, method=method)
        np.testing.assert_allclose(rv.quantile(x, q, method=method), wanted, 1e-13)


def test_statistics_of_gaps_and_infinities(backend):
    x = np.array([[NAN, 1, NAN, 1, NAN], [2, -INF, 2, 7, 7], [NAN] * 5, [1e308, -1e308, 0, 0, INF]])

    @rv.jit
    def ours(x):
        means = rv.nansum(x, 1), rv.nanmean(x, 1), rv.nanmean(x[:0], 0), rv.average(x[:0], 0)
        return *means, *rv.mode(x, 1), *rv.mode(x[:0]), rv.quantile(x, [0, 0.1, 0.75], 1)

    wanted = [np.nansum(x, 1), np.nanmean(x, 1), [NAN] * 5, [NAN] * 5, *stats.mode(x, 1)]
    wanted += [[NAN] * 5, [0] * 5]
    wanted += [[[NAN, -INF, NAN, -1e308], [NAN, -INF, NAN, -6e307], [NAN, 7, NAN, 1e308]]]
    for found, theirs in zip(ours(x), wanted, strict=True):
        np.testing.assert_allclose(found, theirs, 1e-15)
    slopes = rv.grad(lambda x: rv.nansum(rv.nanmean(x, 1)))(x[[0, 2]])
    assert slopes.tolist() == [[0, 0.5, 0, 0.5, 0], [0] * 5]


@pytest.mark.parametrize(
    ("xp", "fp"),
    [
        ([0, 1, 1, 2, 2], [1, 2, 5, 6, 9]),
        ([1], [3]),
        ([0, 1, 2], [INF, INF, 1]),
        ([0, 1, 2], [1, NAN, 2]),
        ([0, 2], [1j, 2]),
    ],
)
def test_interp_at_knots_jumps_and_ends(xp, fp):
    x, xp, fp = np.array([-INF, -1, 0, 0.5, 1, 1.5, 2, 3, INF]), np.array(xp), np.array(fp) * 1.0
    np.testing.assert_allclose(rv.interp(x, xp, fp, -7, 7), np.interp(x, xp, fp, -7, 7))
    assert np.isnan(rv.interp(NAN, xp, fp))


def test_interp_has_jaxs_gradient_at_knots_and_keeps_large_integers_apart():
    args = np.float32([-1, 0, 1, 2.5, 3, 4]), np.float32([0, 1, 3]), np.float32([1, 4, 2])
    ours = rv.grad(lambda *args: rv.interp(*args).sum(), (0, 1, 2))(*args)
    theirs = jax.jit(jax.grad(lambda *args: jax.numpy.interp(*args).sum(), (0, 1, 2)))(*args)
    np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), 1e-6)
    assert rv.interp(1_700_000_001, [1_700_000_000, 1_700_000_004], [0, 8]).item() == 2


def test_interp_rounds_pythons_numbers_only_to_meet_knots_that_were_rounded():
    for knots in (np.array([1_700_000_000, 1_700_000_004]), [1.7e9, 1.7e9 + 4]):
        assert rv.interp(1_700_000_001.5, knots, [0, 8]).item() == 3
    assert rv.interp(0.1, np.float32([0.1, 1]), [2, 3], left=-1).item() == 2
    assert rv.interp(np.float32(0.1), [0, 0.1], [2, 3], right=-1).item() == 3


def test_a_float32_quantile_picks_the_element_that_its_decimal_does(backend):
    x, q = np.arange(11.0), np.arange(11) / 10

    @rv.jit
    def picked(q):
        return [rv.quantile(x, q, method=method) for method in ("lower", "higher")]

    np.testing.assert_array_equal(picked(np.float32(q)), [x, x])


def test_bincount_finds_its_length():
    assert rv.bincount(np.uint8([255, 255])).tolist() == [0] * 255 + [2]
    assert rv.bincount([]).shape == (0,) and rv.bincount([], minlength=2).tolist() == [0, 0]
    assert rv.bincount([True, True], np.uint8([200, 200])).tolist() == [0, 400]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: rv.bincount([1, -1]), "element -1"),
        (lambda: rv.bincount([3], length=3), "element 3"),
        (lambda: rv.jit(rv.bincount)(rv.arange(2)), "length="),
        (lambda: rv.bincount([[1]]), "vector"),
        (lambda: rv.bincount([0.5]), "float32"),
        (lambda: rv.quantile([1, 2], 50), "percentages"),
        (lambda: rv.quantile([1, 2], NAN), "between 0 and 1"),
        (lambda: rv.quantile([], 0.5), "empty axis"),
        (lambda: rv.quantile([1], 0.5, method="mean"), "linear"),
        (lambda: rv.interp(0, [2, 1], [0, 0]), "must not decrease"),
        (lambda: rv.interp(0, [], []), "at least 1"),
        (lambda: rv.interp(0, [1], [1], period=0), "period"),
        (lambda: rv.average(rv.ones((2, 3)), weights=[1, 2, 3]), "name the axis"),
        (lambda: rv.diag(rv.ones((2, 2, 2))), "vmap"),
        (lambda: rv.bitwise_count(1.0), "bitwise_count"),
        (lambda: rv.tree.ravel([1.0])[1](rv.ones(2)), r"shape \(1,\)"),
        (lambda: rv.tree.ravel({"a": "text"}), r"tree\['a'\]"),
        (lambda: rv.jit(lambda x: rv.heatmap(x))(1.0), "heat map"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(rv.Error, match=message):
        mistake()


def test_ravel_is_jaxs_and_has_a_gradient(backend):
    tree = {"b": [np.float16([1, 2]), np.zeros((0, 3), np.float32)], "a": np.int32([[3], [4]])}
    (flat, unravel), theirs = rv.tree.ravel(tree), ravel_pytree(tree)[0]
    np.testing.assert_array_equal(flat, theirs, strict=True)
    same = lambda a, b: np.testing.assert_array_equal(a, b, strict=True)  # noqa: E731
    rv.tree.map(same, rv.jit(unravel)(flat), tree)
    assert rv.grad(lambda v: (unravel(v)["b"][0] ** 2).sum())(flat).tolist() == [0, 0, 2, 4]
    nothing, unravel = rv.tree.ravel({"a": None})
    assert nothing.shape == (0,) and unravel(nothing) == {"a": None}


def test_a_heat_map_fits_its_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "22")
    lines = str(rv.heatmap(np.linspace(-1, 1, 1000) * 1e308)).splitlines()
    assert lines == ["float64[1000] from -1e+308 to 1e+308", "|  ..::--==++**##%%@@|"]
    stack = str(rv.heatmap(rv.ones((20, 1, 1), rv.bfloat16))).splitlines()
    assert "first 16 of 20" in stack[0] and stack[-2:] == ["[15]", "|  |"]
    assert str(rv.heatmap(rv.zeros((3, 0)))) == "float32[3,0]"


def test_a_heat_map_has_colours_where_they_show(monkeypatch):
    picture = rv.heatmap([[0, 1, INF]])
    cells = ElementTree.fromstring(picture._repr_html_().replace("<br>", "")).iter("path")
    assert [cell.get("fill") for cell in cells] == ["#000000", "#ffffff", "#ff0000"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert str(picture).endswith("\x1b[48;5;232m  \x1b[48;5;255m  \x1b[48;5;196m  \x1b[0m")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in str(picture)
