"""A graph compiled by XLA, and the `Executable` that calls it with tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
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
        self.program, self.from_disk = disk_cache.through(graph, build)
        self.roles = graph.roles
        self.device = device
        self.output_specs = graph.output_specs

    def bind(self, constants: Sequence[Tensor]) -> Bound:
        return _XlaBound(self, constants)

    def explain(self) -> str:
        text = self.program.compiled.as_text()
        return f"{self.device} runs this as one program, which XLA optimised to:\n{text}"


class _XlaBound(Bound):
    executable: XlaExecutable

    def __call__(
        self, state: Tensors, fresh: Sequence[Tensor], placement: str | None, spent: bool = False
    ) -> tuple[Tensors, list[Tensor]]:
        executable, device = self.executable, self.executable.device
        writable = self._writable(state, spent) if state else []
        arguments = [*self.constants, *writable, *fresh]
        buffers = [buffer_of(x) if placement_of(x) == device else from_host(x) for x in arguments]
        label = placement or device
        outputs = zip(executable.output_specs, executable.program(buffers), strict=True)
        results = [Tensor(spec, data, label) for spec, data in outputs]
        return results[: len(state)], results[len(state) :]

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
            copy = compilation.executable_for(identity(*[x.spec for x in originals]), device)
            for place, copied in zip(shared, copy(originals, device), strict=True):
                tensors[place] = copied
        return tensors


@functools.lru_cache(64)
def identity(*specs: Spec) -> Graph:
    """The graph that copies tensors of these types."""
    inputs = [Var(spec) for spec in specs]
    return Graph(inputs, [], inputs)


def from_host(tensor: Tensor) -> Any:
    """An argument for the call itself to send, which is quicker than `device_put`."""
    if isinstance(tensor, tracing.Tracer):
        raise tracing.leaked(tensor)
    # XLA may read it in place after the call has returned, when its owner may be changing it.
    return host_values(tensor).copy()
