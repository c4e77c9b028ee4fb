"""The whole ONNX model: its inputs, outputs, nodes and weights."""

import onnx
from onnx import helper, numpy_helper

from ranvier.export.builder import Builder, Declared, Inexpressible, Value, carrier
from ranvier.export.inference import Inference
from ranvier.export.lowering import lower
from ranvier.export.program import cannot_export
from ranvier.export.sizes import BATCH

_OPSET = 19
_IR_VERSION = 9
_PROTOBUF_BYTES = 2**31 - 2**24  # Its limit, less room for the nodes.


def assemble(inference: Inference) -> onnx.ModelProto:
    """The ONNX model that computes `inference`."""
    b = Builder(inference.specs, next(iter(inference.batched), None))
    names = [
        b.fresh(f"{name}_output" if name in inference.specs else name)
        for name in inference.output_names
    ]
    inputs: list[Declared] = [
        (name, spec.dtype, (BATCH, *spec.shape[1:]) if name in inference.batched else spec.shape)
        for name, spec in inference.specs.items()
    ]

    def build() -> list[Declared]:
        values = [b.known(array, label) for label, array in inference.constants]
        for name, dtype, shape in inputs:
            wide = name if carrier(dtype) == dtype else b.cast(name, carrier(dtype))
            values.append(Value(wide, dtype, shape, shape))
        outputs: list[Declared] = []
        for name, value in zip(names, lower(b, inference.program, values), strict=True):
            source = b.dense(value)
            source = source if carrier(value.dtype) == value.dtype else b.cast(source, value.dtype)
            outputs.append((b.output(source, name), value.dtype, value.shape))
        return outputs

    try:
        graph = b.graph(inputs, build, "model")
        arrays = b.constants()
    except Inexpressible as error:
        raise cannot_export("", str(error)) from None
    if (size := sum(array.nbytes for array in arrays.values())) > _PROTOBUF_BYTES:
        raise cannot_export("", f"its weights take {size:,} bytes, and one ONNX file holds 2 GiB.")
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="ranvier"
    )
