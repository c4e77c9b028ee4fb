"""Checks of a function's derivatives against finite differences, and of `vmap` against a loop."""

import numpy as np

import ranvier as rv

STEP = 1e-6


def assert_close(found, expected, tolerance=1e-9):
    """Two trees, of any library's arrays, have equal types and close values."""
    found, expected = rv.tree.leaves(found), rv.tree.leaves(expected)
    assert len(found) == len(expected)
    for one, other in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, equal_nan=False)


def check_derivatives(fn, args, rng, order=2):
    """Check both modes, and each of them over the other, by each argument and by all together."""
    places = [place for place, x in enumerate(args) if _is_inexact(x)]
    for chosen in [places, *([[place] for place in places] if len(places) > 1 else [])]:

        def partial(*xs, chosen=chosen):
            given = dict(zip(chosen, xs, strict=True))
            return rv.tree.leaves(fn(*[given.get(place, x) for place, x in enumerate(args)]))

        _check(partial, tuple(args[place] for place in chosen), rng, order)


def check_batching(fn, args, axes):
    """Check `vmap(fn, axes)`, where each axis is 0 or None."""
    args = [rv.asarray(x) for x in args]
    pairs = list(zip(args, axes, strict=True))
    size = len(args[axes.index(0)])
    lanes = [fn(*[x if axis is None else x[i] for x, axis in pairs]) for i in range(size)]
    assert_close(rv.vmap(fn, axes)(*args), rv.tree.map(lambda *xs: np.stack(xs), *lanes))


def _check(fn, args, rng, order):
    direction = tuple(_random_like(x, rng) for x in args)
    results, slopes = rv.jvp(fn, args, direction)
    assert_close(results, fn(*args))
    ahead, behind = (
        fn(*[x + step * dx for x, dx in zip(args, direction, strict=True)])
        for step in (STEP, -STEP)
    )
    for slope, high, low in zip(slopes, ahead, behind, strict=True):
        if _is_inexact(slope):
            assert_close(slope, (high - low) / (2 * STEP), 1e-6)
        else:
            assert not np.any(np.asarray(slope))

    cotangents = [_random_like(x, rng) for x in results]
    pulled = rv.vjp(fn, *args)[1](cotangents)
    assert [x.spec for x in pulled] == [x.spec for x in args]
    np.testing.assert_allclose(_pair(pulled, direction), _pair(cotangents, slopes), 1e-9, 1e-12)

    if order > 1:
        count = len(args)
        moving = [place for place, x in enumerate(results) if _is_inexact(x)]

        def forward(*xs):
            return rv.jvp(fn, xs[:count], xs[count:])[1]

        def reverse(*xs):
            given = dict(zip(moving, xs[count:], strict=True))
            return list(rv.vjp(fn, *xs[:count])[1]([given.get(*c) for c in enumerate(cotangents)]))

        _check(forward, args + direction, rng, order - 1)
        _check(reverse, args + tuple(cotangents[place] for place in moving), rng, order - 1)


def _is_inexact(x):
    return rv.isdtype(x.dtype, ("real floating", "complex floating"))


def _random_like(x, rng):
    if not _is_inexact(x):
        return rv.zeros_like(x)
    values = rng.standard_normal(x.shape)
    if rv.isdtype(x.dtype, "complex floating"):
        values = values + 1j * rng.standard_normal(x.shape)
    return rv.asarray(np.asarray(values, x.dtype))


def _pair(cotangents, tangents):
    """The real part of the sum of products. Nothing is conjugated, as in JAX."""
    pairs = zip(map(np.asarray, cotangents), map(np.asarray, tangents), strict=True)
    return sum(np.sum(c * t).real for c, t in pairs)
