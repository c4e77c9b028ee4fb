"""The graph: a function as plain data, with its printing and fingerprint."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ranvier.core.dtypes import NAMES
from ranvier.core.spec import Spec

if TYPE_CHECKING:
    from ranvier.core.primitive import Primitive
    from ranvier.core.tensor import Tensor

_T = TypeVar("_T")

_PLAIN_TYPES = (bool, int, float, complex, str, type(None), Spec)


class Var:
    """A value in a graph. It has a type and no name: names come from the order of printing."""

    __slots__ = ("spec",)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec


class Origin(NamedTuple):
    """Where an operation came from. It serves messages and profiles, and is in no fingerprint."""

    scope: str = ""
    line: str = ""


class Equation(NamedTuple):
    """One use of a primitive. `params` holds numbers, strings, dtypes, specs, graphs and tuples."""

    primitive: Primitive
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    params: Mapping[str, Any]
    origin: Origin = Origin()


class Roles(NamedTuple):
    """How many of a graph's inputs are constant, and how many after those are state.

    A constant is the same in many calls, so work on it alone may be done once. State has its next
    value in the graph's first outputs, which may be written over it. The other inputs are fresh.
    """

    constant: int = 0
    state: int = 0

    @property
    def overwrites(self) -> tuple[tuple[int, int], ...]:
        """The number of each input that is state, with that of the output that replaces it."""
        return tuple((self.constant + place, place) for place in range(self.state))

    def split(self, inputs: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T]]:
        """The constant, the state and the fresh ones among `inputs`."""
        end = self.constant + self.state
        return inputs[: self.constant], inputs[self.constant : end], inputs[end:]


class Graph:
    """A traced function: inputs, equations in the order they run, and outputs.

    `constants` are the values of the first inputs, where the function closed over arrays.
    Transforms and backends work on graphs with none, and pass such arrays as arguments.

    >>> print(rv.make_graph(lambda x: x * x)(rv.Spec((3,), rv.float32)))
    graph(v0: float32[3]):
      v1: float32[3] = mul(v0, v0)
      return v1
    """

    def __init__(
        self,
        inputs: Iterable[Var],
        equations: Iterable[Equation],
        outputs: Iterable[Var],
        constants: Iterable[Tensor] = (),
        roles: Roles = Roles(),  # noqa: B008 - It is immutable.
    ) -> None:
        self.inputs = tuple(inputs)
        self.equations = tuple(equations)
        self.outputs = tuple(outputs)
        self.constants = tuple(constants)
        self.roles = roles

    @property
    def input_specs(self) -> list[Spec]:
        """The type of each input."""
        return [var.spec for var in self.inputs]

    @property
    def output_specs(self) -> list[Spec]:
        """The type of each output."""
        return [var.spec for var in self.outputs]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hex hash of the structure and constants, equal in every process."""
        digest = hashlib.sha256("\n".join(self._lines(nested=False)).encode())
        for constant in self.constants:
            digest.update(np.asarray(constant).tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def has_effects(self) -> bool:
        """Whether running the graph does anything besides computing its outputs."""
        return any(map(has_effects, self.equations))

    def walk(self) -> Iterator[Equation]:
        """Every equation, those of nested graphs included."""
        for equation in self.equations:
            yield equation
            for graph in nested_graphs(equation.params):
                yield from graph.walk()

    def __repr__(self) -> str:
        return "\n".join(self._lines(nested=True))

    def _lines(self, nested: bool) -> Iterator[str]:
        names: dict[Var, str] = {}

        def declare(variables: Sequence[Var]) -> str:
            for var in variables:
                names[var] = f"v{len(names)}"
            return ", ".join([f"{names[var]}: {var.spec}" for var in variables])

        fixed = len(self.constants)
        constants = declare(self.inputs[:fixed])
        yield f"graph({declare(self.inputs[fixed:])}):"
        if fixed:
            yield f"  {constants} = constants"
        if overwrites := self.roles.overwrites:
            yield f"  state {', '.join([names[self.inputs[place]] for place, _ in overwrites])}"
        for primitive, inputs, outputs, params, _ in self.equations:
            arguments = [names[var] for var in inputs]
            arguments += [f"{name}={_format(params[name], nested)}" for name in sorted(params)]
            target = f"{declare(outputs)} = " if outputs else ""
            yield f"  {target}{primitive.name}({', '.join(arguments)})"
            for graph in nested_graphs(params) if nested else ():
                yield from (f"    {line}" for line in graph._lines(nested))
        yield f"  return {', '.join([names[var] for var in self.outputs])}"


def nested_graphs(params: Mapping[str, Any]) -> Iterator[Graph]:
    """The graphs among an equation's parameters."""
    for name in sorted(params):
        value = params[name]
        for item in value if type(value) is tuple else (value,):
            if isinstance(item, Graph):
                yield item


def has_effects(equation: Equation) -> bool:
    """Whether `equation` must run even if nothing uses its outputs."""
    return equation.primitive.has_effects or any(
        graph.has_effects for graph in nested_graphs(equation.params)
    )


def params_key(params: Mapping[str, Any]) -> str:
    """A string that is equal for equal parameters. Unlike `==`, it tells -0.0 from 0.0."""
    return ",".join([f"{name}={_format(params[name], False)}" for name in sorted(params)])


def _format(value: object, nested: bool) -> str:
    if type(value) in _PLAIN_TYPES:
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join([_format(item, nested) for item in value])})"
    if isinstance(value, np.dtype):
        return NAMES[value]
    if isinstance(value, Graph):
        return "<graph>" if nested else value.fingerprint
    raise TypeError(f"A graph holds plain data only, not {value!r} of {type(value)}.")
