"""Small tools for analysing, cutting and joining graphs."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import compress
from typing import TypeAlias, TypeVar

from ranvier.core import dtypes, passes, primitives, tracing
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.tensor import Tensor

Mask: TypeAlias = Sequence[bool]

# Whether a property, such as having a derivative, passes through an equation to or from a value.
Passes: TypeAlias = Callable[[Equation, Var], bool]

_Item = TypeVar("_Item")

_FLAT = frozenset(
    [primitives.stop_gradient, primitives.floor, primitives.round_, primitives.bitcast]
)


def always(_equation: Equation, _var: Var) -> bool:
    """Plain dependence, which passes through everything."""
    return True


def differentiably(equation: Equation, var: Var) -> bool:
    """Derivatives, which stop at integers and at piecewise constant operations."""
    return dtypes.is_inexact(var.spec.dtype) and equation.primitive not in _FLAT


def downstream(graph: Graph, inputs: Mask, through: Passes) -> set[Var]:
    """The values that may depend on the marked inputs. It does not look inside nested graphs."""
    reached = set(compress(graph.inputs, inputs))
    for equation in graph.equations:
        if not reached.isdisjoint(equation.inputs):
            reached.update([var for var in equation.outputs if through(equation, var)])
    return reached


def upstream(graph: Graph, targets: Iterable[Var], through: Passes) -> set[Var]:
    """The values on which `targets` may depend."""
    reached = set(targets)
    for equation in reversed(graph.equations):
        if not reached.isdisjoint(equation.outputs):
            reached.update([var for var in equation.inputs if through(equation, var)])
    return reached


def reached_outputs(graph: Graph, inputs: Mask, through: Passes) -> list[bool]:
    """Which outputs may depend on the marked inputs."""
    return among(graph.outputs, downstream(graph, inputs, through))


def settle(
    body: Graph, inputs: Mask, consts: int, carries: int, through: Passes
) -> tuple[list[bool], list[bool]]:
    """Which inputs and outputs of a loop's body depend on the marked operands in some step."""
    marked = list(inputs)
    while True:
        outputs = reached_outputs(body, marked, through)
        carry = either(marked[consts : consts + carries], outputs[:carries])
        if carry == marked[consts : consts + carries]:
            return marked, carry + outputs[carries:]
        marked[consts : consts + carries] = carry


def compute(
    equations: Sequence[Equation], known: Mapping[Var, Tensor], wanted: Sequence[Var]
) -> list[Tensor]:
    """The values of `wanted`, by applying those of `equations` that they need or with effects."""
    needed = passes.needed_equations(equations, wanted, known=known)
    return tracing.evaluate(Graph(known, needed, wanted), list(known.values()))


def share_captures(traces: Sequence[tracing.Traced]) -> tuple[list[Tensor], list[Graph]]:
    """All that any of `traces` captured, and their graphs, each made to take all of it first."""
    shared = {_identity(tensor): tensor for _, captured in traces for tensor in captured}
    graphs = []
    for graph, captured in traces:
        own: dict[object, Var] = {}
        aliases = {}
        for tensor, var in zip(captured, graph.inputs, strict=False):
            if own.setdefault(_identity(tensor), var) is not var:
                aliases[var] = own[_identity(tensor)]
        inputs = [own.get(key) or Var(tensor.spec) for key, tensor in shared.items()]
        equations = rename(graph.equations, aliases)
        outputs = [aliases.get(var, var) for var in graph.outputs]
        graphs.append(Graph([*inputs, *graph.inputs[len(captured) :]], equations, outputs))
    return list(shared.values()), graphs


def rename(equations: Sequence[Equation], names: Mapping[Var, Var]) -> Sequence[Equation]:
    """`equations`, reading `names[var]` wherever they read `var`."""
    if not names:
        return equations
    return [
        equation._replace(inputs=tuple([names.get(var, var) for var in equation.inputs]))
        for equation in equations
    ]


def among(variables: Iterable[Var], chosen: Container[Var]) -> list[bool]:
    """Which of `variables` are in `chosen`."""
    return [var in chosen for var in variables]


def either(first: Mask, second: Mask) -> list[bool]:
    """Where one mask or the other holds."""
    return [a or b for a, b in zip(first, second, strict=True)]


def expand(items: Iterable[_Item], mask: Mask) -> list[_Item | None]:
    """`items` in the places where `mask` holds, and None in the others. It undoes `compress`."""
    remaining = iter(items)
    return [next(remaining) if marked else None for marked in mask]


def cut(items: Sequence[_Item], *sizes: int) -> list[list[_Item]]:
    """`items` in consecutive pieces of `sizes`, and then the rest."""
    pieces, start = [], 0
    for size in sizes:
        pieces.append(list(items[start : start + size]))
        start += size
    return [*pieces, list(items[start:])]


def _identity(tensor: Tensor) -> object:
    # Several tracers can stand for one value.
    return tensor.variable if isinstance(tensor, tracing.Tracer) else id(tensor)
