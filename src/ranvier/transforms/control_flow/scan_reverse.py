"""Reverse mode through `scan`: one loop that saves what is needed, and one that runs backwards.

The backward loop does only what must be done a step at a time. What is the same in every step is
computed before it, and sums over all steps are taken after it: the gradient of a weight is one
tall matrix product, and not a thin one in each step.
"""

import sys
from collections.abc import Sequence
from itertools import compress

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Var, has_effects
from ranvier.core.primitive import Tangents
from ranvier.core.tensor import Tensor
from ranvier.transforms import flat, graphs
from ranvier.transforms.control_flow.step_sums import StepSums
from ranvier.transforms.flat import Tensors
from ranvier.transforms.graphs import Mask, differentiably
from ranvier.transforms.reverse import VIEWS, Sweeps
from ranvier.transforms.rules import Params, dense


class ReversedScan:
    """Making one records the forward loop. `pullback` records the backward loop."""

    def __init__(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> None:
        body, sizes = params["body"], (params["consts"], params["carries"])
        self._length, self._reverse = params["length"], params["reverse"]
        self._consts, self._first, xs = graphs.cut(operands, *sizes)
        active, self._seeded = _live_masks(body, active, seeded, *sizes)
        self._sweeps = sweeps = Sweeps(body, active, self._seeded)
        const_vars, _, x_vars = graphs.cut(sweeps.inputs, *sizes)
        self._of_consts, of_carry, self._of_xs = graphs.cut(sweeps.cotangents, *sizes)
        self._of_carry = list(compress(of_carry, self._seeded))

        self._fixed = sweeps.constants | dict(zip(const_vars, self._consts, strict=True))
        invariant = self._hoist_invariants() if self._length else set(self._fixed)
        self._sums = StepSums(sweeps.backward, self._of_consts, invariant)
        rows = dict.fromkeys([*filter(None, self._of_xs), *self._sums.stacked])
        # Values of the forward sweep, and seeds of ys, are stacked before the backward loop runs.
        early = {*sweeps.inputs, *sweeps.seeds[len(self._of_carry) :]}
        early.update([v for e in sweeps.forward if e.primitive not in VIEWS for v in e.outputs])
        self._emitted = [var for var in rows if var not in early or var in invariant]
        self._wanted = [*filter(None, self._of_carry), *self._sums.carried, *self._emitted]
        self._read = sweeps.residuals(self._wanted, self._fixed)
        later = {*self._emitted, *sweeps.seeds}
        saved = self._read + [var for var in rows if var not in later]
        self._stacks = dict(zip(x_vars, xs, strict=True))
        self.results = self._run_forward(xs, saved)

    def _hoist_invariants(self) -> set[Var]:
        """Compute what is the same in every step, but for views, which fuse where they are used."""
        invariant = set(self._fixed)
        equations: list[Equation] = []
        for equation in self._sweeps.forward + self._sweeps.backward:
            if invariant.issuperset(equation.inputs) and not has_effects(equation):
                if invariant.isdisjoint(equation.outputs):
                    equations.append(equation)
                invariant.update(equation.outputs)
        hoisted = [
            var
            for equation in equations
            # A transposed weight is worth laying out once.
            if equation.primitive not in VIEWS or equation.primitive is p.permute
            for var in equation.outputs
        ]
        self._fixed.update(
            zip(hoisted, graphs.compute(equations, self._fixed, hoisted), strict=True)
        )
        return invariant

    def _run_forward(self, xs: Tensors, saved: Sequence[Var]) -> list[Tensor]:
        sweeps, count = self._sweeps, len(self._first)
        y_vars = sweeps.outputs[count:]
        at_hand = {*self._stacks, *y_vars}
        extra = [var for var in dict.fromkeys(saved) if var not in at_hand]

        def step(carry: Tensors, x: Tensors) -> list[Tensor]:
            known = self._fixed | sweeps.given([*self._consts, *carry, *x])
            return graphs.compute(sweeps.forward, known, sweeps.outputs + extra)

        found = flat.scan(step, self._first, xs, self._length, self._reverse)
        self._stacks = dict(zip(y_vars + extra, found[count:], strict=True)) | self._stacks
        return found[: len(sweeps.outputs)]

    def pullback(self, cotangents: Tangents) -> Tangents:
        """A cotangent for each operand of the scan, from those of its results."""
        sweeps, sums, count = self._sweeps, self._sums, len(self._of_carry)
        of_last, of_ys = graphs.cut(dense(cotangents, self.results, self._seeded), count)
        carry_seeds, y_seeds = graphs.cut(sweeps.seeds, count)
        stacks = self._stacks | dict(zip(y_seeds, of_ys, strict=True))
        row_vars = self._read + y_seeds

        def step(carry: Tensors, x: Tensors) -> list[Tensor]:
            given = zip(carry_seeds + row_vars, [*carry[:count], *x], strict=True)
            found = graphs.compute(sweeps.backward, self._fixed | dict(given), self._wanted)
            reached = [var is not None for var in self._of_carry]
            earlier, terms, rows = graphs.cut(found, sum(reached), len(sums.carried))
            pairs = zip(carry[count:], terms, strict=True)
            totals = [total + p.cast(term, total.dtype) for total, term in pairs]
            return dense(graphs.expand(earlier, reached), of_last, [True] * count) + totals + rows

        specs = [var.spec for var in sums.carried]
        length = self._length if tracing.state.adapts_to_sizes else sys.maxsize
        wide = [spec.with_dtype(dtypes.for_sum(spec.dtype, length)) for spec in specs]
        start = of_last + [p.filled(0, spec) for spec in wide]
        xs = [stacks[var] for var in row_vars]
        found = flat.scan(step, start, xs, self._length, not self._reverse)
        of_first, totals, rows = graphs.cut(found, count, len(sums.carried))
        totals = [p.cast(total, spec.dtype) for total, spec in zip(totals, specs, strict=True)]
        stacks.update(zip(self._emitted, rows, strict=True))
        return [
            *sums.finish(totals, stacks),
            *graphs.expand(of_first, self._seeded[: len(self._first)]),
            *[None if var is None else stacks[var] for var in self._of_xs],
        ]


def _live_masks(
    body: Graph, active: Mask, seeded: Mask, consts: int, carries: int
) -> tuple[list[bool], list[bool]]:
    """Which inputs and outputs of the body lie, in some step, between `active` and `seeded`."""
    inputs, moving = graphs.settle(body, active, consts, carries, differentiably)
    useful = list(seeded)
    while True:
        reached = graphs.upstream(body, compress(body.outputs, useful), differentiably)
        carry = graphs.among(body.inputs[consts : consts + carries], reached)
        carry = graphs.either(carry, useful[:carries])
        if carry == useful[:carries]:
            return inputs, [a and b for a, b in zip(moving, useful, strict=True)]
        useful[:carries] = carry
