"""A small typed builder of ONNX graphs."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.export.tracing.sizes import BATCH, Polynomial, Power, Shape, Size


class Inexpressible(Exception):
    """A rule has met something that ONNX cannot express. The message says what."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the program, which the ONNX value `name` holds in its `carrier` dtype.

    ONNX broadcasts by itself, so a broadcast is put off: `name` has the shape `stored`, which
    broadcasts to `shape`. `array` holds the same, if it is known at export.
    """

    name: str
    dtype: DType
    shape: Shape
    stored: Shape
    array: NDArray[Any] | None = None

    def broadcast_to(self, shape: Shape) -> "Value":
        return replace(self, shape=shape)


Operand: TypeAlias = str | NDArray[Any]
Declared: TypeAlias = tuple[str, DType, Sequence[Size | str]]


def carrier(dtype: DType) -> DType:
    """The dtype that stands in for `dtype`. Runtimes have every operator for only a few."""
    if dtype == dtypes.uint64 or dtypes.is_complex(dtype):
        raise Inexpressible(f"it computes in {dtype}, which ONNX runtimes barely support.")
    if dtypes.is_integer(dtype):
        return dtypes.int64
    return dtypes.at_least_float32(dtype)


def integers(values: int | Iterable[int]) -> NDArray[np.int64]:
    """An int64 constant, as ONNX takes for axes and sizes."""
    return np.array(values if isinstance(values, int) else list(values), np.int64)


class Builder:
    """Collects the nodes of a graph and of those nested in it, and their shared constants.

    `measure(builder, axis)` gives the size of a dynamic axis, as a vector of one number.
    """

    def __init__(self, reserved: Iterable[str], measure: Callable[["Builder", str], str]) -> None:
        self.layer = ""
        self._measure = measure
        self._names = set(reserved)
        self._nodes: list[onnx.NodeProto] = []
        self._made: ChainMap[object, list[str]] = ChainMap()
        self._arrays: dict[str, NDArray[Any]] = {}
        self._small_arrays: dict[object, str] = {}
        self._used: dict[str, None] = {}

    def fresh(self, wanted: str) -> str:
        """A name like `wanted` that no other value has."""
        name, number = wanted, len(self._names)
        while name in self._names:
            name, number = f"{wanted}_{number}", number + 1
        self._names.add(name)
        return name

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        """The one result of an ONNX operator."""
        return self.ops(kind, operands, 1, **attributes)[0]

    def ops(
        self, kind: str, operands: Sequence[Operand], count: int, **attributes: Any
    ) -> list[str]:
        """The `count` results of an ONNX operator. An equal node in reach is used again."""
        inputs = [self.name(operand) for operand in operands]
        key = (kind, *inputs, repr(attributes) if kind not in ("If", "Loop") else object())
        if key not in self._made:
            label = f"{self.layer}/{kind}" if self.layer else kind
            self._made[key] = [self.fresh(label) for _ in range(count)]
            self._append(kind, inputs, self._made[key], attributes)
        return self._made[key]

    def name(self, operand: Operand) -> str:
        return operand if isinstance(operand, str) else self._constant(operand)

    def cast(self, name: Operand, dtype: DType) -> str:
        return self.op("Cast", name, to=_element_type(dtype))

    def narrowed(self, name: str, dtype: DType) -> str:
        """`name`, rounded or wrapped round as `dtype` would, but still in its carrier."""
        wide = carrier(dtype)
        return name if wide == dtype else self.cast(self.cast(name, dtype), wide)

    def wrapped(self, name: str, dtype: DType) -> str:
        """`narrowed` for integers, which overflow. A float keeps the digits of its carrier."""
        return self.narrowed(name, dtype) if dtypes.is_integer(dtype) else name

    def range(self, count: Size) -> str:
        """The numbers below `count`, as int64."""
        return self.op("Range", integers(0), self.number(count, dtypes.int64), integers(1))

    def known(self, array: NDArray[Any], label: str = "") -> Value:
        """A constant. It enters the file only if a node uses it."""
        name = self._constant(array, label)
        return Value(name, array.dtype, array.shape, array.shape, array)

    def dense(self, value: Value) -> str:
        """The name of `value` at its full shape."""
        if value.stored == value.shape:
            return value.name
        return self.op("Expand", value.name, self.vector(value.shape))

    def number(self, value: Any, dtype: DType) -> Operand:
        """A scalar in the carrier of `dtype`, which may depend on the dynamic axes."""
        if isinstance(value, Polynomial):
            return self.cast(self.op("Squeeze", self._size(value)), carrier(dtype))
        if isinstance(value, Power):
            base = self.number(value.base, dtypes.float64)
            power = self.op("Pow", base, np.array(value.exponent, np.float64))
            return self.cast(self.op("Mul", power, np.array(value.scale)), carrier(dtype))
        with np.errstate(over="ignore"):
            return np.array(value, dtype).astype(carrier(dtype))

    def vector(self, sizes: Iterable[Size]) -> Operand:
        """A shape or the like, as int64. A size such as `batch - 3` stops at zero."""
        sizes = list(sizes)
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) == len(sizes):
            return integers(fixed)
        parts = [self._size(size) for size in sizes]
        for place, size in enumerate(sizes):
            if isinstance(size, Polynomial) and any(multiple < 0 for _, multiple in size.terms):
                is_negative = self.op("Less", parts[place], integers(0))
                parts[place] = self.op("Where", is_negative, integers(0), parts[place])
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def graph(
        self, inputs: Sequence[Declared], build: Callable[[], Sequence[Declared]], name: str = ""
    ) -> onnx.GraphProto:
        """A graph of the nodes that `build` makes. It may use the values of those around it."""
        outer = self._nodes, self._made, self.layer
        self._nodes, self._made = [], self._made.new_child()
        outputs = [_declare(*output) for output in build()]
        nodes = self._nodes
        self._nodes, self._made, self.layer = outer
        declared = [_declare(*value) for value in inputs]
        return helper.make_graph(nodes, name or self.fresh("body"), declared, outputs)

    def output(self, source: Operand, name: str = "") -> str:
        """`source` under a name of its own, as every output of a graph must have."""
        name = name or self.fresh("result")
        self._append("Identity", [self.name(source)], [name], {})
        return name

    def constants(self) -> dict[str, NDArray[Any]]:
        """The constants that nodes use, in their carriers."""
        used = {name: self._arrays[name] for name in self._used}
        return {name: np.asarray(array, carrier(array.dtype)) for name, array in used.items()}

    def _append(self, kind: str, inputs: list[str], outputs: list[str], attributes: Any) -> None:
        self._used.update(dict.fromkeys(name for name in inputs if name in self._arrays))
        self._nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))

    def _constant(self, array: NDArray[Any], label: str = "") -> str:
        key = (
            (array.dtype, array.shape, array.tobytes()) if array.size <= 16 and not label else None
        )
        if key is not None and key in self._small_arrays:
            return self._small_arrays[key]
        name = self.fresh(label or (f"{self.layer}/constant" if key is None else "constant"))
        self._arrays[name] = array
        self._small_arrays[key] = name
        return name

    def _size(self, size: Size) -> Operand:
        if isinstance(size, int):
            return integers([size])
        terms = []
        for axes, multiple in size.terms:
            factors: list[Operand] = [self._measure(self, axis) for axis in axes]
            factors += [integers([multiple])] if multiple != 1 or not axes else []
            terms.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), terms)


def _element_type(dtype: DType) -> int:
    if dtype.name == "bfloat16":  # Older releases of onnx do not know ml_dtypes' type.
        return onnx.TensorProto.BFLOAT16
    return helper.np_dtype_to_tensor_dtype(dtype)


def _declare(name: str, dtype: DType, shape: Sequence[Size | str]) -> onnx.ValueInfoProto:
    named = [BATCH if size == Polynomial.of(BATCH) else size for size in shape]
    sizes = [None if isinstance(size, Polynomial) else size for size in named]
    return helper.make_tensor_value_info(name, _element_type(dtype), sizes)
