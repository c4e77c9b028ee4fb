"""What the cast of a model's inputs loses, for the two uses that cannot do without it.

A model computes in its own dtype, so float64 inputs are narrowed. That would change ids that share
a frame with floats, and would round Unix times to two minutes before their mean came off. So a pass
remembers how each tensor came from the inputs, for as long as it was only moved about or put
through plain arithmetic, in control flow and other nested graphs too. Where such a tensor becomes
an integer or is standardized, those few operations are done again in float64.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ranvier.core import dtypes, passes, tracing
from ranvier.core import primitives as p
from ranvier.core.dtypes import DType
from ranvier.core.graph import Graph, nested_graphs
from ranvier.core.primitive import Primitive
from ranvier.core.primitives import control
from ranvier.core.tensor import Tensor
from ranvier.transforms import flat, graphs
from ranvier.transforms.staging import specs_of

_FOLLOWED = frozenset(
    (
        *(p.convert, p.stop_gradient, p.broadcast, p.reshape, p.permute, p.slice_, p.pad),
        *(p.concatenate, p.split, p.gather, p.add, p.sub, p.mul, p.div, p.rem, p.neg, p.abs_),
        *(p.floor, p.round_, p.min_, p.max_, p.select, p.eq, p.lt, p.le),
        *(p.and_, p.or_, p.xor, p.not_, p.scatter),
    )
)

_NESTING = (control.cond, control.scan, control.while_, control.remat, control.custom_vjp)

# A jitted function has the same graph at every call of an un-jitted `apply`.
_casts: weakref.WeakKeyDictionary[Graph, set[tuple[DType, DType]]] = weakref.WeakKeyDictionary()

#: Some tensors, and their twins in float64.
_Both: TypeAlias = tuple[list[Tensor], list[Tensor]]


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
        self,
        primitive: Primitive,
        operands: Sequence[Tensor],
        params: Mapping[str, Any],
        run: Callable[[], list[Tensor]] | None = None,
    ) -> list[Tensor]:
        """The operation's results. `run` gives them too, if it has been compiled already."""
        tracing.state.watcher = None
        try:
            is_narrowed = any(id(x) in self._sources for x in operands)
            is_watched = is_narrowed or any(id(x) in self._whole for x in operands)
            if is_watched and primitive in _NESTING and _changes_ids(params, is_narrowed):
                wide = [self.redone(x) for x in operands]
                return self._paired(*_in_both_widths(primitive, operands, wide, params))
            results = primitive.bind(operands, params) if run is None else run()
            if not is_watched or (primitive not in _FOLLOWED and primitive not in _NESTING):
                return results
            cast = (operands[0].dtype, params["dtype"]) if primitive is p.convert else None
            if is_narrowed and cast and _makes_whole(*cast):
                exact = self.redone(operands[0])
                return [p.select(exact == p.floor(exact), p.cast(exact, cast[1]), results[0])]
            if is_narrowed or (cast and _loses(*cast)) or primitive in _NESTING:
                source = _Source(primitive, operands, params, results)
                for x in results:
                    if primitive in _NESTING and not _is_narrow(x):
                        self._whole[id(x)] = x
                    else:
                        self._sources.setdefault(id(x), source)
            else:
                self._whole.update((id(x), x) for x in results)
            return results
        finally:
            tracing.state.watcher = self

    def _paired(self, narrow: Sequence[Tensor], wide: Sequence[Tensor]) -> list[Tensor]:
        """`narrow`, each of which is now known to be `wide` with all its digits."""
        for x, twin in zip(narrow, wide, strict=True):
            if x.dtype != twin.dtype:
                self._sources[id(x)] = _Source(p.convert, [twin], {"dtype": x.dtype}, [x])
            elif not _is_narrow(x):
                self._whole[id(x)] = x
        return list(narrow)

    @classmethod
    def evaluate(cls, graph: Graph, narrow: Sequence[Tensor], wide: Sequence[Tensor]) -> _Both:
        """The outputs of `graph`, and the same with the digits that its `wide` inputs have."""
        watcher = cls(())
        with _watched_by(watcher):
            outputs = tracing.evaluate(graph, watcher._paired(narrow, wide))
        return outputs, [_widened(watcher.redone(y)) for y in outputs]

    def redone(self, x: Tensor) -> Tensor:
        """`x` in float64 if it comes from a narrowed input, and else as it is."""
        needed, waiting = set(), [x]
        while waiting:
            if (source := self._sources.get(id(waiting.pop()))) and id(source) not in needed:
                needed.add(id(source))
                waiting += source.operands
        wide: dict[int, Tensor] = {}
        for source in {id(s): s for s in self._sources.values() if id(s) in needed}.values():
            primitive, operands, params, results = source
            twins = [wide[id(y)] if id(y) in wide else _widened(y) for y in operands]
            if primitive in _NESTING:
                again = _in_both_widths(primitive, operands, twins, _without_effects(params))[1]
            elif primitive is p.convert and dtypes.is_floating(params["dtype"]):
                again = [p.cast(twins[0], dtypes.float64)]
            else:
                again = primitive.bind(twins, params)
            wide.update(zip(map(id, results), again, strict=True))
        return wide.get(id(x), x)


def _in_both_widths(
    primitive: Primitive,
    operands: Sequence[Tensor],
    wide: Sequence[Tensor],
    params: Mapping[str, Any],
) -> _Both:
    """Control flow that carries and returns a float64 twin beside each value.

    The narrow values still choose the branch and end the loop, so the two take the same path.
    """
    if primitive is control.custom_vjp:
        return _custom_in_both_widths(operands, wide, params)

    def run(name: str, narrow: Sequence[Tensor], twins: Sequence[Tensor]) -> list[Tensor]:
        return _interleaved(*_Watcher.evaluate(params[name], narrow, twins))

    def step(name: str, carry: flat.Tensors, rows: flat.Tensors = ()) -> list[Tensor]:
        given = [*_interleaved(operands[:consts], wide[:consts]), *carry, *rows]
        return run(name, given[::2], given[1::2])

    consts = params.get("consts", 0)
    rest = _interleaved(operands[consts:], [*map(_widened, wide[consts:])])
    if primitive is control.cond:
        branches = (partial(run, name, operands[1:], wide[1:]) for name in ("if_true", "if_false"))
        results = flat.cond(operands[0], *branches)
    elif primitive is control.remat:
        body, captured = tracing.trace(partial(run, "body", operands, wide), [])
        results = primitive.bind(captured, {**params, "body": body})
    elif primitive is control.while_:
        results = flat.while_loop(lambda c: step("test", c)[:1], partial(step, "body"), rest)
    else:
        first, xs = graphs.cut(rest, 2 * params["carries"])
        results = flat.scan(partial(step, "body"), first, xs, params["length"], params["reverse"])
    return results[::2], results[1::2]


def _custom_in_both_widths(
    operands: Sequence[Tensor], wide: Sequence[Tensor], params: Mapping[str, Any]
) -> _Both:
    """A function with its own derivative, whose results and residuals each get a float64 twin.

    The operands' twins are constants to it, so all of the derivative still goes through its rules.
    """
    constants = [p.stop_gradient(_widened(x)) for x in wide]

    def with_twins(graph: Graph) -> Graph:
        def run(*inputs: Tensor) -> list[Tensor]:
            twins, given = graphs.cut(inputs, len(constants))
            return _interleaved(*_Watcher.evaluate(graph, given, [*twins, *given[len(twins) :]]))

        return tracing.trace(run, [*specs_of(constants), *graph.input_specs]).graph

    def pull(*inputs: Tensor) -> list[Tensor]:
        saved, seeds = graphs.cut(inputs, len(inputs) - len(changed["body"].outputs))
        totals = [
            x + p.cast(twin, x.dtype) if dtypes.is_inexact(x.dtype) else x
            for x, twin in zip(seeds[::2], seeds[1::2], strict=True)
        ]
        return _Watcher.evaluate(params["backward"], saved[::2] + totals, saved[1::2] + totals)[0]

    changed = {
        name: with_twins(params[name]) for name in ("body", "forward", "push") if name in params
    }
    if "forward" in changed:
        seeds, saved = graphs.cut(changed["forward"].output_specs, len(changed["body"].outputs))
        changed["backward"] = tracing.trace(pull, saved + seeds).graph
    results = control.custom_vjp.bind(
        [*constants, *operands], {**params, **changed, "consts": params["consts"] + len(constants)}
    )
    return results[::2], results[1::2]


def _interleaved(narrow: Sequence[Tensor], wide: Sequence[Tensor]) -> list[Tensor]:
    return [x for pair in zip(narrow, wide, strict=True) for x in pair]


def _changes_ids(params: Mapping[str, Any], is_narrowed: bool) -> bool:
    """Whether nested graphs cast to integers what `is_narrowed`, or what they narrow themselves."""
    casts = [cast for graph in nested_graphs(params) for cast in _casts_in(graph)]
    return any(_makes_whole(*cast) for cast in casts) and (
        is_narrowed or any(_loses(*cast) for cast in casts)
    )


def _casts_in(graph: Graph) -> set[tuple[DType, DType]]:
    if graph not in _casts:
        steps = [step for step in graph.walk() if step.primitive is p.convert]
        _casts[graph] = {(step.inputs[0].spec.dtype, step.params["dtype"]) for step in steps}
    return _casts[graph]


def _without_effects(params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of an operation that has run once, and must not print or call back again."""

    def silent(graph: Graph) -> Graph:
        needed = passes.needed_equations(graph.equations, graph.outputs, effects=False)
        steps = [step._replace(params=_without_effects(step.params)) for step in needed]
        return Graph(graph.inputs, steps, graph.outputs)

    # A rule for the way back has not run yet.
    ran = {name: x for name, x in params.items() if isinstance(x, Graph) and name != "backward"}
    return {**params, **{name: silent(graph) for name, graph in ran.items()}}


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


def _is_narrow(x: Tensor) -> bool:
    return dtypes.is_floating(x.dtype) and x.dtype != dtypes.float64


def _widened(x: Tensor) -> Tensor:
    return p.cast(x, dtypes.float64) if dtypes.is_floating(x.dtype) else x
