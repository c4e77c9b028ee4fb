"""Summing a value of a loop's body over all steps, with as little work as possible in the loop."""

from collections.abc import Container, Iterable, Mapping, Sequence

from ranvier.core import primitives as p
from ranvier.core import tracing
from ranvier.core.graph import Equation, Var
from ranvier.core.tensor import Tensor
from ranvier.transforms import graphs

# The sum of one of these over the steps is the same operation on the sums of its operands.
_COMMUTING = frozenset([p.add, p.sub, p.neg, p.reshape, p.permute, p.concatenate, p.pad, p.convert])
_REARRANGING = frozenset([p.reshape, p.permute])


class StepSums:
    """A plan for summing each of `targets`, which are values of `equations`, over the steps.

    The loop must add up `carried` as it goes, and stack the rows of `stacked`. `finish` then gives
    the sums.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        targets: Sequence[Var | None],
        invariant: Container[Var],
    ) -> None:
        self._targets = targets
        self._makers = {var: equation for equation in equations for var in equation.outputs}
        self._invariant = invariant
        self._afterwards: list[Equation] = []
        self._merged: list[Equation] = []
        needed = dict.fromkeys(filter(None, targets))
        for equation in reversed(equations):
            if len(equation.outputs) == 1 and equation.outputs[0] in needed:
                if self._commutes(equation):
                    self._afterwards.insert(0, equation)
                    needed.update(dict.fromkeys(equation.inputs))
                    del needed[equation.outputs[0]]
                elif self._merges(equation):
                    self._merged.append(equation)
                    del needed[equation.outputs[0]]
        self.stacked = self._sources(var for e in self._merged for var in self._per_step(e))
        # The gradient of a bias sums rows that the gradient of its kernel has stacked anyway.
        for var in list(needed):
            maker = self._makers.get(var)
            is_sum = maker and maker.primitive is p.reduce and maker.params["op"] == "add"
            if maker and is_sum and self._sources(maker.inputs)[0] in self.stacked:
                self._merged.append(maker)
                del needed[var]
        self.carried = list(needed)

    def finish(self, totals: Sequence[Tensor], stacks: Mapping[Var, Tensor]) -> list[Tensor | None]:
        """The sum of each target, from the totals of `carried` and the stacks of `stacked`."""
        sums = dict(zip(self.carried, totals, strict=True))
        for equation in self._merged:
            with tracing.replaying(equation):
                sums[equation.outputs[0]] = self._merge(equation, stacks)
        found = graphs.compute(self._afterwards, sums, list(filter(None, self._targets)))
        return graphs.expand(found, [var is not None for var in self._targets])

    def _commutes(self, equation: Equation) -> bool:
        primitive, inputs, (output,), params, _ = equation
        if primitive is p.convert:
            # Only a narrowing can wait, or the sum would be taken with fewer digits.
            before, after = inputs[0].spec.dtype, output.spec.dtype
            return before.kind in "fc" and before.itemsize >= after.itemsize
        return primitive in _COMMUTING and not params.get("value")

    def _merges(self, equation: Equation) -> bool:
        """Whether one use of the primitive on the stacked operands can do the work of all steps."""
        primitive, inputs, _, params, _ = equation
        if primitive is p.scatter:
            base = self._makers.get(inputs[0])
            is_zero = base is not None and base.primitive is p.full and not base.params["value"]
            return is_zero and params["op"] == "add"
        return primitive is p.dot and not any(var in self._invariant for var in inputs)

    def _per_step(self, equation: Equation) -> Sequence[Var]:
        return equation.inputs[1:] if equation.primitive is p.scatter else equation.inputs

    def _route(self, var: Var) -> tuple[Var, list[Equation]]:
        """The value of which `var` is a rearrangement, and the equations that rearrange it."""
        route = []
        while (maker := self._makers.get(var)) and maker.primitive in _REARRANGING:
            route.append(maker)
            var = maker.inputs[0]
        return var, route[::-1]

    def _sources(self, variables: Iterable[Var]) -> list[Var]:
        return list(dict.fromkeys([self._route(var)[0] for var in variables]))

    def _stack(self, var: Var, stacks: Mapping[Var, Tensor]) -> Tensor:
        source, route = self._route(var)
        value = stacks[source]
        for equation in route:
            (value,), _ = equation.primitive.batch([value], [True], equation.params)
        return value

    def _transposed_stack(self, var: Var, stacks: Mapping[Var, Tensor]) -> Tensor:
        """The stack of `var` with its last axes swapped, which mostly undoes a swap in the body."""
        maker, rank = self._makers.get(var), var.spec.ndim
        swap = (*range(rank - 2), rank - 1, rank - 2)
        if maker and maker.primitive is p.permute and maker.params["axes"] == swap:
            return self._stack(maker.inputs[0], stacks)
        return p.matrix_transpose(self._stack(var, stacks))

    def _merge(self, equation: Equation, stacks: Mapping[Var, Tensor]) -> Tensor:
        primitive, inputs, (output,), params, _ = equation
        if primitive is p.dot:
            left = _steps_as_rows(self._transposed_stack(inputs[0], stacks))
            return p.dot(p.matrix_transpose(left), _steps_as_rows(self._stack(inputs[1], stacks)))
        operands = [self._stack(var, stacks) for var in self._per_step(equation)]
        if primitive is p.scatter:
            return p.scatter_add(p.filled(0, output.spec), *operands)
        return p.reduce(*operands, op="add", axes=(0, *[axis + 1 for axis in params["axes"]]))


def _steps_as_rows(x: Tensor) -> Tensor:
    """`(steps, *batch, rows, columns)` as `(*batch, steps * rows, columns)`."""
    steps, *batch, rows, columns = x.shape
    return p.reshape_to(p.move_axis(x, 0, len(batch)), (*batch, steps * rows, columns))
