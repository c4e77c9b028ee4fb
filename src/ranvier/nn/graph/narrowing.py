"""What the cast of a model's inputs loses, for the two uses that cannot do without it.

A model computes in its own dtype, so float64 inputs are narrowed. That would change ids that share
a frame with floats, and would round Unix times to two minutes before their mean came off. So a pass
remembers how each tensor came from the inputs, for as long as it was only moved about or put
through plain arithmetic. Where such a tensor becomes an integer or is standardized, those few
operations are done again in float64.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.dtypes import DType
from ranvier.core.graph import Graph
from ranvier.core.primitive import Primitive
from ranvier.core.primitives import control
from ranvier.core.tensor import Tensor
from ranvier.transforms import flat, graphs

_FOLLOWED = frozenset(
    (
        *(p.convert, p.stop_gradient, p.broadcast, p.reshape, p.permute, p.slice_, p.pad),
        *(p.concatenate, p.split, p.gather, p.add, p.sub, p.mul, p.div, p.rem, p.neg, p.abs_),
        *(p.floor, p.round_, p.min_, p.max_, p.select, p.eq, p.lt, p.le),
        *(p.and_, p.or_, p.xor, p.not_),
    )
)

_NESTING = (control.cond, control.scan, control.while_, control.remat)


class _Source(NamedTuple):
    """The operation that made some tensors, if a cast on the way to it could have lost digits."""

    primitive: Primitive
    operands: Sequence[Tensor]
    params: Mapping[str, Any]
    results: list[Tensor]


class _Watcher:
    """Stands in for `Primitive.bind` during one pass."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        # Holding the tensors keeps their ids their own.
        self._whole = {id(x): x for x in inputs}
        self._sources: dict[int, _Source] = {}

    def __call__(
        self, primitive: Primitive, operands: Sequence[Tensor], params: Mapping[str, Any]
    ) -> list[Tensor]:
        if primitive in _NESTING and self._may_change_ids(operands, params):
            return self._traced_again(primitive, operands, params)
        tracing.state.watcher = None
        try:
            results = primitive.bind(operands, params)
            if primitive not in _FOLLOWED:
                return results
            cast = (operands[0].dtype, params["dtype"]) if primitive is p.convert else None
            is_narrowed = any(id(x) in self._sources for x in operands)
            if not is_narrowed and not any(id(x) in self._whole for x in operands):
                return results
            if is_narrowed and cast and _makes_whole(*cast):
                wide = self.redone(operands[0])
                return [p.select(wide == p.floor(wide), p.cast(wide, cast[1]), results[0])]
            if is_narrowed or (cast and _loses(*cast)):
                source = _Source(primitive, operands, params, results)
                self._sources.update((id(x), source) for x in results)
            else:
                self._whole.update((id(x), x) for x in results)
            return results
        finally:
            tracing.state.watcher = self

    def _may_change_ids(self, operands: Sequence[Tensor], params: Mapping[str, Any]) -> bool:
        """Whether a narrowed tensor goes into nested graphs that cast floats to integers."""
        nested = [graph for graph in params.values() if isinstance(graph, Graph)]
        return any(id(x) in self._sources for x in operands) and any(
            step.primitive is p.convert
            and _makes_whole(step.inputs[0].spec.dtype, step.params["dtype"])
            for graph in nested
            for step in graph.walk()
        )

    def _traced_again(
        self, primitive: Primitive, operands: Sequence[Tensor], params: Mapping[str, Any]
    ) -> list[Tensor]:
        """Control flow whose graphs close over their operands, where they can be followed."""

        def run(name: str, *inputs: Tensor) -> list[Tensor]:
            with _watched_by(self):
                return tracing.evaluate(params[name], inputs)

        with _watched_by(None):
            if primitive is control.cond:
                flag, *given = operands
                return flat.cond(
                    flag, lambda: run("if_true", *given), lambda: run("if_false", *given)
                )
            if primitive is control.remat:
                body, captured = tracing.trace(lambda: run("body", *operands), [])
                return primitive.bind(captured, {**params, "body": body})
            consts, first, xs = graphs.cut(
                operands, params["consts"], params.get("carries", len(operands))
            )
            if primitive is control.while_:
                return flat.while_loop(
                    lambda carry: run("test", *consts, *carry),
                    lambda carry: run("body", *consts, *carry),
                    first,
                )
            narrowed = [place for place, x in enumerate(xs) if id(x) in self._sources]

            def step(carry: flat.Tensors, rows: flat.Tensors) -> list[Tensor]:
                for place, wide in zip(narrowed, rows[len(xs) :], strict=True):
                    row = rows[place]
                    self._sources[id(row)] = _Source(p.convert, [wide], {"dtype": row.dtype}, [row])
                return run("body", *consts, *carry, *rows[: len(xs)])

            wide = [self.redone(xs[place]) for place in narrowed]
            return flat.scan(step, first, [*xs, *wide], params["length"], params["reverse"])

    def redone(self, x: Tensor) -> Tensor:
        """`x` in float64 if it comes from a narrowed input, and else as it is."""
        needed, waiting = set(), [x]
        while waiting:
            if (source := self._sources.get(id(waiting.pop()))) and id(source) not in needed:
                needed.add(id(source))
                waiting += source.operands
        wide: dict[int, Tensor] = {}
        for source in [source for source in self._sources.values() if id(source) in needed]:
            primitive, operands, params, results = source
            operands = [wide[id(y)] if id(y) in wide else _widened(y) for y in operands]
            if primitive is p.convert and dtypes.is_floating(params["dtype"]):
                again = [p.cast(operands[0], dtypes.float64)]
            else:
                again = primitive.bind(operands, params)
            wide.update(zip(map(id, results), again, strict=True))
        return wide.get(id(x), x)


def watching(inputs: Iterable[Tensor], dtype: DType) -> contextlib.AbstractContextManager[None]:
    """The time of a pass over `inputs`, which computes in `dtype` at the narrowest."""
    at_risk = [x for x in inputs if _loses(x.dtype, dtype)]
    return _watched_by(_Watcher(at_risk) if at_risk else None)


@contextlib.contextmanager
def _watched_by(watcher: _Watcher | None) -> Iterator[None]:
    outer, tracing.state.watcher = tracing.state.watcher, watcher
    try:
        yield
    finally:
        tracing.state.watcher = outer


def undone(x: Tensor) -> Tensor:
    """`x` in float64, with the digits that its cast lost, if it lost any. Else `x` as it is."""
    watcher = tracing.state.watcher
    if not isinstance(watcher, _Watcher):
        return x
    with _watched_by(None):
        return watcher.redone(x)


def _makes_whole(given: DType, dtype: DType) -> bool:
    return dtypes.is_floating(given) and dtypes.is_integer(dtype)


def _loses(given: DType, dtype: DType) -> bool:
    """Whether `dtype` is a float narrower than float64, which cannot hold all that `given` can."""
    if not dtypes.is_floating(dtype) or dtype in (given, dtypes.float64):
        return False
    return dtypes.KINDS[given] in "iuf" and given.itemsize >= dtype.itemsize


def _widened(x: Tensor) -> Tensor:
    return p.cast(x, dtypes.float64) if dtypes.is_floating(x.dtype) else x
