"""Masks: booleans over the leading axes of a tensor, which are true where they keep."""

from ranvier import ops
from ranvier.core import dtypes, primitives
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.tensor import Tensor

_NOT_A_MASK = (
    "A mask is true or 1 where it keeps, and false or 0 where it drops, but this one holds other "
    "values. For an additive mask, such as [0, 0, -inf], give mask == 0. To add numbers to "
    "attention's scores, use the bias= of nn.functional.attention."
)
_ALL_ZEROS = (
    "This mask of floats is all zeros, which would hide every key. If it is additive, give "
    "mask == 0. If nothing is to be seen, give booleans."
)
_LENGTHS = (
    "This mask has one integer for each example, and some are above 1. If they are lengths, give "
    "np.arange(steps) < lengths[:, None]. To drop whole examples, give booleans."
)
_STEPS_NOT_FIRST = (
    "Each sequence's own steps must come first, but this mask has a false before a true. Put the "
    "padding after each sequence."
)


def as_mask(mask: Tensor) -> Tensor:
    """Booleans, from booleans, from floats that are 0 or 1, or from integers where 0 drops.

    Other values are an error when the code runs: an additive mask would keep what it means to drop.
    """
    if isinstance(mask, tuple | dict):
        raise DTypeError(f"A mask is one tensor, not a {type(mask).__name__}.")
    mask = ops.asarray(mask)
    if mask.dtype == dtypes.bool_:
        return mask
    if mask.ndim == 1 and dtypes.is_integer(mask.dtype):
        mask = primitives.provided(ops.all(mask <= 1), mask, _LENGTHS)
    is_valid = mask >= 0 if dtypes.is_integer(mask.dtype) else (mask == 0) | (mask == 1)
    return primitives.provided(ops.all(is_valid), mask, _NOT_A_MASK) != 0


def as_attention_mask(mask: Tensor) -> Tensor:
    """As `as_mask`, but floats must keep something: all zeros may be an additive mask."""
    kept = as_mask(mask)
    if not kept.size or not dtypes.is_floating(ops.asarray(mask).dtype):
        return kept
    return primitives.provided(ops.any(kept), kept, _ALL_ZEROS)


def with_steps_first(mask: Tensor) -> Tensor:
    """A `(batch, steps)` mask, or an error unless all its padding is at the end of its rows."""
    lengths = ops.count_nonzero(mask, axis=1, keepdims=True)
    is_valid = mask == (ops.arange(mask.shape[1], dtype=dtypes.int64) < lengths)
    return primitives.provided(ops.all(is_valid), mask, _STEPS_NOT_FIRST)


def step_mask(mask: Tensor, x: Tensor, axes: int) -> Tensor:
    """A mask over up to `axes` leading axes of `x`, spread over them all and given its rank."""
    mask, leading = as_mask(mask), x.shape[:axes]
    if mask.shape != (*leading, 1) and (not mask.ndim or mask.shape != leading[: mask.ndim]):
        raise ShapeError(
            f"An input of shape {x.shape} takes a mask of shape {leading}, not {mask.shape}."
        )
    return ops.broadcast_to(with_rank(mask, x.ndim), leading + (1,) * (x.ndim - axes))


def position_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """The `(batch, *space)` mask of `x`, or None if `mask` drops nothing but whole examples."""
    if mask is None or mask.ndim == 1:
        return None
    return ops.reshape(step_mask(mask, x, x.ndim - 1), x.shape[:-1])


def example_mask(mask: Tensor | None) -> Tensor | None:
    """What is left of a mask when space is gone: itself if it drops whole examples, else None."""
    return mask if mask is not None and mask.ndim == 1 else None


def with_rank(mask: Tensor, rank: int) -> Tensor:
    """`mask` with axes of size one at its end, so that it broadcasts against `rank` axes."""
    return ops.reshape(mask, mask.shape + (1,) * (rank - mask.ndim))


def any_in_row(flags: Tensor) -> Tensor:
    """For each example, whether any of its flags is true."""
    return ops.any(flags, axis=tuple(range(1, flags.ndim)))


def both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The mask that keeps what two masks keep. None keeps everything."""
    if a is None or b is None or a is b:
        return b if a is None else a
    rank = max(a.ndim, b.ndim)
    return with_rank(a, rank) & with_rank(b, rank)


def cleared(x: Tensor, mask: Tensor) -> Tensor:
    """`x` with zeros under the mask. A product with the mask would let NaN through."""
    return ops.where(with_rank(mask, x.ndim), x, ops.zeros((), dtype=x.dtype))


def each_provided(is_valid: Tensor, examples: Tensor | None, x: Tensor, message: str) -> Tensor:
    """`x`, or an error unless each row `is_valid`. `{}` in `message` is the first bad example."""
    if not is_valid.size:
        return x
    numbers = ops.arange(is_valid.size, dtype=dtypes.int64) if examples is None else examples
    first = ops.min(ops.where(is_valid, ops.max(numbers) + 1, numbers))
    before, _, after = message.partition("{}")
    what = "{}".join(part.replace("{", "{{").replace("}", "}}") for part in (before, after))
    # A check reports the number that it refuses, but lets 0 pass, which so needs one of its own.
    stray = ops.where(ops.all(is_valid), 0, first)
    zero = primitives.check_index(stray, size=1, wrap=False, what=what)
    return primitives.provided(first != zero, x, f"{before}0{after}")


def extent(mask: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """For each example, its first kept index along `axis`, and the length up to its last."""
    size = mask.shape[axis]
    if not mask.size:
        return (ops.zeros(mask.shape[:1], dtype=dtypes.int64),) * 2
    others = tuple(other for other in range(1, mask.ndim) if other != axis)
    kept, places = ops.any(mask, axis=others), ops.arange(size, dtype=dtypes.int64)
    stop = ops.max(ops.where(kept, places + 1, 0), axis=1)
    first = ops.minimum(ops.min(ops.where(kept, places, size), axis=1), stop)
    return first, stop - first


def span_mask(first: Tensor, length: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """The mask of `shape` that keeps, of each example, `length` places from `first` on `axis`."""
    places = ops.arange(shape[axis], dtype=dtypes.int64) - first[:, None]
    kept = (places >= 0) & (places < length[:, None])
    sizes = [size if each in (0, axis) else 1 for each, size in enumerate(shape)]
    return ops.broadcast_to(ops.reshape(kept, tuple(sizes)), shape)
