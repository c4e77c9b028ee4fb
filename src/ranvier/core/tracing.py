"""Tracing: running a Python function on stand-ins for tensors, to record its graph."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ranvier.core import passes, stack
from ranvier.core.errors import TraceError
from ranvier.core.graph import Equation, Graph, Origin, Var
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor

if TYPE_CHECKING:
    from types import FrameType

    from ranvier.core.primitive import Primitive

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

#: Given a frame that reads a tracer's shape, that shape, and whether it reads it by `len`, gives
#: the shape that the frame sees.
SizeReader: TypeAlias = Callable[["FrameType", Shape, bool], Shape]


class _ThreadState(threading.local):
    trace: Trace | None = None
    origin = Origin()
    records_lines = False
    #: Whether sizes may choose how an operation is written, for speed or for precision.
    adapts_to_sizes = True
    #: Takes the place of `Primitive.bind`, for a model that follows what becomes of its inputs.
    watcher: Callable[..., list[Tensor]] | None = None
    size_reader: SizeReader | None = None

    def __init__(self) -> None:
        # Every operation and compiled call reads this state, and a thread's first read comes here.
        stack.require_room()


state = _ThreadState()


class Tracer(Tensor):
    """A tensor with a type and no data, which stands for a value of the graph being traced."""

    __slots__ = ("trace", "variable")

    def __init__(self, trace: Trace, var: Var) -> None:
        super().__init__(var.spec, None)
        self.trace = trace
        self.variable = var

    @property
    def shape(self) -> Shape:
        if state.size_reader is None:
            return self.spec.shape
        return state.size_reader(sys._getframe(1), self.spec.shape, False)

    @property
    def size(self) -> int:
        if state.size_reader is None:
            return self.spec.size
        return math.prod(state.size_reader(sys._getframe(1), self.spec.shape, False))

    def __len__(self) -> int:
        if state.size_reader is not None:
            state.size_reader(sys._getframe(1), self.spec.shape, True)
        return super().__len__()

    def _concrete(self, use: str) -> Tensor:
        if self.trace.finished:
            raise leaked(self)
        return self.trace.compute_now(self.variable, use)

    def __repr__(self) -> str:
        return f"Traced({self.spec})"


class ScalarTracer(Tracer):
    """A traced Python scalar. It has full precision until it meets a tensor and takes its type."""

    __slots__ = ()


class Traced(NamedTuple):
    """A graph, and the tensors that the function closed over, which are its first inputs."""

    graph: Graph
    captured: list[Tensor]


class Trace:
    """The record of one function's operations."""

    def __init__(self) -> None:
        self.finished = False
        self.equations: list[Equation] = []
        self.captured: dict[int, tuple[Tensor, Var]] = {}
        self.values: dict[Var, Tensor] = {}

    def var_of(self, tensor: Tensor) -> Var:
        """The graph's value for `tensor`. One from outside this trace becomes an input."""
        if isinstance(tensor, Tracer):
            if tensor.trace is self:
                return tensor.variable
            if tensor.trace.finished:
                raise leaked(tensor)
        if id(tensor) not in self.captured:
            var = Var(tensor.spec)
            self.captured[id(tensor)] = tensor, var
            if self.values:
                self.values[var] = tensor
        return self.captured[id(tensor)][1]

    def record(
        self,
        primitive: Primitive,
        operands: Sequence[Tensor],
        params: Mapping[str, Any],
        specs: Sequence[Spec],
    ) -> list[Tensor]:
        """Add an equation, and give tracers for its outputs."""
        inputs = tuple([self.var_of(operand) for operand in operands])
        outputs = tuple([Var(spec) for spec in specs])
        self.equations.append(Equation(primitive, inputs, outputs, params, _origin()))
        return [Tracer(self, var) for var in outputs]

    def splice(self, graph: Graph, given: Mapping[Var, Tensor]) -> list[Tensor]:
        """Add a copy of `graph`'s equations, which read `given`, and give its outputs."""
        outer = _origin()
        copies: dict[Var, Var] = {}
        for primitive, inputs, outputs, params, (scope, line) in graph.equations:
            operands = tuple([copies.get(var) or self.var_of(given[var]) for var in inputs])
            results = tuple([copies.setdefault(var, Var(var.spec)) for var in outputs])
            origin = Origin(scope or outer.scope, line or outer.line)
            self.equations.append(Equation(primitive, operands, results, params, origin))
        return [given[var] if var in given else Tracer(self, copies[var]) for var in graph.outputs]

    def compute_now(self, var: Var, use: str) -> Tensor:
        """Compute `var` now, which is possible if the trace was given its inputs' values."""
        if not self.values:
            raise TraceError(
                f"The value of a traced {var.spec} tensor is needed for {use}, but while a "
                "function is traced its tensors have only shapes and dtypes. Choose between "
                "values with rv.where or rv.cond, loop with rv.while_loop or rv.scan, print with "
                "rv.debug.print, or name the argument in jit's static=."
            )
        values = self.values
        with suspended():
            for step in passes.needed_equations(self.equations, [var], known=values, effects=False):
                operands = [values[operand]._concrete(use) for operand in step.inputs]
                results = step.primitive.bind(operands, step.params)
                values.update(zip(step.outputs, results, strict=True))
        return values[var]._concrete(use)


def trace(
    fn: Callable[..., Sequence[Tensor]],
    specs: Sequence[Spec],
    values: Sequence[Tensor] = (),
    record: Trace | None = None,
) -> Traced:
    """Record `fn`, which takes one tensor for each of `specs` and returns a list of tensors.

    With `values` for the arguments, `fn` may branch on tensors, and the graph holds for those
    values alone. `record` is a new trace to use, for a caller that has its own kind.
    """
    current = record or Trace()
    inputs = [Var(spec) for spec in specs]
    if values:
        current.values.update(zip(inputs, values, strict=True))
    outer, state.trace = state.trace, current
    try:
        outputs = [current.var_of(out) for out in fn(*[Tracer(current, var) for var in inputs])]
        equations = passes.needed_equations(current.equations, outputs)
        used = {var for equation in equations for var in equation.inputs}.union(outputs)
        captured = {var: tensor for tensor, var in current.captured.values() if var in used}
        return Traced(Graph([*captured, *inputs], equations, outputs), list(captured.values()))
    finally:
        state.trace = outer
        current.finished = True
        # A leaked tracer keeps its trace alive, which must not keep the user's data alive too.
        current.equations, current.captured, current.values = [], {}, {}


def evaluate(graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Apply `graph`'s primitives one by one: to the current trace if there is one, else at once."""
    values = dict(zip(graph.inputs, (*graph.constants, *arguments), strict=True))
    trace = state.trace if state.watcher is None else None  # A watcher must see each primitive.
    if trace is not None and all(var.spec is x.spec for var, x in values.items()):
        return trace.splice(graph, values)  # Every type in it has been checked before.
    return interpret(graph, (*graph.constants, *arguments), _bind)


def interpret(
    graph: Graph,
    inputs: Sequence[Tensor],
    apply: Callable[[Equation, list[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    """The outputs of `graph`, where `apply(equation, operands)` gives each equation's results."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for equation, dying in zip(graph.equations, passes.last_uses(graph), strict=True):
        with replaying(equation):
            results = apply(equation, [values[var] for var in equation.inputs])
        values.update(zip(equation.outputs, results, strict=True))
        for var in dying:
            del values[var]
    return [values[var] for var in graph.outputs]


def _bind(equation: Equation, operands: list[Tensor]) -> list[Tensor]:
    return equation.primitive.bind(operands, equation.params)


def is_tracing() -> bool:
    """Whether this thread is recording operations instead of running them."""
    return state.trace is not None


def leaked(tracer: Tracer) -> TraceError:
    """The error for a tracer used outside its trace."""
    return TraceError(
        f"A traced {tracer.spec} tensor was used outside the function that traced it, where it "
        "has no data. Return it from that function instead of storing it in a global, a list or "
        "an attribute, or passing it to another thread."
    )


def is_our_frame(frame: FrameType) -> bool:
    """Whether `frame` runs code of this package, and not a user's."""
    return frame.f_code.co_filename.startswith(_PACKAGE_FOLDER)


def _user_line() -> str:
    """The innermost line on the stack that is outside this package, as `path:number`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_our_frame(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def user_level() -> int:
    """The `stacklevel` at which the caller's warning names that line."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and is_our_frame(frame):
        frame, level = frame.f_back, level + 1
    return level


def _origin() -> Origin:
    """That of an operation traced now."""
    origin = state.origin
    return origin._replace(line=_user_line()) if state.records_lines and not origin.line else origin


@contextlib.contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, previous)


def suspended() -> contextlib.AbstractContextManager[None]:
    """Run operations at once, even inside a trace."""
    return _setting("trace", None)


def recording_lines() -> contextlib.AbstractContextManager[None]:
    """Note the user's line on each operation traced in this block."""
    return _setting("records_lines", True)


def for_any_size() -> contextlib.AbstractContextManager[None]:
    """Trace each operation in one way at every size, so that traces can be compared."""
    return _setting("adapts_to_sizes", False)


def reading_sizes(reader: SizeReader) -> contextlib.AbstractContextManager[None]:
    """Pass each shape that is read from a tracer in this block through `reader`."""
    return _setting("size_reader", reader)


def named_scope(name: str) -> contextlib.AbstractContextManager[None]:
    """Label the operations traced in this block, for errors and profiles."""
    return _setting("origin", state.origin._replace(scope=name))


def replaying(equation: Equation) -> contextlib.AbstractContextManager[None]:
    """Give the operations traced in this block the origin of `equation`, which they derive from."""
    scope, line = equation.origin
    return _setting("origin", Origin(scope or state.origin.scope, line or state.origin.line))
