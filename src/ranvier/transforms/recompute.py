"""`remat`, and its derivative and batching rules."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from ranvier.core import passes, tracing
from ranvier.core.graph import Graph
from ranvier.core.primitive import Tangents
from ranvier.core.primitives import control
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import batching, forward, graphs, reverse, staging
from ranvier.transforms.graphs import Mask
from ranvier.transforms.rules import RULES, Params, Pullback, Rules, present
from ranvier.transforms.staging import Function


def remat(fn: Function) -> Function:
    """`fn`, but reverse mode keeps only its arguments, and runs it again for the values inside.

    This trades time for memory. Arguments that are not tensors reach `fn` as they are.

    >>> rv.grad(rv.remat(lambda x: x * x * x))(2.0).item()
    12.0
    """

    @staging.wraps("remat", fn)
    def recomputed(*args: Any, **kwargs: Any) -> Tree:
        staged = staging.stage(lambda: fn(*args, **kwargs), staging.flat_arguments(0), [])
        return staged.structure.unflatten(_bind(staged.traced))

    return recomputed


def _bind(traced: tracing.Traced) -> list[Tensor]:
    operands, (body,) = graphs.share_captures([traced])
    return control.remat.bind(operands, {"body": body})


def _call(fn: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    return _bind(tracing.trace(fn, []))


class _RematRules(Rules):
    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Params
    ) -> tuple[Sequence[Tensor], Tangents]:
        moving: list[bool] = []

        def run() -> list[Tensor]:
            results, moved = forward.push(params["body"], primals, tangents)
            moving.extend(present(moved))
            return results + [tangent for tangent in moved if tangent is not None]

        results, moved = graphs.cut(_call(run), len(params["body"].outputs))
        return results, graphs.expand(moved, moving)

    def vjp(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Pullback]:
        body = params["body"]

        def pullback(cotangents: Tangents) -> Tangents:
            arrived = present(cotangents)
            seeds = [cotangent for cotangent in cotangents if cotangent is not None]
            held = control.barrier.bind([*operands, *seeds], {})
            arguments, seeds = graphs.cut(held, len(operands))
            outputs = list(compress(body.outputs, arrived))
            # Whatever the function prints, it has printed already.
            quiet = passes.needed_equations(body.equations, outputs, effects=False)
            again = Graph(body.inputs, quiet, outputs)
            return reverse.sweep(again, arguments, active, [True] * len(outputs))[1](seeds)

        return control.remat.bind(operands, params), pullback

    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        has_axis: list[bool] = []

        def run() -> list[Tensor]:
            results, mask = batching.run(params["body"], operands, batched)
            has_axis.extend(mask)
            return results

        return _call(run), has_axis


RULES[control.remat] = _RematRules()
