"""Devices, data and un-jitted operations on XLA."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from ranvier.backends.xla import disk_cache
from ranvier.backends.xla.failures import refuse_after_fork, translated
from ranvier.backends.xla.program import XlaCode, XlaExecutable
from ranvier.core import primitives
from ranvier.core.backend import Backend, Executable
from ranvier.core.cache import BoundedCache
from ranvier.core.graph import Equation, Graph, Var, params_key
from ranvier.core.primitive import HEAVY, Primitive
from ranvier.core.spec import Spec


class XlaBackend(Backend):
    """Runs graphs on this process's JAX devices.

    A buffer is a `jax.Array`, except that a scalar constant stays a NumPy array: it is sent with
    the call that uses it, so that constants of different values share one program.
    """

    on_host = False
    replaces = HEAVY

    def __init__(self) -> None:
        self._shardings: dict[str, Sharding] = {}
        found = {jax.default_backend(): jax.local_devices()}
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
            found["cpu"] = jax.local_devices(backend="cpu")
        for platform, devices in found.items():
            for number, device in enumerate(devices):
                placed = jax.device_put(np.zeros(0, np.uint8), device)
                self._shardings[f"{platform}:{number}"] = placed.sharding
        self._compiled: BoundedCache[object, XlaCode] = BoundedCache(2048)

    def devices(self) -> list[str]:
        return [f"{self.name}:{device}" for device in self._shardings]

    def resolve(self, device: str) -> str | None:
        matches = (name for name in self.devices() if f"{name}:".startswith(f"{device}:"))
        return next(matches, None)

    def put(self, array: NDArray[Any], device: str) -> Any:
        refuse_after_fork()
        try:
            with jax.enable_x64(True):
                # On the CPU, JAX takes over the memory of an aligned array instead of copying it.
                return jax.device_put(array.copy(), self._sharding(device))
        except jax.errors.JaxRuntimeError as error:
            raise translated(error) from error

    def get(self, buffer: Any) -> NDArray[Any]:
        try:
            return np.asarray(buffer)
        except jax.errors.JaxRuntimeError as error:
            raise translated(error) from error

    def wait(self, buffer: Any) -> None:
        try:
            if isinstance(buffer, jax.Array):
                buffer.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            raise translated(error) from error

    def run(
        self, primitive: Primitive, buffers: Sequence[Any], params: Mapping[str, Any], device: str
    ) -> Sequence[Any]:
        if primitive is primitives.full:
            spec = params["spec"]
            scalar = np.asarray(params["value"], spec.dtype)
            if not spec.ndim:
                return [scalar]
            return self.run(primitives.broadcast, [scalar], {"shape": spec.shape}, device)
        types = tuple([(buffer.shape, buffer.dtype) for buffer in buffers])
        key = (primitive, types, params_key(params), device)
        code = self._compiled.get(key)
        if code is None:
            graph = _graph_of(primitive, [Spec(*pair) for pair in types], params)
            code = self._compiled.put(key, XlaCode(graph, self._sharding(device)))
        return code(buffers)

    def compile(self, graph: Graph, device: str) -> Executable:
        return XlaExecutable(graph, device, self._sharding(device))

    def describe(self) -> dict[str, str]:
        return {"JAX": jax.__version__, "cache": disk_cache.folder()}

    def _sharding(self, device: str) -> Sharding:
        return self._shardings[device.partition(":")[2]]


def _graph_of(primitive: Primitive, specs: Sequence[Spec], params: Mapping[str, Any]) -> Graph:
    inferred = primitive.infer(*specs, **params)
    inputs = tuple(map(Var, specs))
    outputs = tuple(map(Var, [inferred] if isinstance(inferred, Spec) else inferred))
    return Graph(inputs, [Equation(primitive, inputs, outputs, params)], outputs)
