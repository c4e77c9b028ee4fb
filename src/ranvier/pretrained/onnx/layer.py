"""The layer that runs an ONNX graph."""

from typing import Any, TypeAlias

import numpy as np

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.primitives import provided
from ranvier.core.tensor import Tensor
from ranvier.nn import Layer, Scope, initializers
from ranvier.pretrained.onnx import operators as operators  # Importing them declares them.
from ranvier.pretrained.onnx import rules
from ranvier.pretrained.onnx.graph import Graph, every_node
from ranvier.pretrained.onnx.interpreter import Interpreter

#: The dtype that the file declares for an input, and its rank if it declares one.
InputType: TypeAlias = tuple[str, int | None]
#: A weight's name in the layer, its shape, its dtype in the file, and what `init` fills it with:
#: a number, or None for random values.
Weight: TypeAlias = tuple[str, tuple[int, ...], str, float | None]


class OnnxGraph(Layer):
    """The whole graph of an ONNX file. `params` and `buffers` go by the names of their values."""

    graph: Graph
    opset: int
    input_types: list[InputType]
    params: dict[str, Weight]
    buffers: dict[str, Weight]

    full_precision = True
    is_imported = True

    def __post_init__(self) -> None:
        rules.check(list(every_node(self.graph)), self.opset)

    def apply(self, scope: Scope, *inputs: Tensor) -> Any:
        weights = {}
        for table, get in ((self.params, scope.param), (self.buffers, scope.buffer)):
            for value, (name, shape, dtype, fill) in table.items():
                start = initializers.normal(0.02) if fill is None else initializers.full(fill)
                weights[value] = ops.astype(get(name, shape, start), dtypes.as_dtype(dtype))
        declared = zip(inputs, self.graph["inputs"], self.input_types, strict=True)
        typed = [_as_declared(x, name, *kind) for x, name, kind in declared]
        buffers = {value: weight[0] for value, weight in self.buffers.items()}
        outputs = Interpreter(self.graph, self.opset, scope, buffers).outputs(typed, weights)
        by_name = dict(zip(self.graph["outputs"], outputs, strict=True))
        return by_name if len(by_name) > 1 else outputs[0]

    def __repr__(self) -> str:
        return f"OnnxGraph(<{len(self.graph['nodes'])} nodes>, opset={self.opset})"


def _as_declared(x: Tensor, name: str, declared: str, rank: int | None) -> Tensor:
    dtype = dtypes.as_dtype(declared)
    if rank not in (None, x.ndim):
        raise ShapeError(f"Input {name!r} has {rank} axes in the file, but got shape {x.shape}.")
    if dtypes.is_complex(x.dtype) or dtypes.is_floating(x.dtype) > dtypes.is_floating(dtype):
        raise DTypeError(f"Input {name!r} is {dtype} in the file, but got {x.dtype}.")
    cast = ops.astype(x, dtype)
    if dtypes.is_floating(dtype) or np.can_cast(x.dtype, dtype):
        return cast
    fits = (ops.astype(cast, x.dtype) == x) & ((cast < 0) == (x < 0))
    return provided(ops.all(fits), cast, f"Input {name!r} has a value that is no {dtype}.")
