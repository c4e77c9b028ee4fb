"""Primitives that read, write or order elements by indices known only at run time."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from ranvier.core import dtypes, tracing
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.primitive import Linear, Primitive, Tangents, add_tangents, batch_size
from ranvier.core.primitives.elementwise import cast, not_, select
from ranvier.core.primitives.layout import (
    add_batch_axis,
    broadcast_to,
    count_to,
    delayed,
    filled,
    flip,
    iota,
    or_zeros,
    reshape_to,
    slice_axis,
)
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

# "set", or the name of the elementwise primitive that combines an element with an update.
Write: TypeAlias = Literal["set", "add", "mul", "max", "min"]


class CheckIndex(Primitive):
    """Indices as int64 in `range(size)`, or an `OutOfRangeError` that calls them `what`.

    With `wrap`, negative indices count from the end. This is how compiled code raises, so `what`
    may also be a sentence, which becomes the message of an `ArgumentError`.
    """

    def infer(self, index: Spec, *, size: int, wrap: bool, what: str) -> Spec:
        dtypes.require(f"Selecting by {what}", index.dtype, "iu")
        return index.with_dtype(dtypes.int64)


class Gather(Linear):
    """`x[indices]`, with one int64 tensor of indices, all of one shape, per leading axis of `x`.

    Indices must be in range, which `check_index` ensures. Backends clamp those that are not.
    """

    def infer(self, x: Spec, *indices: Spec) -> Spec:
        return _selection(self.name, x, indices)

    def transpose(self, cotangent: Tensor, x: Spec, *indices: Tensor) -> Tangents:
        return [scatter_add(filled(0, x), cotangent, *indices), *[None] * len(indices)]

    def batch(
        self, operands: Sequence[Tensor], batched: Sequence[bool], params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        if batched[0]:
            return super().batch(operands, batched, params)
        x, *indices = operands
        size = batch_size(operands, batched)
        pairs = zip(indices, batched[1:], strict=True)
        stacked = [i if has_axis else add_batch_axis(i, size) for i, has_axis in pairs]
        return [self(x, *stacked)], [True]

    def stacked(self, x: Tensor, *indices: Tensor) -> Tensor:
        return self(x, iota(spec=indices[0].spec, axis=0), *indices)


class Scatter(Primitive):
    """`x` with `updates` set or combined at `x[indices]`, in the order of the indices.

    Extremes that tie share the derivative equally.
    """

    def infer(self, x: Spec, updates: Spec, *indices: Spec, op: Write) -> Spec:
        if updates is not (selection := _selection(self.name, x, indices)):
            raise ShapeError(f"Cannot put updates of {updates} in a selection of {selection}.")
        if op != "set":
            kinds = "iufc" if op in ("add", "mul") else "biuf"
            dtypes.require(f"Combining by {op} at indices", x.dtype, kinds)
        return x

    def tangent(
        self, tangents: Tangents, out: Tensor, x: Tensor, updates: Tensor, *at: Tensor, op: str
    ) -> Tensor | None:
        dx, dupdates = or_zeros(tangents[0], x.spec), or_zeros(tangents[1], updates.spec)
        if op in ("set", "add") or not updates.size:
            return self(dx, dupdates, *at, op="set" if op == "set" else "add")
        if op == "mul":
            return add_tangents(
                None if tangents[0] is None else self(dx, updates, *at, op="mul"),
                None if tangents[1] is None else _tangent_of_factors(x, updates, dupdates, at),
            )
        wide = dtypes.promote(x.dtype, dtypes.float32)  # float16 cannot count far.
        wins = (x == out) | (x != x), (updates == gather(out, *at)) | (updates != updates)
        shares = [
            cast(select(won, t, filled(0, t.spec)), wide)
            for won, t in zip(wins, (dx, dupdates), strict=True)
        ]
        ties = scatter_add(*[cast(won, wide) for won in wins], *at)
        return cast(scatter_add(*shares, *at) / ties, x.dtype)

    def transpose(
        self, cotangent: Tensor, x: Tensor | Spec, updates: Tensor | Spec, *at: Tensor, op: str
    ) -> Tangents:
        if op == "mul":
            assert isinstance(updates, Tensor)
            return [self(cotangent, updates, *at, op=op), None, *[None] * len(at)]
        of_x, of_updates = cotangent, gather(cotangent, *at)
        if op == "set":
            zeros = filled(0, of_updates.spec)
            of_x = self(cotangent, zeros, *at, op="set")
            if at[0].size > 1:
                of_updates = select(_survives(cotangent, of_updates, at), of_updates, zeros)
        return [
            of_x if isinstance(x, Spec) else None,
            of_updates if isinstance(updates, Spec) else None,
            *[None] * len(at),
        ]

    def stacked(self, x: Tensor, updates: Tensor, *indices: Tensor, op: str) -> Tensor:
        return self(x, updates, iota(spec=indices[0].spec, axis=0), *indices, op=op)


class Argsort(Primitive):
    """The int64 indices that sort the last axis. Equal elements keep their order; NaN is last."""

    def infer(self, x: Spec) -> Spec:
        dtypes.require(self.name, x.dtype, "biuf")
        if not x.ndim:
            raise ShapeError("Cannot sort a tensor with no axes.")
        return x.with_dtype(dtypes.int64)

    def tangent(self, *_: Any, **_params: Any) -> None:
        return None


class TopK(Argsort):
    """The int64 indices of the `k` greatest along the last axis, in descending order.

    Equal elements keep their order, and NaN is the greatest.
    """

    def infer(self, x: Spec, *, k: int) -> Spec:  # type: ignore[override]
        return super().infer(x).with_shape((*x.shape[:-1], k))

    def portable(self, x: Tensor, *, k: int) -> list[Tensor]:
        last = x.ndim - 1
        backwards = flip(argsort(flip(x, [last])), [last])
        return [x.shape[last] - 1 - slice_axis(backwards, last, 0, k)]


check_index = CheckIndex("check_index")
gather = Gather("gather")
scatter = Scatter("scatter")
argsort = Argsort("argsort")
top_k = TopK("top_k")


def scatter_add(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """`scatter` by addition, in double precision where very many updates may share a place.

    A target far larger than its updates stays narrow: copying it would cost more than they do.
    """
    wide = dtypes.for_sum(x.dtype, indices[0].size if tracing.state.adapts_to_sizes else 0)
    if wide == dtypes.float32 or x.size > 4 * updates.size:  # Backends widen half types themselves.
        return scatter(x, updates, *indices, op="add")
    return cast(scatter(cast(x, wide), cast(updates, wide), *indices, op="add"), x.dtype)


def provided(is_valid: Tensor | bool, x: Tensor, message: str) -> Tensor:
    """`x`, or an `ArgumentError` with the sentence `message` unless the scalar `is_valid` holds."""
    if not isinstance(is_valid, Tensor):
        if not is_valid:
            raise ArgumentError(message)
        return x
    what = message.replace("{", "{{").replace("}", "}}")  # It may quote a user's name.
    zero = check_index(cast(not_(is_valid), dtypes.int64), size=1, wrap=False, what=what)
    # The check stays in a graph only if its result is used.
    return select(broadcast_to(zero == 0, x.shape), x, filled(0, x.spec))


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The elements of `x` at `indices` along `axis`. The other axes have the same sizes in both."""
    along = [indices if a == axis else iota(spec=indices.spec, axis=a) for a in range(x.ndim)]
    return gather(x, *along)


def _selection(name: str, x: Spec, indices: Sequence[Spec]) -> Spec:
    if not 0 < len(indices) <= x.ndim or set(indices) != {indices[0].with_dtype(dtypes.int64)}:
        raise ShapeError(f"{name} of {x} takes int64 indices of one shape, not {list(indices)}.")
    return x.with_shape(indices[0].shape + x.shape[len(indices) :])


def _tangent_of_factors(
    x: Tensor, factors: Tensor, tangents: Tensor, indices: Sequence[Tensor]
) -> Tensor:
    """The tangent of a scatter by multiplication, where only the `factors` move.

    Sorting puts those for one place in a run, whose product is built up by doubling its reach.
    That needs no division, so zeros are no special case.
    """
    count, row = indices[0].size, x.shape[len(indices) :]
    at = [reshape_to(index, (count,)) for index in indices]
    places = at[0]
    for index, size in zip(at[1:], x.shape[1:], strict=False):
        places = places * size + index
    order = argsort(places)
    places, at = gather(places, order), [gather(index, order) for index in at]
    product, t = (gather(reshape_to(each, (count, *row)), order) for each in (factors, tangents))
    for reach in (1 << level for level in range((count - 1).bit_length())):
        joins = reshape_to(delayed(places, 0, reach, -1) == places, (count,) + (1,) * len(row))
        joins = broadcast_to(joins, t.shape)
        factor = select(joins, delayed(product, 0, reach, -1), filled(1, t.spec))
        moved = select(joins, delayed(t, 0, reach, -1), filled(0, t.spec))
        product, t = product * factor, t * factor + moved * product
    return scatter(filled(0, x.spec), gather(x, *at) * t, *at, op="set")


def _survives(target: Tensor, updates: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Whether each update is the last one written to its place."""
    spec = indices[0].spec
    order = reshape_to(count_to(spec.size), spec.shape)
    places = filled(0, spec.with_shape(target.shape[: len(indices)]))
    is_last = gather(scatter(places, order, *indices, op="set"), *indices) == order
    padded = reshape_to(is_last, spec.shape + (1,) * (updates.ndim - spec.ndim))
    return padded & filled(True, updates.spec.with_dtype(dtypes.bool_))
