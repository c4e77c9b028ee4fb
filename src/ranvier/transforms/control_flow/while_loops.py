"""`while_loop`, and its derivative and batching rules."""

from collections.abc import Sequence

from ranvier.core import tracing, tree
from ranvier.core.errors import UnsupportedError
from ranvier.core.graph import Graph, nested_graphs
from ranvier.core.primitive import Tangents, batch_size
from ranvier.core.primitives import control
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import batching, flat, forward, graphs, staging
from ranvier.transforms.control_flow import carries
from ranvier.transforms.flat import Tensors
from ranvier.transforms.graphs import Mask
from ranvier.transforms.rules import RULES, Params, Pullback, Rules, dense, present
from ranvier.transforms.staging import Function


def while_loop(test: Function, body: Function, carry: Tree) -> Tree:
    """Replace `carry` by `body(carry)` for as long as `test(carry)` holds, and return it.

    The carry keeps its structure, shapes and dtypes. Forward mode goes through the loop, but
    reverse mode does not: use `scan` for that.

    >>> rv.while_loop(lambda n: n < 100, lambda n: n * 2, 1).item()
    128
    """
    staging.require_callable("while_loop", test)
    staging.require_callable("while_loop", body)
    step, first = carries.stage_body(lambda c, _: (body(c), None), carry, tree.flatten(None)[1], [])
    structure = step.structure.child(0)

    def goes_on(*leaves: Tensor) -> list[Tensor]:
        return [staging.as_flag(test(structure.unflatten(leaves)), "The test of while_loop")]

    traced = tracing.trace(goes_on, staging.specs_of(first))
    last = flat.bind_while(traced, step.traced, first)
    return structure.unflatten(last)


def _risky_inputs(body: Graph) -> list[bool]:
    """Which inputs lead to an operation that can fail."""
    risky = [
        var
        for equation in body.equations
        if batching.can_fail(equation.primitive)
        or any(
            batching.can_fail(inner.primitive)
            for graph in nested_graphs(equation.params)
            for inner in graph.walk()
        )
        for var in equation.inputs
    ]
    return graphs.among(body.inputs, graphs.upstream(body, risky, graphs.always))


class _WhileRules(Rules):
    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Params
    ) -> tuple[Sequence[Tensor], Tangents]:
        test, body, fixed = params["test"], params["body"], params["consts"]
        consts, first = graphs.cut(primals, fixed)
        count = len(first)
        _, moving = graphs.settle(body, present(tangents), fixed, count, graphs.differentiably)

        def step(carry: Tensors) -> list[Tensor]:
            slopes = [*tangents[:fixed], *graphs.expand(carry[count:], moving)]
            results, moved = forward.push(body, [*consts, *carry[:count]], slopes)
            return results + dense(moved, results, moving)

        last = flat.while_loop(
            lambda carry: tracing.evaluate(test, [*consts, *carry[:count]]),
            step,
            first + dense(tangents[fixed:], first, moving),
        )
        return last[:count], graphs.expand(last[count:], moving)

    def vjp(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Pullback]:
        body = params["body"]
        _, moving = graphs.settle(
            body, active, params["consts"], len(seeded), graphs.differentiably
        )

        def pullback(cotangents: Tangents) -> Tangents:
            if any(a and b for a, b in zip(present(cotangents), moving, strict=True)):
                raise UnsupportedError(
                    "Reverse mode cannot go through while_loop, since it must keep the values of "
                    "every step and their number is unknown. Use rv.scan with a fixed length, "
                    "forward mode (rv.jvp), or rv.custom_vjp."
                )
            return [None] * len(operands)

        return control.while_.bind(operands, params), pullback

    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        test, body, fixed = params["test"], params["body"], params["consts"]
        consts, first = graphs.cut(operands, fixed)
        size = batch_size(operands, batched)
        mask, wanted = graphs.settle(body, batched, fixed, len(first), graphs.always)
        if not any(graphs.reached_outputs(test, mask, graphs.always)):
            return flat.while_loop(
                lambda carry: batching.run(test, [*consts, *carry], mask)[0],
                lambda carry: batching.run_to(body, [*consts, *carry], mask, size, wanted),
                batching.widen(first, batched[fixed:], wanted, size),
            ), wanted
        if test.has_effects or body.has_effects:
            return batching.lane_by_lane(control.while_, operands, batched, params)

        # Lanes finish at different times. The loop goes on until the last has, and the carry
        # starts with a flag for each lane that is still live.
        wanted = [True] * len(first)
        mask = [*batched[:fixed], *wanted]
        risky = [a and b for a, b in zip(mask, _risky_inputs(body), strict=True)]

        def flagged(carry: Tensors) -> list[Tensor]:
            return [*batching.run_to(test, [*consts, *carry], mask, size), *carry]

        def step(state: Tensors) -> list[Tensor]:
            live, *carry = state
            ahead = batching.run_to(body, batching.shadow(live, consts + carry, risky), mask, size)
            return flagged([batching.choose(live, x, y) for x, y in zip(ahead, carry, strict=True)])

        start = flagged(batching.widen(first, batched[fixed:], wanted, size))
        return flat.while_loop(lambda state: [batching.any_lane(state[0])], step, start)[1:], wanted


RULES[control.while_] = _WhileRules()
