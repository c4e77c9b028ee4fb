"""`jit`, and the two ways to look at what it would trace."""

import functools
import sys
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranvier.core import compilation, devices, dtypes, habits, tracing, tree
from ranvier.core.cache import BoundedCache
from ranvier.core.conversion import host_array, scalar_type
from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.core.graph import Graph
from ranvier.core.primitives import control
from ranvier.core.profile import Profile
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import staging
from ranvier.transforms.compiling import retraces
from ranvier.transforms.compiling.calls import Caller
from ranvier.transforms.compiling.patterns import Pattern, scalar_operand
from ranvier.transforms.compiling.retraces import Signature
from ranvier.transforms.compiling.static import Choice, ChosenArguments, snapshot
from ranvier.transforms.compiling.trimming import trim
from ranvier.transforms.reads import Reads, watching
from ranvier.transforms.staging import Function, LeafType, Staged

_ARRAYS = frozenset({Tensor, np.ndarray})
_TRACES_KEPT = 64


class _Trace(NamedTuple):
    """One trace of a function, with what it takes to recognise its arguments and to run it."""

    signature: Signature
    pattern: Pattern
    staged: Staged
    reads: Reads
    caller: Caller


class Jitted:
    """A function that is traced once for each type of arguments, and then runs compiled.

    Its first `constants` arguments are the same in many calls, as a model's weights are. Unless
    it `is_quiet`, it warns once if it keeps compiling for new shapes.
    """

    def __init__(
        self,
        fn: Function,
        static: Choice = (),
        backend: str | None = None,
        donate: Choice = (),
        constants: int = 0,
        is_quiet: bool = False,
    ) -> None:
        staging.wraps("jit", fn)(self)
        self._fn = fn
        self._static = ChosenArguments(fn, "static", static)
        self._donate = ChosenArguments(fn, "donate", donate)
        if both := self._static.places & self._donate.places:
            raise ArgumentError(
                f"The argument {max(both, key=str)!r} is in both static= and donate=. A static "
                "argument has no memory to give, so leave it out of one."
            )
        self._constants = constants
        self._backend = backend
        self._device: str | None = None
        self._traces: BoundedCache[Signature, _Trace] = BoundedCache(_TRACES_KEPT)
        self._latest: _Trace | None = None
        self._last_traced: Signature | None = None
        self._churn = None if is_quiet else retraces.Churn()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = tracing.state
        if state.trace is not None or state.watcher is not None:
            return self._within(args, kwargs)
        borrowed: list[Tensor] = []
        # Most calls are like the one before, and matching is quicker than flattening and hashing.
        if (
            (latest := self._latest) is not None
            and not self._static.places
            and latest.signature.mode == (state.records_lines, state.adapts_to_sizes)
            and (operands := latest.pattern.operands(args, kwargs, borrowed)) is not None
            and not (latest.reads.places and latest.reads.changed())
        ):
            trace, leaves = latest, operands
        else:
            trace, leaves = self._prepare(args, kwargs, _host_operand, borrowed)
        graph, captured, structure = trace.staged
        results = trace.caller(captured + leaves, self._backend and self._chosen(), borrowed)
        if trace.reads.places and graph.has_effects:
            trace.reads.settle()
        return structure.unflatten(results)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """How the backend runs the function on such arguments, which may be `Spec`s."""
        trace, leaves = self._prepare(args, kwargs, _without_data)
        return trace.caller.explain(trace.staged.captured + leaves, self._chosen())

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Run the function, and measure each of its kernels. Nothing is donated."""
        trace, leaves = self._prepare(args, kwargs, _host_operand, [])
        return trace.caller.profile(trace.staged.captured + leaves, self._chosen())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it is a decorated function, as Python's own are. Traces never travel."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Jitted, (self._fn, self._static.given, self._backend, self._donate.given)

    def __repr__(self) -> str:
        return f"jit({staging.name_of(self._fn)})"

    def _within(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call from a function that is being traced, or from a model that watches its inputs."""
        state = tracing.state
        # A kept trace would not show which sizes the code reads.
        own = self if state.size_reader is None else Jitted(self._fn, self._static.given)
        trace, leaves = own._prepare(args, kwargs, staging.to_operand)
        # A watcher may read the operands again, so none can be donated.
        if state.trace is not None or state.watcher is None or self._donate.places:
            return trace.staged.apply(leaves)
        graph, captured, structure = trace.staged
        run = functools.partial(trace.caller, captured + leaves, self._chosen(), ())
        results = state.watcher(control.remat, captured + leaves, {"body": graph}, run)
        if trace.reads.places and graph.has_effects:
            trace.reads.settle()
        return structure.unflatten(results)

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], convert: Function, *extra: Any
    ) -> tuple[_Trace, list[Tensor]]:
        """The trace for these arguments, and their leaves as its operands."""
        fixed: dict[int | str, Any] = {}
        settings: tuple[tuple[Any, Hashable], ...] = ()
        if self._static.places:
            args, kwargs, fixed = self._static.take(args, kwargs)
            settings = tuple([(place, snapshot(value)) for place, value in fixed.items()])
        leaves: list[Any]
        labels: Hashable
        if not kwargs and _ARRAYS.issuperset(map(type, args)):
            leaves, structure, labels = list(args), _flat_structure(len(args)), ()
        else:
            leaves, structure = tree.flatten((args, kwargs))
            labels = structure.labels()
        kinds: list[LeafType] = []
        for leaf in leaves:
            if type(leaf) is Tensor:
                kinds.append(leaf.spec)
                continue
            try:
                leaves[len(kinds)] = operand = convert(leaf, *extra)
            except DTypeError as error:
                name = staging.argument_name(structure, len(kinds))
                advice = " Name any other argument in static=."
                raise staging.not_a_tensor(name, leaf, advice) from error
            kinds.append(staging.leaf_type(leaf, operand))
        mode = tracing.state.records_lines, tracing.state.adapts_to_sizes
        signature = Signature(structure, tuple(kinds), settings, mode, labels)
        trace = self._latest
        if not trace or trace.signature != signature:
            trace = self._latest = self._traces.get(signature)
            if trace is None:
                if self._churn is not None and convert is _host_operand:
                    self._churn.note(staging.name_of(self._fn), signature)
                return self._trace(signature, fixed), leaves
        if trace.reads.places and (changed := trace.reads.changed()):
            trace = self._trace(signature, fixed, changed)
        return trace, leaves

    def _trace(
        self, signature: Signature, fixed: dict[int | str, Any], changed: str | None = None
    ) -> _Trace:
        if self._last_traced is not None:
            retraces.log(staging.name_of(self._fn), self._last_traced, signature, changed)
        self._last_traced, structure = signature, signature.structure
        compilation.count("traces")
        # The trace is reused by other callers, so it must not take this one's labels.
        with tracing.named_scope(""), watching(self._fn, fixed, structure) as reads:
            staged = _stage(self._fn, structure, signature.kinds, fixed)
        trace = _Trace(
            signature,
            Pattern(structure, signature.kinds),
            staged,
            reads,
            self._caller(staged, structure),
        )
        # Values of an enclosing trace mean nothing after it.
        if not any(isinstance(tensor, tracing.Tracer) for tensor in staged.captured):
            self._latest = self._traces.put(signature, trace)
        return trace

    def _caller(self, staged: Staged, structure: Structure) -> Caller:
        """What the function closes over is constant too."""
        first = len(staged.captured)
        has_roles = self._constants or self._donate.places
        arguments = [path[1] for path in structure.paths()] if has_roles else []
        constants = first + sum(place in range(self._constants) for place in arguments)
        donated = [i for i, place in enumerate(arguments, first) if place in self._donate.places]
        return Caller(staged.graph, constants, donated)

    def _chosen(self) -> str | None:
        """The device that `backend` names, if it was given."""
        if self._device is None and self._backend is not None:
            self._device = devices.resolve(self._backend)
        return self._device


@habits.with_keyword_advice
def jit(
    fn: Function, static: Choice = (), backend: str | None = None, donate: Choice = ()
) -> Jitted:
    """`fn`, compiled on first use for each combination of shapes and dtypes.

    Arguments and results are trees of tensors, arrays and numbers. A new value of a number compiles
    nothing. `static` gives the positions or names of arguments that reach `fn` as Python values,
    and for each value of which it is traced again, as it is when a global or closure variable that
    it reads has changed. `backend` fixes where it runs.

    `donate` gives the positions or names of arguments whose tensors the caller is done with. Their
    memory may hold a result, so that an update costs no copy, and any later use of them is an
    error. NumPy arrays, and memory that something else can still see, are never written.

    The result's `explain(*args)` says how the backend runs it, and `profile(*args)` times it.

    >>> scale = rv.jit(lambda x, factor: x * factor)
    >>> scale(rv.asarray([1.0, 2.0]), 3).tolist()
    [3.0, 6.0]
    """
    return Jitted(fn, static, backend, donate)


def make_graph(fn: Function, static: Choice = ()) -> Function:
    """The function that gives the `Graph` of `fn` for some arguments, which may be `Spec`s.

    >>> print(rv.make_graph(lambda x: -x)(rv.Spec((2,), rv.int32)))
    graph(v0: int32[2]):
      v1: int32[2] = neg(v0)
      return v1
    """
    chosen = ChosenArguments(fn, "static", static)

    @staging.wraps("make_graph", fn)
    def graph_of(*args: Any, **kwargs: Any) -> Graph:
        graph, captured, _ = _stage_abstractly(fn, *chosen.take(args, kwargs))
        return Graph(graph.inputs, graph.equations, graph.outputs, captured)

    return graph_of


def eval_shape(fn: Function, /, *args: Any, **kwargs: Any) -> Tree:
    """The result of `fn` as a tree of `Spec`s, with no arithmetic done. Arguments may be `Spec`s.

    >>> rv.eval_shape(lambda a, b: a @ b, rv.Spec((5, 3), rv.float32), rv.ones(3))
    float32[5]
    """
    staging.require_callable("eval_shape", fn)
    graph, _, structure = _stage_abstractly(fn, args, kwargs, {})
    return structure.unflatten(graph.output_specs)


def _stage_abstractly(
    fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any], fixed: dict[int | str, Any]
) -> Staged:
    leaves, structure = tree.flatten((args, kwargs))
    kinds: list[LeafType] = []
    for leaf in leaves:
        try:
            kinds.append(scalar_type(leaf) or staging.leaf_type(leaf, _without_data(leaf)))
        except DTypeError as error:
            raise staging.not_a_tensor(
                staging.argument_name(structure, len(kinds)), leaf
            ) from error
    return _stage(fn, structure, kinds, fixed)


def _stage(
    fn: Function, structure: Structure, kinds: Sequence[LeafType], fixed: dict[int | str, Any]
) -> Staged:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        return fn(
            *[fixed.get(place, arg) for place, arg in enumerate(args)],
            **{name: fixed.get(name, arg) for name, arg in kwargs.items()},
        )

    staged = staging.stage(call, structure, kinds)
    return staged._replace(graph=trim(staged.graph))


@functools.lru_cache(64)
def _flat_structure(count: int) -> Structure:
    """That of `count` positional arrays. Flattening them would take longer than a small call."""
    return tree.flatten(((0,) * count, {}))[1]


def _host_operand(leaf: Any, borrowed: list[Tensor]) -> Tensor:
    """`leaf` as an executable's argument. A plain array is not copied, and joins `borrowed`."""
    kind = type(leaf)
    if kind is np.ndarray and dtypes.is_supported(leaf.dtype):
        borrowed.append(Tensor(Spec(leaf.shape, leaf.dtype), leaf))
        return borrowed[-1]
    if kind in dtypes.WIDEST:
        return scalar_operand(leaf)
    if isinstance(leaf, tracing.Tracer):
        raise tracing.leaked(leaf)
    if isinstance(leaf, Tensor):
        return leaf
    array = host_array(leaf, where="an argument")
    return Tensor(Spec(array.shape, array.dtype), array)


def _without_data(leaf: Any) -> Tensor:
    """A tensor with the type and placement of `leaf`, whose data nobody will read."""
    if isinstance(leaf, Spec):
        return Tensor(leaf, None)
    return leaf if isinstance(leaf, Tensor) else _host_operand(leaf, [])
