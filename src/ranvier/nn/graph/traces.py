"""The work that equal models share: traces of inference, and surveys of their weights."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import tree
from ranvier.core.cache import BoundedCache
from ranvier.core.contents import host_values
from ranvier.core.dtypes import DType
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.nn import checks
from ranvier.nn.graph.execution import Survey, check_type, forward, survey
from ranvier.nn.graph.feeding import by_name
from ranvier.nn.graph.plan import Plan
from ranvier.nn.weights import Weights
from ranvier.transforms.compiled import Jitted
from ranvier.transforms.reads import Reads, watching

_shared: BoundedCache[Hashable, Traces] = BoundedCache(32)


def traces_for(plan: Plan, cache_key: Hashable | None) -> Traces:
    """The traces of an equal model if there was one lately, else new ones."""
    if cache_key is None:
        return Traces(plan)
    return _shared.get(cache_key) or _shared.put(cache_key, Traces(plan))


def _inference(plan: Plan, dtype: DType) -> Jitted:
    def predict(params: Any, buffers: Any, x: Any) -> Any:
        return forward(plan, Weights(params, buffers, (), dtype), x).output

    return Jitted(predict, constants=2)


class Traces:
    """What has been traced for one plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._surveys: BoundedCache[Hashable, tuple[Survey, Reads]] = BoundedCache(8)
        self._jitted: dict[DType, Jitted] = {}

    def infer(self, weights: Weights, x: Any) -> Any:
        """The compiled output."""
        dtype = check_type(weights).dtype
        if dtype not in self._jitted:
            self._jitted[dtype] = _inference(self._plan, dtype)
        return self._jitted[dtype](weights.params, weights.buffers, x)

    def survey(self, example: Any, dtype: DType) -> Survey:
        """What the model needs and gives for inputs like `example`."""
        specs = specs_of(self._plan, example)
        key = (dtype, *sorted(specs.items()))
        found = self._surveys.get(key)
        if found is None or found[1].changed():
            with watching(self._plan) as reads:
                found = survey(self._plan, specs, dtype, debug=False), reads
            self._surveys.put(key, found)
        return found[0]

    def predict(self, weights: Weights, x: Any, batch_size: int | None) -> Any:
        """The output for any form of input: tensors if it holds a tensor, else NumPy arrays."""
        check_type(weights)  # First, in case the two were swapped.
        inputs = by_name(self._plan, x)
        on_host = not any(isinstance(value, Tensor) for value in inputs.values())
        outputs = []
        for batch in _batches(inputs, batch_size):
            output = self.infer(weights, batch)
            outputs.append((batch, to_numpy(output) if on_host else output))
        if len(outputs) == 1:
            return outputs[0][1]
        for batch, output in outputs:
            _check_rows(output, next(iter(batch.values())).shape[0])
        join = np.concatenate if on_host else ops.concat
        return tree.map(lambda *parts: join(parts), *(output for _, output in outputs))


def specs_of(plan: Plan, example: Any) -> dict[str, Spec]:
    """The type of each input in `example`."""
    return {
        name: Spec(value.shape, value.dtype if value.dtype.isnative else value.dtype.newbyteorder())
        for name, value in by_name(plan, example).items()
    }


def to_numpy(output: Any) -> Any:
    """A tree of tensors as arrays that the caller may change. Traced values stay as they are."""
    if type(output) is Tensor:
        return host_values(output).copy()
    return tree.map(lambda x: to_numpy(x) if type(x) is Tensor else x, output)


def _batches(inputs: dict[str, Any], size: int | None) -> list[dict[str, Any]]:
    if size is None:
        return [inputs]
    if not checks.is_integer(size) or size < 1:
        raise ArgumentError(f"batch_size must be a positive integer or None, but is {size!r}.")
    lengths = {value.shape[:1] for value in inputs.values()}
    if len(lengths) != 1 or lengths == {()}:
        shapes = {name: value.shape for name, value in inputs.items()}
        raise ShapeError(f"To be cut into batches, inputs need equal first axes, not {shapes}.")
    return [
        {name: value[start : start + size] for name, value in inputs.items()}
        for start in range(0, max(lengths.pop()[0], 1), size)
    ]


def _check_rows(output: Any, rows: int) -> None:
    for value in tree.leaves(output):
        if value.shape[:1] != (rows,):
            raise ShapeError(
                f"A batch of {rows} rows gave an output of shape {value.shape}, so the batches' "
                "outputs cannot be joined. Predict without batch_size."
            )
