"""The whole ONNX model: its inputs, outputs, nodes and weights."""

import json

import onnx
from onnx import helper, numpy_helper

from ranvier.core import dtypes
from ranvier.export.tracing.inference import Inference
from ranvier.export.tracing.program import cannot_export
from ranvier.export.tracing.sizes import BATCH, Polynomial, Shape, Size
from ranvier.export.writing import boundary
from ranvier.export.writing.builder import (
    Builder,
    Declared,
    Inexpressible,
    Operand,
    Value,
    carrier,
    integers,
)
from ranvier.export.writing.lowering import lower

_OPSET = 19
_IR_VERSION = 9
_PROTOBUF_BYTES = 2**31 - 2**24  # Its limit, less room for the nodes.


def assemble(inference: Inference) -> onnx.ModelProto:
    """The ONNX model that computes `inference`."""
    interface = _Interface(inference)
    b = interface.builder

    def build() -> list[Declared]:
        constants = [b.known(array, label) for label, array in inference.constants]
        return interface.outputs(lower(b, inference.program, constants + interface.values()))

    try:
        graph = b.graph(interface.declared(), build, "model")
        arrays = b.constants()
    except Inexpressible as error:
        raise cannot_export("", str(error)) from None
    if (size := sum(array.nbytes for array in arrays.values())) > _PROTOBUF_BYTES:
        raise cannot_export("", f"its weights take {size:,} bytes, and one ONNX file holds 2 GiB.")
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="ranvier"
    )
    for name, columns in inference.columns.items():
        model.metadata_props.add(key=f"{name}_columns", value=json.dumps(columns, default=str))
    return model


class _Interface:
    """The inputs and outputs of the file, and how they differ from those of the program."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._lengths = {name: length for length in inference.lengths for name in length.inputs}
        b = self.builder = Builder(inference.specs, self._measure)
        # Each input of the file has its name, its dtype, and the model's input that it belongs to.
        self._inputs = []
        for name, spec in inference.specs.items():
            self._inputs.append((name, spec.dtype, name))
            if name in inference.masked:
                self._inputs.append((b.fresh(f"{name}_mask"), dtypes.bool_, name))
        given = [name for name, _, _ in self._inputs]
        self._names = [
            b.fresh(f"{name}_output" if name in given else name) for name, _ in inference.outputs
        ]

    def declared(self) -> list[Declared]:
        """The file's inputs."""
        return [
            (name, dtype, self._named(self._shape(name, owner)))
            for name, dtype, owner in self._inputs
        ]

    def values(self) -> list[Value]:
        """The program's inputs."""
        b, values = self.builder, []
        for name, dtype, owner in self._inputs:
            shape = self._shape(name, owner)
            source = name if carrier(dtype) == dtype else b.cast(name, carrier(dtype))
            if owner in self._lengths:
                source = boundary.lengthened(b, source, len(shape), self._lengths[owner])
            values.append(Value(source, dtype, shape, shape))
        return values

    def outputs(self, results: list[Value]) -> list[Declared]:
        """The file's outputs, from the program's: the model's own, and then their masks."""
        remaining, outputs, masks = iter(results), [], []
        for name, output in zip(self._names, self._inference.outputs, strict=True):
            value = next(remaining)
            if output.is_masked:
                mask = next(remaining)
                steps, axis = boundary.shortened(self.builder, mask, self._inference.lengths)
                cut = steps, axis or f"{name}_length"
                outputs.append(self._output(name, value, cut))
                masks.append(self._output(self.builder.fresh(f"{name}_mask"), mask, cut))
            else:
                outputs.append(self._output(name, value, None))
        return outputs + masks

    def _output(self, name: str, value: Value, cut: tuple[Operand, str] | None) -> Declared:
        b, shape = self.builder, self._named(value.shape)
        source = b.dense(value)
        if cut is not None:
            steps, shape[1] = cut
            source = b.op("Slice", source, integers([0]), steps, integers([1]))
        source = source if carrier(value.dtype) == value.dtype else b.cast(source, value.dtype)
        return b.output(source, name), value.dtype, shape

    def _shape(self, name: str, owner: str) -> Shape:
        shape: list[Size] = list(self._inference.specs[owner].shape)
        if owner in self._inference.batched:
            shape[0] = Polynomial.of(BATCH)
        if owner in self._lengths:
            shape[1] = self._lengths[owner].size
        return tuple(shape if name == owner else shape[:2])

    def _named(self, shape: Shape) -> list[Size | str]:
        names = {length.size: length.name for length in self._inference.lengths}
        return [names.get(size, size) for size in shape]

    def _measure(self, b: Builder, axis: str) -> str:
        if axis == BATCH:
            return b.op("Shape", self._inference.batched[0], end=1)
        return boundary.units(b, next(each for each in self._lengths.values() if each.name == axis))
