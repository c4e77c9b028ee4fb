"""Sequences at the edges of the file: padded on the way in, and cut on the way out."""

from collections.abc import Sequence

from ranvier.core import dtypes
from ranvier.export.tracing.lengths import Length
from ranvier.export.writing.builder import Builder, Operand, Value, integers
from ranvier.export.writing.rules.layout import reshaped


def units(b: Builder, length: Length) -> str:
    """The size of a dynamic length, in its units. Outside its limits, the runtime raises."""
    count = _steps(b, length)
    if length.unit > 1:
        count = b.op("Div", b.op("Add", count, integers(length.unit - 1)), integers(length.unit))
    if length.is_masked:
        count = b.op("Max", count, integers(length.least))
    if _is_limited(length):
        too_long = b.op("Greater", count, integers(length.most or 2**62))
        is_outside = b.op("Or", b.op("Less", count, integers(length.least)), too_long)
        count = b.op("Gather", count, b.cast(is_outside, dtypes.int64))
    return count


def _is_limited(length: Length) -> bool:
    """Whether there are lengths at which the model has no result."""
    return length.most is not None or (length.least > 1 and not length.is_masked)


def lengthened(b: Builder, name: str, rank: int, length: Length) -> str:
    """An input with zeros after its steps, up to the size that the program has for them."""
    if not (length.is_masked or _is_limited(length)):
        return name
    more = b.op("Sub", b.vector([length.size]), _steps(b, length))
    edges = b.op("Concat", integers([0] * (rank + 1)), more, integers([0] * (rank - 2)), axis=0)
    return b.op("Pad", name, edges, "", integers(range(rank)))


def shortened(b: Builder, mask: Value, lengths: Sequence[Length]) -> tuple[Operand, str | None]:
    """How many steps to keep of an output with this `mask`, and the axis that has as many."""
    for length in lengths:
        if length.unit == 1 and mask.shape[1] == length.size:
            return _steps(b, length), length.name
    places = b.op("CumSum", b.op("Expand", integers(1), b.vector(mask.shape[1:])), integers(0))
    ends = b.op("Mul", b.cast(b.dense(mask), dtypes.int64), places)
    ends = b.op("Concat", integers([0]), reshaped(b, ends, [-1]), axis=0)  # There may be no rows.
    return b.op("ReduceMax", ends), None


def _steps(b: Builder, length: Length) -> str:
    return b.op("Shape", length.inputs[0], start=1, end=2)
