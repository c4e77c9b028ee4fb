"""Keys, and the random bits that come from them."""

import math
from collections.abc import Sequence

import numpy as np

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.dtypes import DTypeLike
from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.core.promotion import broadcast_together
from ranvier.core.spec import Shape, Spec, as_shape
from ranvier.core.tensor import Tensor

KEY = Spec((2,), dtypes.uint32)


def key(seed: TensorLike) -> Tensor:
    """The key for an integer `seed` of up to 64 bits, which may be traced.

    A key is a `uint32[2]` tensor, as JAX's raw keys are. Use each key once: `split` makes more.

    >>> rv.random.key(42).tolist()
    [0, 42]
    """
    return _as_keys(_word("seed", seed))


def split(key: TensorLike, n: int | Sequence[int] = 2) -> Tensor:
    """`n` new keys that are independent of each other, with shape `(n, 2)`.

    >>> first, second = rv.random.split(rv.random.key(0))
    >>> first.tolist()
    [1797259609, 2579123966]
    """
    return _as_keys(_stream(key, as_shape(n)))


def fold_in(key: TensorLike, i: TensorLike) -> Tensor:
    """A new key from `key` and the integer `i`, such as a step count, which may be traced.

    It equals `split(key, n)[i]`, so do not do both to one key. Unlike JAX, it uses all 64 bits.

    >>> rv.random.fold_in(rv.random.key(0), 7).tolist()
    [2716826189, 292468403]
    """
    return _as_keys(p.threefry(packed_key(key), _word("number to fold in", i)))


def bits(
    key: TensorLike, shape: int | Sequence[int] = (), dtype: DTypeLike = dtypes.uint32
) -> Tensor:
    """Unsigned integers in which every bit is random. They equal those of `jax.random.bits`.

    >>> rv.random.bits(rv.random.key(0), (2,)).tolist()
    [4070199207, 4202968722]
    """
    dtype = dtypes.as_dtype(dtype)
    dtypes.require("random.bits", dtype, "u")
    words = _stream(key, as_shape(shape))
    return words if dtype == dtypes.uint64 else p.cast(words ^ (words >> 32), dtype)


def _stream(key: TensorLike, shape: Shape) -> Tensor:
    """The numbers 0, 1, 2 and so on, encrypted under `key`."""
    counter = p.reshape_to(p.count_to(math.prod(shape), dtypes.uint64), shape)
    return p.threefry(*broadcast_together([packed_key(key), counter]))


def packed_key(key: TensorLike) -> Tensor:
    """`key` as the one uint64 that the cipher takes."""
    tensor = to_tensor(key) if isinstance(key, Tensor) or hasattr(key, "__array__") else None
    if tensor is None or tensor.spec is not KEY:
        raise DTypeError(
            f"A random key is a {KEY} tensor, not {key if tensor is None else tensor.spec!r}. "
            "Make one with rv.random.key(seed); for several keys at once, use rv.vmap."
        )
    words = p.cast(tensor, dtypes.uint64)
    return (words[0] << 32) | words[1]


def _as_keys(words: Tensor) -> Tensor:
    column = p.reshape(words, shape=(*words.shape, 1))
    return p.cast(p.concatenate(column >> 32, column, axis=words.ndim), dtypes.uint32)


def _word(name: str, value: TensorLike) -> Tensor:
    """The integer `value` as a uint64 scalar. Negative numbers wrap."""
    if isinstance(value, int | np.integer):
        if not -(2**63) <= int(value) < 2**64:
            raise ArgumentError(f"The {name} {value} does not fit in 64 bits.")
        return to_tensor(int(value) % 2**64, dtypes.uint64)
    tensor = to_tensor(value) if hasattr(value, "dtype") else None
    if tensor is None or tensor.ndim or not dtypes.is_integer(tensor.dtype):
        raise DTypeError(f"The {name} must be one integer, not {value!r}.")
    return p.cast(tensor, dtypes.uint64)
