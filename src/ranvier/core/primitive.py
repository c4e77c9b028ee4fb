"""What a primitive is, and how a call to one reaches a trace or a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ranvier.core import devices, tracing
from ranvier.core.errors import AllocationError, UnsupportedError
from ranvier.core.graph import Equation, Graph
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

# A tangent or cotangent of None is zero, which costs no work.
Tangents: TypeAlias = Sequence[Tensor | None]

PRIMITIVES: dict[str, Primitive] = {}

#: The primitives with a `portable` form, which a backend meets only if it `replaces` them.
HEAVY = frozenset({"attention", "attention_grad", "quantized_product", "top_k"})


class Primitive:
    """An operation that backends implement, with its rules for types, derivatives and batching.

    Operands are tensors whose shapes and dtypes already agree: promotion and broadcasting happen
    before a primitive is called. Each subclass gives its methods the operands and keyword
    parameters of its own operation.
    """

    has_effects = False  # Whether it must run even if nothing uses its results.
    has_many_results = False  # Whether `transpose` takes a list of cotangents.

    def __init__(self, name: str) -> None:
        self.name = name
        PRIMITIVES[name] = self

    def __call__(self, *operands: Tensor, **params: Any) -> Tensor:
        """Apply a primitive that has one result."""
        (result,) = self.bind(operands, params)
        return result

    def bind(self, operands: Sequence[Tensor], params: Mapping[str, Any]) -> list[Tensor]:
        """Record the operation if a function is being traced, and otherwise run it."""
        if (watcher := tracing.state.watcher) is not None:
            return watcher(self, operands, params)
        inferred = self.infer(*[operand.spec for operand in operands], **params)
        specs = (inferred,) if isinstance(inferred, Spec) else inferred
        trace = tracing.state.trace
        if trace is not None:
            return trace.record(self, operands, params, specs)
        placement = devices.common_placement(operands)
        device = placement or devices.default_device()
        backend = devices.backend_of(device)
        if backend.replaces is not HEAVY:
            if self.name in HEAVY - backend.replaces:
                return list(self.portable(*operands, **params))
            params = _spelled_out_in(params, backend.replaces)
        buffers = [backend.buffer_on(operand, device) for operand in operands]
        try:
            results = backend.run(self, buffers, params, device)
        except MemoryError as error:
            size = sum(spec.nbytes for spec in specs) / 2**30
            raise AllocationError(
                f"There is not enough memory for {self.name} to make {list(specs)} "
                f"({size:,.1f} GiB). Check the shapes, or work in smaller batches."
            ) from error
        placement = placement or devices.implied_placement(device)
        return [Tensor(spec, data, placement) for spec, data in zip(specs, results, strict=True)]

    def infer(self, *args: Any, **params: Any) -> Spec | Sequence[Spec]:
        """The types of the results, from the operands' specs. Raises if they do not fit."""
        raise NotImplementedError

    def portable(self, *args: Any, **params: Any) -> Sequence[Tensor]:
        """The results of a heavy primitive, from its operands, by way of plainer ones."""
        raise NotImplementedError

    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Tangents]:
        """The results and their tangents. It is called only if some tangent is not None.

        A primitive with one result defines `tangent` instead.
        """
        out = self(*primals, **params)
        return [out], [self.tangent(tangents, out, *primals, **params)]

    def tangent(self, *args: Any, **params: Any) -> Tensor | None:
        """The tangent of the result, from `(tangents, result, *operands)`.

        It must be linear in `tangents`: reverse mode runs it backwards through `transpose`.
        """
        raise UnsupportedError(f"{self.name} has no derivative. Wrap it in rv.stop_gradient.")

    def transpose(self, *args: Any, **params: Any) -> Tangents:
        """A cotangent for each operand, from `(cotangent, *operands)`.

        An operand in which the primitive is linear comes as its `Spec`, and the others as tensors.
        With several results, `cotangent` is a list that may hold None.
        """
        raise UnsupportedError(f"{self.name} is not linear, so reverse mode cannot transpose it.")

    def batch(
        self, operands: Sequence[Tensor], batched: Sequence[bool], params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        """The results for a batch, and which of them have the batch axis, which is always first.

        It is called only if some operand is batched. A primitive that is content to see every
        operand batched defines `stacked` instead.
        """
        broadcast = PRIMITIVES["broadcast"]  # A subclass, so its file imports this one.
        size = batch_size(operands, batched)
        stacked = [
            operand if has_axis else broadcast(operand, shape=(size, *operand.shape))
            for operand, has_axis in zip(operands, batched, strict=True)
        ]
        results = self.stacked(*stacked, **params)
        results = [results] if isinstance(results, Tensor) else results
        return results, [True] * len(results)

    def stacked(self, *args: Any, **params: Any) -> Tensor | Sequence[Tensor]:
        """The result for operands that all have a leading batch axis.

        This default suits primitives that treat leading axes alike.
        """
        return self.bind(args, params)

    def __reduce__(self) -> tuple[Any, ...]:
        return primitive_named, (self.name,)

    def __repr__(self) -> str:
        return self.name


class Linear(Primitive):
    """A primitive that is linear in its first operand, and has no derivative in the others."""

    def tangent(
        self, tangents: Tangents, _out: Tensor, _x: Tensor, *rest: Tensor, **params: Any
    ) -> Tensor | None:
        return None if tangents[0] is None else self(tangents[0], *rest, **params)


class Bilinear(Primitive):
    """A primitive that is linear in each of its two operands."""

    def tangent(
        self, tangents: Tangents, _out: Tensor, x: Tensor, y: Tensor, **params: Any
    ) -> Tensor | None:
        dx, dy = tangents
        return add_tangents(
            None if dx is None else self(dx, y, **params),
            None if dy is None else self(x, dy, **params),
        )


def spelled_out(graph: Graph, replaced: frozenset[str]) -> Graph:
    """`graph` with the portable form of each heavy primitive that is not `replaced`."""
    lacking = HEAVY - replaced
    if not lacking or not any(equation.primitive.name in lacking for equation in graph.walk()):
        return graph

    def apply(equation: Equation, operands: list[Tensor]) -> Sequence[Tensor]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in lacking:
            return primitive.portable(*operands, **params)
        return primitive.bind(operands, _spelled_out_in(params, replaced))

    plain = tracing.trace(lambda *xs: tracing.interpret(graph, xs, apply), graph.input_specs).graph
    return Graph(plain.inputs, plain.equations, plain.outputs, roles=graph.roles)


def _spelled_out_in(params: Mapping[str, Any], replaced: frozenset[str]) -> dict[str, Any]:
    return {
        name: spelled_out(value, replaced) if isinstance(value, Graph) else value
        for name, value in params.items()
    }


def batch_size(operands: Sequence[Tensor], batched: Sequence[bool]) -> int:
    """The size of the batch axis, which at least one of `operands` has."""
    return operands[list(batched).index(True)].shape[0]


def add_tangents(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The sum of two tangents, either of which may be None."""
    if first is None or second is None:
        return second if first is None else first
    return first + second


def primitive_named(name: str) -> Primitive:
    """The primitive that a pickle names."""
    return PRIMITIVES[name]
