"""Drawing a model's first weights, each from a key that depends on the seed and its path alone.

Built-in initializers give the same bits however they are run, so each is run in the way that is
done soonest from a cold start: compiled if there is much to draw, and otherwise by NumPy. The
choice depends on the model alone, so that an equal model never compiles anything more.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier import ops, transforms
from ranvier.core import conversion, devices, dtypes, tracing
from ranvier.core.backend import Interpreter
from ranvier.core.cache import BoundedCache
from ranvier.core.dtypes import DType, at_least_float32
from ranvier.core.errors import ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn import initializers
from ranvier.nn.graph.description import is_built_in
from ranvier.nn.graph.execution import Need
from ranvier.nn.graph.feeding import checked_key
from ranvier.nn.graph.plan import Plan
from ranvier.nn.paths import nest
from ranvier.nn.scope import digest_of
from ranvier.nn.weights import Weights
from ranvier.ops.random.keys import KEY
from ranvier.transforms.debug import callback

# In units of NumPy's time to draw one value: its overhead for a tensor, and one compilation.
_OVERHEAD = 8_000
_COMPILATION = 1_000_000

_small_draws: BoundedCache[Hashable, Any] = BoundedCache(64)


def initial_weights(
    plan: Plan, needs: Mapping[str, Mapping[str, Need]], seed: int | Tensor, dtype: DType
) -> Weights:
    """The tensors that a survey of `plan` found it to need."""
    root = checked_key(seed) if getattr(seed, "shape", ()) else ops.random.key(seed)
    host_root = None if tracing.is_tracing() else np.asarray(root)
    counts = collections.Counter(
        need for group in needs.values() for need in group.values() if _is_ours(need)
    )

    def draw(path: str, need: Need, dtype: DType) -> Tensor:
        try:
            if host_root is None or not _is_ours(need):
                return _draw(need, dtype, root ^ digest_of(path))
            key = host_root ^ digest_of(path)
            work = counts[need] * (math.prod(need.shape) + _OVERHEAD)
            if work > _COMPILATION and not isinstance(need.init, initializers.Full):
                return _compiled(need, dtype)(key)
            # A copy, since whoever gets a tensor through DLPack can write to it.
            return conversion.from_array(np.array(_on_host(need, dtype, key), order="C"))
        except Exception as error:
            error.add_note(f"In the initializer of {path}: init(key, {need.shape}, {dtype}).")
            raise

    params, buffers = (
        {path: draw(path, need, kind) for path, need in needs[group].items()}
        for group, kind in (("params", dtype), ("buffers", at_least_float32(dtype)))
    )
    for hook in plan.hooks:
        if hook.on == "initial":
            prefix = next(f"{step.path}/" for step in plan.steps if step.layer is hook.layer)
            own = {
                p.removeprefix(prefix): x
                for p, x in (params | buffers).items()
                if p.startswith(prefix)
            }
            callback(hook.function, nest(own))
    return Weights(nest(params), nest(buffers), (), dtype)


def _is_ours(need: Need) -> bool:
    return isinstance(need.init, initializers.Initializer) and is_built_in(type(need.init))


def _draw(need: Need, dtype: DType, key: Tensor) -> Tensor:
    value = ops.asarray(need.init(key, need.shape, dtype))
    if value.shape != need.shape:
        raise ShapeError(f"An initializer gave shape {value.shape}, not {need.shape}.")
    return ops.astype(value, dtype) if dtypes.is_floating(value.dtype) else value


def _on_host(need: Need, dtype: DType, key: NDArray[np.uint32]) -> Any:
    """A draw by NumPy. A small one is all overhead, so it is kept for the next equal model."""
    if math.prod(need.shape) > _OVERHEAD:
        return _interpreted(need, dtype).run([key])[0]
    entry = (need, dtype, None if isinstance(need.init, initializers.Full) else key.tobytes())
    found = _small_draws.get(entry)
    if found is None:
        found = _small_draws.put(entry, _interpreted(need, dtype).run([key])[0])
    return found


@functools.lru_cache(maxsize=64)
def _compiled(need: Need, dtype: DType) -> Callable[..., Tensor]:
    return transforms.jit(lambda key: _draw(need, dtype, key))


@functools.lru_cache(maxsize=256)
def _interpreted(need: Need, dtype: DType) -> Interpreter:
    """Replaying a graph is twice as quick as running the function that made it."""
    graph = transforms.make_graph(lambda key: _draw(need, dtype, key))(KEY)
    assert not graph.constants, "Built-in initializers close over no tensors."
    return Interpreter(devices.backend_of("numpy"), graph, "numpy")
