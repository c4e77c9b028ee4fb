"""A graph compiled by XLA, and the `Executable` that calls it with tensors."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import Sharding

from ranvier.backends.xla import disk_cache
from ranvier.backends.xla.failures import refuse_after_fork, translated
from ranvier.backends.xla.faults import Faults
from ranvier.backends.xla.lowering import RULES, Lowering
from ranvier.backends.xla.options import compiler_options
from ranvier.backends.xla.rule import Array, Rule
from ranvier.core import compilation, ownership, tracing
from ranvier.core.backend import Bound, BoundFirst, Tensors
from ranvier.core.contents import buffer_of, host_values, placement_of
from ranvier.core.graph import Graph, Var
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

Prepared: TypeAlias = tuple[Sequence[Array], Mapping[str, Rule]]


class XlaCode:
    """Machine code for a graph. It takes buffers or NumPy arrays, and gives buffers.

    Outputs have `sharding`. So have the arguments, unless `inputs` gives other types and shardings
    for them, from which `prepare` then makes the graph's own, and the rules to lower it by. A call
    deletes the arguments that are the graph's state, and writes its outputs in their memory.
    """

    def __init__(
        self,
        graph: Graph,
        sharding: Sharding,
        inputs: Sequence[tuple[Spec, Sharding]] | None = None,
        prepare: Callable[[Sequence[Array]], Prepared] = lambda arguments: (arguments, RULES),
    ) -> None:
        refuse_after_fork()
        self._faults = Faults()
        self._takes_64_bits = any(spec.dtype.itemsize >= 8 for spec in graph.input_specs)

        def compute(*arguments: Array) -> tuple[list[Array], Array | None]:
            operands, rules = prepare(arguments)
            outputs = Lowering(rules, self._faults)(graph, operands)
            record, self._faults.record = self._faults.record, None
            return outputs, record

        compute.__name__ = disk_cache.name_for(graph)
        # The rules assume these settings, whatever the user's are.
        with (
            jax.enable_x64(True),
            jax.disable_jit(False),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            types = [
                jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=where)  # type: ignore[no-untyped-call]
                for spec, where in inputs or [(spec, sharding) for spec in graph.input_specs]
            ]
            donated = tuple(place for place, _ in graph.roles.overwrites)
            jitted = jax.jit(compute, out_shardings=sharding, donate_argnums=donated)
            lowered = jitted.lower(*types)
            try:
                self.compiled = lowered.compile(compiler_options(graph))
            except jax.errors.JaxRuntimeError as error:
                raise translated(error) from error

    def __call__(self, buffers: Sequence[Any]) -> list[Array]:
        refuse_after_fork()
        try:
            # Entering these scopes takes a sixth of a small call.
            if self._takes_64_bits or jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
                with jax.enable_x64(True), jax.disable_jit(False):
                    outputs, record = self.compiled(*buffers)
            else:
                outputs, record = self.compiled(*buffers)
            if record is not None:
                self._faults.raise_any(record)
        except jax.errors.JaxRuntimeError as error:
            raise translated(error) from error
        return outputs  # type: ignore[no-any-return]


class XlaExecutable(BoundFirst):
    """A whole graph as one XLA program, kept in the disk cache. Its state is donated."""

    def __init__(self, graph: Graph, device: str, sharding: Sharding) -> None:
        build = functools.partial(XlaCode, graph, sharding)
        self.code, self.from_disk = disk_cache.through(graph, build)
        self.roles = graph.roles
        self.device = device
        self.output_specs = graph.output_specs

    def bind(self, constants: Sequence[Tensor]) -> Bound:
        return _XlaBound(self, constants)

    def explain(self) -> str:
        text = self.code.compiled.as_text()
        return f"{self.device} runs this as one program, which XLA optimised to:\n{text}"


class LazyState:
    """The state that a call leaves on `where`. It becomes tensors only if it is looked at."""

    def __init__(
        self,
        where: object,
        specs: Sequence[Spec],
        arrays: list[Array],
        as_tensor: Callable[[Spec, Array], Tensor],
    ) -> None:
        self._where = where
        self._specs = specs
        self._as_tensor = as_tensor
        # One of these is empty, so that a tensor can be the only holder of its array.
        self._arrays = arrays
        self._tensors: list[Tensor] = []

    @staticmethod
    def unseen_on(where: object, state: Tensors) -> list[Array]:
        """The arrays of `state`, if a call left it on `where` and nobody has looked at it."""
        return state._arrays if type(state) is LazyState and state._where == where else []

    def __len__(self) -> int:
        return len(self._specs)

    def __iter__(self) -> Iterator[Tensor]:
        if arrays := self._arrays:
            self._tensors = list(map(self._as_tensor, self._specs, arrays))
            self._arrays = []
        return iter(self._tensors)


class _XlaBound(Bound):
    executable: XlaExecutable

    def __call__(
        self, state: Tensors, fresh: Sequence[Tensor], placement: str | None, spent: bool = False
    ) -> tuple[Tensors, list[Tensor]]:
        executable, device = self.executable, self.executable.device
        if not (spent and (arrays := LazyState.unseen_on(device, state))):
            arrays = _buffers(self._writable(state, spent), device) if state else []
        outputs = executable.code(
            [*_buffers(self.constants, device), *arrays, *_buffers(fresh, device)]
        )
        count, specs = len(arrays), executable.output_specs
        as_tensor = functools.partial(Tensor, placement=placement or device)
        results = list(map(as_tensor, specs[count:], outputs[count:]))
        return LazyState(
            device, specs[:count], outputs[:count], as_tensor
        ) if count else [], results

    def has_used_up(self, state: Tensors) -> bool:
        return any(isinstance(buffer_of(x), jax.Array) and buffer_of(x).is_deleted() for x in state)

    def _writable(self, state: Tensors, spent: bool) -> list[Tensor]:
        """`state`, with a copy of each part that somebody may still read. One call copies them."""
        tensors, device = list(state), self.executable.device
        shared = [
            place
            for place, x in enumerate(tensors)
            if placement_of(x) == device and not (spent and ownership.is_unshared(x))
        ]
        if shared:
            originals = [tensors[place] for place in shared]
            copy = compilation.executable_for(copying_graph(*[x.spec for x in originals]), device)
            for place, copied in zip(shared, copy(originals, device), strict=True):
                tensors[place] = copied
        return tensors


@functools.lru_cache(64)
def copying_graph(*specs: Spec) -> Graph:
    """The graph that copies tensors of these types."""
    inputs = [Var(spec) for spec in specs]
    return Graph(inputs, [], inputs)


def _buffers(tensors: Sequence[Tensor], device: str) -> list[Any]:
    return [buffer_of(x) if placement_of(x) == device else from_host(x) for x in tensors]


def from_host(tensor: Tensor) -> Any:
    """An argument for the call itself to send, which is quicker than `device_put`."""
    if isinstance(tensor, tracing.Tracer):
        raise tracing.leaked(tensor)
    # XLA may read it in place after the call has returned, when its owner may be changing it.
    return host_values(tensor).copy()
