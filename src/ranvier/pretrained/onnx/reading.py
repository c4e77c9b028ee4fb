"""From an ONNX file to plain data."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from onnx import AttributeProto, TensorProto

from ranvier.core.dtypes import DType
from ranvier.core.errors import UnsupportedError
from ranvier.pretrained.onnx.graph import Array, Graph, Node, dtype_of, free_names, pruned
from ranvier.storage.errors import StrPath, accessing, beside, interpreting, require_regular_file

_STANDARD = ("", "ai.onnx")
_CONSTANTS = {"value": None, "value_float": np.float32, "value_floats": np.float32}
_CONSTANTS |= {"value_int": np.int64, "value_ints": np.int64}  # type: ignore[dict-item]
_PLAIN = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS)


class Declared(NamedTuple):
    """The type of an input. A size that is free is None, and so is a shape that is."""

    dtype: DType
    shape: tuple[int | None, ...] | None


class Contents(NamedTuple):
    """What a file holds. Its initializers are still among the graph's constants."""

    graph: Graph
    opset: int
    inputs: dict[str, Declared]
    initializers: set[str]


def read(path: StrPath) -> Contents:
    """The contents of the ONNX file at `path`, with its external data."""
    with accessing(path, "read"), interpreting(path):
        require_regular_file(path)
        model = onnx.load_model_from_string(Path(path).read_bytes())
        if not model.graph.output or not model.opset_import:
            raise ValueError("it holds no ONNX model with outputs and an opset")
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        graph = _graph(model.graph, path)
        if missing := free_names(graph):
            raise ValueError(f"the value {missing[0]!r} is read before anything makes it")
        for output in model.graph.output:
            if output.type.WhichOneof("value"):
                _declared(output)
        inputs = {x.name: _declared(x) for x in model.graph.input if x.name in graph["inputs"]}
        opset = max((x.version for x in model.opset_import if x.domain in _STANDARD), default=1)
        return Contents(graph, opset, inputs, {x.name for x in model.graph.initializer})


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(
            f"A model's inputs and outputs must be tensors, but {value.name!r} has the {kind}."
        )
    tensor = value.type.tensor_type
    sizes = [x.dim_value if x.HasField("dim_value") else -1 for x in tensor.shape.dim]
    shape = tuple(size if size >= 0 else None for size in sizes)
    return Declared(dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _graph(graph: onnx.GraphProto, path: StrPath) -> Graph:
    if graph.sparse_initializer:
        raise UnsupportedError("Ranvier has no sparse initializers. Export the model dense.")
    constants = {tensor.name: _array(tensor, path) for tensor in graph.initializer}
    # Old files list their initializers as inputs too.
    inputs = [value.name for value in graph.input if value.name not in constants]
    nodes = []
    for node in (_node(each, path) for each in graph.node):
        if node["operator"] == "Constant":
            ((kind, value),) = node["attributes"].items()
            if kind not in _CONSTANTS:
                raise UnsupportedError(f"Ranvier does not have the attribute {kind!r} of Constant.")
            constants[node["outputs"][0]] = np.asarray(value, _CONSTANTS[kind])
        else:
            nodes.append(node)
    outputs = [value.name for value in graph.output]
    return pruned({"inputs": inputs, "outputs": outputs, "nodes": nodes, "constants": constants})


def _node(node: onnx.NodeProto, path: StrPath) -> Node:
    inputs = list(node.input)
    while inputs[-1:] == [""]:
        inputs.pop()
    graphs = {x.name: _graph(x.g, path) for x in node.attribute if x.type == AttributeProto.GRAPH}
    return {
        "operator": node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}",
        "name": str(node.name),
        "inputs": inputs,
        "outputs": list(node.output),
        "attributes": {x.name: _attribute(x, path) for x in node.attribute if x.name not in graphs},
        "graphs": graphs,
    }


def _attribute(attribute: AttributeProto, path: StrPath) -> Any:
    if attribute.type in _PLAIN:
        return onnx.helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        case AttributeProto.TENSOR:
            return _array(attribute.t, path)
    kind = AttributeProto.AttributeType.Name(attribute.type)
    raise UnsupportedError(f"Ranvier does not have the {kind} attribute {attribute.name!r}.")


def _array(tensor: TensorProto, path: StrPath) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has the shape {shape}")
    if tensor.data_location == TensorProto.EXTERNAL:
        flat = _external(tensor, dtype, path)
    elif tensor.HasField("raw_data"):
        flat = np.frombuffer(tensor.raw_data, dtype)
    elif dtype.itemsize == 2:  # Older releases of `onnx` cannot read bfloat16.
        flat = np.array(tensor.int32_data, np.int32).astype(np.uint16).view(dtype)
    else:
        flat = onnx.numpy_helper.to_array(tensor)
    if flat.size != np.prod(shape, dtype=object):
        raise ValueError(f"the tensor {tensor.name!r} has {flat.size} values for shape {shape}")
    return flat.reshape(shape)


def _external(tensor: TensorProto, dtype: DType, path: StrPath) -> Array:
    """`onnx` would refuse the links of Hugging Face's cache, so this does not call it."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    source, offset = beside(path, entries["location"]), int(entries.get("offset", 0))
    size = int(np.prod(tensor.dims, dtype=object)) * dtype.itemsize
    with accessing(source, "read"):
        require_regular_file(source)
        if int(entries.get("length", size)) != size or offset + size > source.stat().st_size:
            raise ValueError(f"{entries['location']!r} lacks the data of {tensor.name!r}")
        return np.fromfile(source, np.uint8, size, offset=offset).view(dtype)
