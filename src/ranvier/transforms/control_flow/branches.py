"""`cond`, and its derivative and batching rules."""

import functools
from collections.abc import Callable, Sequence

from ranvier.core import primitives as p
from ranvier.core.conversion import scalar_type, to_tensor
from ranvier.core.graph import Graph
from ranvier.core.primitive import Tangents, batch_size
from ranvier.core.primitives import control
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import batching, flat, forward, graphs, staging
from ranvier.transforms.graphs import Mask, Passes
from ranvier.transforms.reverse import Sweeps
from ranvier.transforms.rules import RULES, Params, Pullback, Rules, dense, present
from ranvier.transforms.staging import Function, LeafType


def cond(pred: object, if_true: Function, if_false: Function, *operands: Tree) -> Tree:
    """`if_true(*operands)` if the scalar `pred` holds, and otherwise `if_false(*operands)`.

    Both are traced, and must return the same structure, shapes and dtypes. Only one runs.

    >>> rv.cond(True, lambda x: x + 1, lambda x: x - 1, rv.asarray(5)).item()
    6
    """
    flag = staging.as_flag(pred, "The predicate of cond")
    leaves, types, structure = staging.operands_of(operands, "operands")
    first, second = _Branch(if_true, structure, types), _Branch(if_false, structure, types)
    staging.require_structure("if_true()", first.structure, "if_false()", second.structure)
    first.adapt_to(second.specs)
    second.adapt_to(first.specs)
    staging.require_specs("if_true()", first.specs, "if_false()", second.specs, first.structure)
    return first.structure.unflatten(flat.bind_cond(flag, first.traced, second.traced, leaves))


class _Branch:
    """One side of a `cond`, traced."""

    def __init__(self, fn: Function, structure: Structure, types: Sequence[LeafType]) -> None:
        staging.require_callable("cond", fn)
        self._stage = functools.partial(staging.stage, fn, structure, types)
        self._scalars: list[type | None] = []

        def convert(leaf: object) -> Tensor:
            self._scalars.append(scalar_type(leaf))
            return to_tensor(leaf)

        self._trace(convert)

    def adapt_to(self, specs: Sequence[Spec]) -> None:
        """Give each Python scalar that it returns the dtype of the other side's result."""
        triples = zip(self._scalars, self.specs, specs, strict=True)
        if any(kind and own is not other for kind, own, other in triples):
            remaining = iter(specs)
            self._trace(lambda leaf: staging.adapt(leaf, next(remaining)))

    def _trace(self, convert: Callable[[object], Tensor]) -> None:
        staged = self._stage(convert=convert)
        self.traced, self.structure = staged.traced, staged.structure
        self.specs = staged.graph.output_specs


def _reached(params: Params, inputs: Mask, through: Passes) -> list[bool]:
    """Which results depend on the marked operands in either branch."""
    return graphs.either(
        graphs.reached_outputs(params["if_true"], inputs, through),
        graphs.reached_outputs(params["if_false"], inputs, through),
    )


class _CondRules(Rules):
    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Params
    ) -> tuple[Sequence[Tensor], Tangents]:
        moving = _reached(params, present(tangents[1:]), graphs.differentiably)

        def run(graph: Graph) -> list[Tensor]:
            results, moved = forward.push(graph, primals[1:], tangents[1:])
            return results + dense(moved, results, moving)

        found = flat.cond(
            primals[0], lambda: run(params["if_true"]), lambda: run(params["if_false"])
        )
        results, moved = graphs.cut(found, len(moving))
        return results, graphs.expand(moved, moving)

    def vjp(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Pullback]:
        pred, *arguments = operands
        sides = [Sweeps(params[name], active[1:], seeded) for name in ("if_true", "if_false")]
        saved = {side: side.residuals(side.cotangents, side.inputs) for side in sides}
        slots = saved[sides[0]] + saved[sides[1]]
        reached = graphs.either(*[[var is not None for var in s.cotangents] for s in sides])

        def ahead(side: Sweeps) -> list[Tensor]:
            """Both branches give the residuals of both, with zeros for the other's."""
            wanted = side.outputs + saved[side]
            found = graphs.compute(side.forward, side.given(arguments), wanted)
            own = dict(zip(wanted, found, strict=True))
            return [p.or_zeros(own.get(var), var.spec) for var in side.outputs + slots]

        found = flat.cond(pred, lambda: ahead(sides[0]), lambda: ahead(sides[1]))
        results, kept = graphs.cut(found, len(seeded))
        residuals = dict(zip(slots, kept, strict=True))

        def pullback(cotangents: Tangents) -> Tangents:
            def back(side: Sweeps) -> list[Tensor]:
                seeds = dense(cotangents, results, seeded)
                slopes = side.pull(side.given(arguments) | residuals, seeds)
                return dense(slopes, arguments, reached)

            slopes = flat.cond(pred, lambda: back(sides[0]), lambda: back(sides[1]))
            return [None, *graphs.expand(slopes, reached)]

        return results, pullback

    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        pred, *arguments = operands
        if_true, if_false = params["if_true"], params["if_false"]
        size, mask = batch_size(operands, batched), batched[1:]
        if not batched[0]:
            wanted = _reached(params, mask, graphs.always)
            return flat.cond(
                pred,
                lambda: batching.run_to(if_true, arguments, mask, size, wanted),
                lambda: batching.run_to(if_false, arguments, mask, size, wanted),
            ), wanted
        if if_true.has_effects or if_false.has_effects:
            return batching.lane_by_lane(control.cond, operands, batched, params)

        def run(graph: Graph, live: Tensor) -> list[Tensor]:
            specs = [spec.with_shape((size, *spec.shape)) for spec in graph.output_specs]
            return flat.cond(
                batching.any_lane(live),
                lambda: batching.run_to(graph, batching.shadow(live, arguments, mask), mask, size),
                lambda: [p.filled(0, spec) for spec in specs],
            )

        pairs = zip(run(if_true, pred), run(if_false, p.not_(pred)), strict=True)
        return [batching.choose(pred, x, y) for x, y in pairs], [True] * len(if_true.outputs)


RULES[control.cond] = _CondRules()
