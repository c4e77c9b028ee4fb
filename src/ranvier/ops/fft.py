"""Discrete Fourier transforms, as in the array API standard and `numpy.fft`.

A length `n`, or one in `s`, cuts the input short or pads it with zeros. `norm` says which
direction is divided by the length: "backward" (the inverse), "forward", or "ortho" for each by its
square root. Integers and half types are transformed in single precision.
"""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.dtypes import DTypeLike
from ranvier.core.errors import ArgumentError, ShapeError, unknown_name
from ranvier.core.primitives import fourier
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import AxisLike, as_axes, as_ints, placed
from ranvier.ops.manipulation import roll

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
Sizes: TypeAlias = Sequence[int] | None

_OPPOSITE: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def fft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The `n` complex terms of the spectrum along `axis`, from frequency zero up.

    >>> rv.real(rv.fft.fft(rv.ones(4))).tolist()
    [4.0, 0.0, 0.0, 0.0]
    """
    return _along_one("fft", x, n, axis, norm)


def ifft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`.

    >>> rv.real(rv.fft.ifft(rv.asarray([4.0, 0.0, 0.0, 0.0]))).tolist()
    [1.0, 1.0, 1.0, 1.0]
    """
    return _along_one("ifft", x, n, axis, norm)


def rfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The first `n // 2 + 1` terms of a real signal's spectrum, which the others mirror.

    >>> rv.fft.rfft(rv.ones(8)).shape
    (5,)
    """
    return _along_one("rfft", x, n, axis, norm)


def irfft(
    x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `rfft`. Give `n` if it is odd: `m` terms make `2 * (m - 1)` by default.

    >>> rv.fft.irfft(rv.fft.rfft(rv.ones(7)), n=7).shape
    (7,)
    """
    return _along_one("irfft", x, n, axis, norm)


def hfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real spectrum of a Hermitian signal, from its first half. `n` is that of `irfft`.

    >>> rv.fft.hfft(rv.ones(3)).tolist()
    [4.0, 0.0, 0.0, 0.0]
    """
    return irfft(p.conjugate(to_tensor(x)), n=n, axis=axis, norm=_OPPOSITE[_checked(norm)])


def ihfft(
    x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `hfft`.

    >>> rv.real(rv.fft.ihfft(rv.asarray([4.0, 0.0, 0.0, 0.0]))).tolist()
    [1.0, 1.0, 1.0]
    """
    return p.conjugate(rfft(x, n=n, axis=axis, norm=_OPPOSITE[_checked(norm)]))


def fftn(x: TensorLike, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """`fft` along each of `axes`: by default all, or the last `len(s)`.

    A length of -1 in `s` keeps that of the input.

    >>> rv.fft.fftn(rv.ones((2, 3)), s=(4, -1), axes=(0, 1)).shape
    (4, 3)
    """
    return _along_each("fft", x, s, axes, norm)


def ifftn(x: TensorLike, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`.

    >>> rv.real(rv.fft.ifftn(rv.fft.fftn(rv.eye(2)))).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    return _along_each("ifft", x, s, axes, norm)


def rfftn(x: TensorLike, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """`fftn` of a real signal, halved as by `rfft` along the last of `axes`.

    >>> rv.fft.rfftn(rv.ones((4, 4))).shape
    (4, 3)
    """
    return _along_each("rfft", x, s, axes, norm)


def irfftn(
    x: TensorLike, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `rfftn`. `s` is the shape of the result along `axes`.

    >>> rv.fft.irfftn(rv.fft.rfftn(rv.ones((4, 5))), s=(4, 5)).shape
    (4, 5)
    """
    return _along_each("irfft", x, s, axes, norm)


def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """The frequency of each term of an `fft` of `n` samples that lie `d` apart.

    >>> rv.fft.fftfreq(4).tolist()
    [0.0, 0.25, -0.5, -0.25]
    """
    n = whole_number("length", n, least=1)
    return placed(_frequencies(ifftshift(p.count_to(n) - n // 2), n * d, dtype), device)


def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """The frequency of each term of an `rfft` of `n` samples that lie `d` apart.

    >>> rv.fft.rfftfreq(4).tolist()
    [0.0, 0.25, 0.5]
    """
    n = whole_number("length", n, least=1)
    return placed(_frequencies(p.count_to(n // 2 + 1), n * d, dtype), device)


def fftshift(x: TensorLike, /, axes: AxisLike = None) -> Tensor:
    """A spectrum with frequency zero moved to the middle of each of `axes`, by default all.

    >>> rv.fft.fftshift(rv.asarray([0, 1, 2, -2, -1])).tolist()
    [-2, -1, 0, 1, 2]
    """
    return _half_rolled(to_tensor(x), axes, 1)


def ifftshift(x: TensorLike, /, axes: AxisLike = None) -> Tensor:
    """The inverse of `fftshift`.

    >>> rv.fft.ifftshift(rv.asarray([-2, -1, 0, 1, 2])).tolist()
    [0, 1, 2, -2, -1]
    """
    return _half_rolled(to_tensor(x), axes, -1)


def _checked(norm: Norm) -> Norm:
    if norm not in (*_OPPOSITE, None):  # None is NumPy's default.
        raise unknown_name("norm", norm, _OPPOSITE)
    return norm or "backward"


def _along_one(kind: fourier.Kind, x: TensorLike, n: int | None, axis: int, norm: Norm) -> Tensor:
    lengths = None if n is None else [whole_number("length", n, least=1)]
    return _along_each(kind, x, lengths, [whole_number("axis", axis)], norm)


def _along_each(kind: fourier.Kind, x: TensorLike, s: Sizes, axes: Sizes, norm: Norm) -> Tensor:
    """Transform the last of `axes` by `kind`, and the others by its complex counterpart."""
    x = to_full_precision(x)
    plan = _lengths(kind, x, s, axes)
    is_inverse = kind in ("ifft", "irfft")
    last = next(reversed(plan), None)
    if kind != "rfft":
        x = p.cast(x, dtypes.complex_dtype(x.dtype))
    for axis in plan if is_inverse else reversed(plan):
        step = kind if axis == last else "ifft" if is_inverse else "fft"
        x = _resized(x, axis, plan[axis] // 2 + 1 if step == "irfft" else plan[axis])
        x = fourier.fft(x, kind=step, axis=axis, length=plan[axis])
    if _checked(norm) == "backward":
        return x
    count = math.prod(plan.values())
    factor = math.sqrt(count) if norm == "ortho" else count
    return x * (factor if is_inverse else 1 / factor)


def _lengths(kind: fourier.Kind, x: Tensor, s: Sizes, axes: Sizes) -> dict[int, int]:
    """The length of the signal along each axis to transform."""
    given = None if s is None else as_ints("length", s, least=-1)
    chosen = as_axes(range(-len(given), 0) if axes is None and given is not None else axes, x.ndim)
    if given is None:
        lengths = [x.shape[axis] for axis in chosen]
        if kind == "irfft" and lengths:
            lengths[-1] = 2 * (lengths[-1] - 1)
    elif len(given) == len(chosen):
        lengths = [x.shape[a] if n == -1 else n for a, n in zip(chosen, given, strict=True)]
    else:
        raise ArgumentError(f"Give one length for each of the axes {axes}, not s={s}.")
    if min(lengths, default=kind in ("fft", "ifft")) < 1:
        raise ShapeError(
            f"{kind} needs at least one sample along at least one axis, but shape {x.shape} gives "
            f"the lengths {lengths} along the axes {chosen}."
        )
    return dict(zip(chosen, lengths, strict=True))


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    missing = size - x.shape[axis]
    if missing <= 0:
        return p.slice_axis(x, axis, 0, size)
    return p.pad_axis(x, axis, 0, missing)


def _frequencies(cycles: Tensor, duration: float, dtype: DTypeLike | None) -> Tensor:
    dtype = dtypes.as_dtype(dtypes.float32 if dtype is None else dtype)
    dtypes.require("A table of frequencies", dtype, "f")
    return p.cast(p.cast(cycles, dtypes.promote(dtype, dtypes.float32)) / duration, dtype)


def _half_rolled(x: Tensor, axes: AxisLike, direction: int) -> Tensor:
    chosen = as_axes(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen) if chosen else x
