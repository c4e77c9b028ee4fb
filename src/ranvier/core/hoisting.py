"""Splitting a graph into the work on its constants alone, and what is left for each call.

The split changes no bit, since a primitive's result depends on its operands alone.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ranvier.core import dtypes, passes
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Origin, Roles, Var, has_effects, nested_graphs
from ranvier.core.primitives import control
from ranvier.core.spec import Spec

#: A backend's `with_packing`.
Packing: TypeAlias = Callable[[Equation, Sequence[bool]], Graph | None]

# These cost nothing where they are used, so what they read is kept in their place.
_VIEWS = frozenset({"reshape", "broadcast", "slice", "split", "windows", "stop_gradient"})
# These give the same before a widening as after it.
_MOVES = frozenset({"reshape", "permute", "slice", "stop_gradient", "gather"})
_NARROW = (dtypes.bfloat16, dtypes.float16, dtypes.int8)
# These decide when something happens, or whether it does.
_UNMOVABLE = frozenset({"check_index", "barrier"})
# A value is kept only if it has about the size of the constants behind it, and not of a batch.
_MOST_GROWTH = 2


class Parts(NamedTuple):
    """`once` goes from a graph's constants to those of `each`, which does the rest."""

    once: Graph
    each: Graph


def split(graph: Graph, packing: Packing) -> Parts | None:
    """The two parts of `graph`, or None if nothing would be gained."""
    constants, state, fresh = graph.roles.split(graph.inputs)
    if all(var.spec.size <= 1 for var in constants) or not (state or fresh):
        return None
    splitter = _Splitter(constants, packing)
    equations, outputs = splitter.remainder(graph, graph.inputs)
    kept = _free_values([(equations, outputs)], [*state, *fresh])
    if set(kept) <= set(constants):
        return None
    once = Graph(constants, passes.needed_equations(splitter.early, kept), kept)
    roles = Roles(len(kept), len(state))
    return Parts(once, Graph([*kept, *state, *fresh], equations, outputs, roles=roles))


_Body: TypeAlias = tuple[list[Equation], list[Var]]


class _Splitter:
    """Copies equations, and notes those that could run before any call."""

    def __init__(self, constants: Iterable[Var], packing: Packing) -> None:
        self._packing = packing
        self.early: list[Equation] = []
        # The constants behind each value that could be made early. A literal has none.
        self._sources = {var: frozenset([var]) for var in constants}
        # Those of them that are worth keeping in memory.
        self._kept = set(self._sources)
        # For each of them that is a narrow value widened to float32, that value.
        self._narrow: dict[Var, Var] = {}

    def remainder(self, graph: Graph, inputs: Sequence[Var]) -> _Body:
        """The equations of `graph` that are left, given the kept values, and its outputs."""
        equations: list[Equation] = []
        outputs = self._copy(graph, inputs, equations, Origin())
        return passes.needed_equations(equations, outputs, known=self._kept), outputs

    def _copy(
        self, graph: Graph, inputs: Sequence[Var], copies: list[Equation], origin: Origin
    ) -> list[Var]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for equation in graph.equations:
            copy = equation._replace(
                inputs=tuple([values[var] for var in equation.inputs]),
                outputs=tuple([Var(var.spec) for var in equation.outputs]),
                origin=equation.origin if any(equation.origin) else origin,
            )
            values.update(zip(equation.outputs, self._add(copy, copies), strict=True))
        return [values[var] for var in graph.outputs]

    def _add(self, equation: Equation, copies: list[Equation]) -> Sequence[Var]:
        primitive, inputs, _, params, origin = equation
        if primitive.name in _MOVES and inputs[0] in self._narrow:
            return self._widened_later(equation, copies)
        is_constant = [bool(self._sources.get(var)) for var in inputs]
        if self._can_run_early(equation):
            self._note_early(equation)
        elif any(is_constant):
            if primitive in (control.scan, control.while_):
                equation = self._loop(equation)
            elif primitive in (control.remat, control.custom_vjp):
                return self._copy(params["body"], inputs, copies, origin)
            else:
                if primitive is p.dot:
                    inputs = (inputs[0], self._narrow.get(inputs[1], inputs[1]))
                packed = self._packing(equation._replace(inputs=inputs), is_constant)
                if packed is not None:
                    return self._copy(packed, inputs, copies, origin)
        copies.append(equation)
        return equation.outputs

    def _widened_later(self, move: Equation, copies: list[Equation]) -> Sequence[Var]:
        """Move the narrow value and widen the result, so that no wide copy of a table is kept."""
        narrow, (result,) = self._narrow[move.inputs[0]], move.outputs
        moved = Var(Spec(result.spec.shape, narrow.spec.dtype))
        early = move._replace(inputs=(narrow, *move.inputs[1:]), outputs=(moved,))
        inputs, params = tuple(self._add(early, copies)), {"dtype": result.spec.dtype}
        return self._add(move._replace(primitive=p.convert, inputs=inputs, params=params), copies)

    def _can_run_early(self, equation: Equation) -> bool:
        return (
            all(var in self._sources for var in equation.inputs)
            and equation.primitive.name not in _UNMOVABLE
            and not any(nested_graphs(equation.params))
            and not has_effects(equation)
        )

    def _note_early(self, equation: Equation) -> None:
        sources = frozenset[Var]().union(*[self._sources[var] for var in equation.inputs])
        self._sources.update(dict.fromkeys(equation.outputs, sources))
        self.early.append(equation)
        if equation.primitive is p.convert and sources:
            (old,), (new,) = equation.inputs, equation.outputs
            if old.spec.dtype in _NARROW and new.spec.dtype == dtypes.float32:
                self._narrow[new] = old
        sizes = [var.spec.size for var in sources]
        is_small = 0 < sum(var.spec.size for var in equation.outputs) <= _MOST_GROWTH * sum(sizes)
        # Arithmetic on scalars alone would not repay its compile.
        if is_small and max(sizes) > 1 and equation.primitive.name not in _VIEWS:
            self._kept.update(equation.outputs)

    def _loop(self, loop: Equation) -> Equation:
        """`loop`, given as operands the kept values that its graphs would have made."""
        count = loop.params["consts"]
        changing = [Var(var.spec) for var in loop.params["body"].inputs[count:]]
        bodies = {
            name: self.remainder(graph, [*loop.inputs[:count], *changing])
            for name, graph in loop.params.items()
            if isinstance(graph, Graph)
        }
        given = _free_values(bodies.values(), changing)
        graphs = {name: Graph([*given, *changing], *body) for name, body in bodies.items()}
        params = {**loop.params, **graphs, "consts": len(given)}
        return loop._replace(inputs=(*given, *loop.inputs[count:]), params=params)


def _free_values(bodies: Iterable[_Body], inputs: Iterable[Var]) -> list[Var]:
    """What `bodies` use and do not make, other than `inputs`, in the order of first use."""
    used: list[Var] = []
    made = set(inputs)
    for equations, outputs in bodies:
        used += [var for equation in equations for var in equation.inputs] + outputs
        made.update(var for equation in equations for var in equation.outputs)
    return [var for var in dict.fromkeys(used) if var not in made]
