"""Operands and parameters with which to try each primitive. Most operands are 100 by 100."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.dtypes import DType
from ranvier.core.errors import DTypeError
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitive import PRIMITIVES, Primitive
from ranvier.core.primitives import Geometry, control, decompositions, fourier, linalg
from ranvier.core.primitives.attention import Attention, attention, attention_grad
from ranvier.core.primitives.elementwise import Elementwise
from ranvier.core.primitives.quantized import MATRICES
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor

Array = NDArray[Any]
# A primitive's operands and parameters.
_Arguments = tuple[list[Array], dict[str, Any]]

_SQUARE = (100, 100)
_GEOMETRY = Geometry((16, 16), (3, 3), (1, 2), ((1, 1), (0, 1)), (1, 1), groups=1)
_IMAGE, _KERNEL, _OUTPUT = (4, 16, 16, 8), (3, 3, 8, 12), (4, *_GEOMETRY.positions, 12)
_REVERSE_ROWS = control.Handle(lambda x: [x[::-1].copy()])
_SLIDE = {"strides": (2, 2), "dilation": (1, 1)}

# Where these functions are finite and well conditioned.
_DOMAINS = {
    **dict.fromkeys(("sqrt", "log", "log1p", "log2", "log10", "pow", "acosh"), (1.25, 4.0)),
    **dict.fromkeys(("asin", "acos", "atanh", "erfinv", "tan"), (-0.875, 0.875)),
    **dict.fromkeys(("div", "rem", "shift_left", "shift_right"), (1.0, 8.0)),
}


class Case(NamedTuple):
    """A graph of one primitive, and its arguments."""

    graph: Graph
    operands: list[Array]


def case_for(name: str, dtype: DType) -> Case | None:
    """The case for the primitive `name`, or None if it does not take `dtype`."""
    primitive, make = PRIMITIVES[name], _Operands(dtype)
    try:
        if isinstance(primitive, Elementwise):
            domain = _DOMAINS.get(name, ())
            operands = [make.values(_SQUARE, *domain) for _ in range(primitive.arity)]
            params: dict[str, Any] = {}
        else:
            operands, params = _MAKERS[primitive](make)
        inputs = tuple(Var(Spec(x.shape, x.dtype)) for x in operands)
        inferred = primitive.infer(*[var.spec for var in inputs], **params)
    except DTypeError:
        return None
    outputs = tuple(map(Var, [inferred] if isinstance(inferred, Spec) else inferred))
    return Case(Graph(inputs, [Equation(primitive, inputs, outputs, params)], outputs), operands)


def primitive_names() -> list[str]:
    """The primitives that have a case, in alphabetical order."""
    elementwise = [name for name, found in PRIMITIVES.items() if isinstance(found, Elementwise)]
    return sorted([*elementwise, *[primitive.name for primitive in _MAKERS]])


class _Operands:
    """Seeded random operands of one dtype."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self._random = np.random.default_rng(0)

    def values(self, shape: Shape = _SQUARE, low: float = -8, high: float = 8) -> Array:
        """Multiples of 1/16, so that ties and halves occur, and sums are exact in any order."""
        values = self._random.integers(int(16 * low), int(16 * high), (2, *shape)) / 16
        if dtypes.is_complex(self.dtype):
            return np.asarray(values[0] + 0.25j * values[1], self.dtype)
        if dtypes.is_inexact(self.dtype):
            return np.asarray(values[0], self.dtype)
        return np.asarray(values[0] > 0 if self.dtype == bool else values[0].astype(int)).astype(
            self.dtype
        )

    def indices(self, low: int = 0) -> Array:
        """Rows of a square operand, some of them repeated."""
        return self._random.integers(low, _SQUARE[0], _SQUARE[0])

    def matrix(self) -> Array:
        """A positive definite matrix whose eigenvalues lie well apart, and multiply to about 1."""
        noise = self._random.uniform(-0.002, 0.002, _SQUARE)
        matrix = np.diag(np.linspace(0.35, 1.85, _SQUARE[0])) + noise + noise.T
        return matrix.astype(self.dtype)

    def spec(self) -> Spec:
        return Spec(_SQUARE, self.dtype)


def _convert(make: _Operands) -> _Arguments:
    return [make.values()], {
        "dtype": dtypes.int32 if dtypes.is_inexact(make.dtype) else dtypes.float32
    }


def _bitcast(make: _Operands) -> _Arguments:
    dtypes.require("bitcast", make.dtype, "iuf")
    letter = "u" if dtypes.KINDS[make.dtype] == "i" else "i"
    return [make.values()], {"dtype": dtypes.as_dtype(f"{letter}{make.dtype.itemsize}")}


def _check_index(make: _Operands) -> _Arguments:
    indices = make.indices(0 if dtypes.KINDS[make.dtype] == "u" else -_SQUARE[0])
    return [indices.astype(make.dtype)], {"size": _SQUARE[0], "wrap": True, "what": "index"}


def _pinv(make: _Operands) -> _Arguments:
    return [make.matrix(), np.asarray(1e-5).astype(dtypes.real_dtype(make.dtype))], {}


def _fft(make: _Operands) -> _Arguments:
    kind = "fft" if dtypes.is_complex(make.dtype) else "rfft"
    return [make.values()], {"kind": kind, "axis": 1, "length": _SQUARE[1]}


def _reduction(make: _Operands, **params: Any) -> _Arguments:
    return [make.values()], {"op": "max" if make.dtype == bool else "add", **params}


def _convolution(make: _Operands, *shapes: Shape) -> _Arguments:
    return [make.values(shape) for shape in shapes], {"geometry": _GEOMETRY}


def _quantized_product(make: _Operands) -> _Arguments:
    return [make.values(), _Operands(dtypes.int8).values(low=-3, high=3)], {"geometry": MATRICES}


def _graph(function: Callable[..., list[Tensor]], *specs: Spec) -> Graph:
    return tracing.trace(function, specs).graph


def _scan(make: _Operands) -> _Arguments:
    row = Spec(_SQUARE[1:], make.dtype)
    body = _graph(lambda fixed, carry, x: [p.add(carry, x), p.sub(carry, fixed)], row, row, row)
    settings = {"length": _SQUARE[0], "consts": 1, "carries": 1, "reverse": True}
    return [make.values(row.shape), make.values(row.shape), make.values()], {
        "body": body,
        **settings,
    }


def _while(make: _Operands) -> _Arguments:
    specs = make.spec(), Spec((), dtypes.int32), make.spec()
    test = _graph(lambda _, count, total: [count < 10], *specs)
    body = _graph(lambda x, count, total: [count + 1, p.add(total, x)], *specs)
    operands = [make.values(), np.zeros((), dtypes.int32), make.values()]
    return operands, {"test": test, "body": body, "consts": 1}


def _cond(make: _Operands) -> _Arguments:
    branches = {
        "if_true": _graph(lambda x: [p.neg(x)], make.spec()),
        "if_false": _graph(lambda x: [p.add(x, x)], make.spec()),
    }
    return [np.asarray(False), make.values()], branches


def _call(make: _Operands) -> _Arguments:
    return [make.values()], {"body": _graph(lambda x: [p.add(x, x)], make.spec())}


def _attention(primitive: Attention, make: _Operands) -> _Arguments:
    dtypes.require(primitive.name, make.dtype, "f")
    rows = make.values()
    arrays = {"queries": rows[:, None] / len(rows), "keys": rows, "values": rows}
    if primitive is attention_grad:
        column = rows[:, :1, None]
        arrays |= {"top": column, "of_total": column, "of_mixed": rows[:, None]}
    operands = [np.array(x, make.dtype) for x in arrays.values()]
    params = {"given": tuple(arrays), "rate": 0.0}
    body = primitive.body([Spec(x.shape, x.dtype) for x in operands], params)
    return operands, {**params, "body": body}


def _callback(make: _Operands) -> _Arguments:
    return [np.asarray(_REVERSE_ROWS), make.values()], {"results": (make.spec(),)}


_MAKERS: dict[Primitive, Callable[[_Operands], _Arguments]] = {
    p.full: lambda make: ([], {"value": make.dtype.type(3).item(), "spec": make.spec()}),
    p.iota: lambda make: ([], {"spec": make.spec(), "axis": 1}),
    p.select: lambda make: (
        [_Operands(dtypes.bool_).values().T.copy(), make.values(), make.values()],
        {},
    ),
    p.convert: _convert,
    p.bitcast: _bitcast,
    p.broadcast: lambda make: ([make.values((100, 1))], {"shape": _SQUARE}),
    p.reshape: lambda make: ([make.values()], {"shape": (50, 200)}),
    p.permute: lambda make: ([make.values()], {"axes": (1, 0)}),
    p.slice_: lambda make: (
        [make.values()],
        {"start": (98, 1), "step": (-1, 2), "shape": (90, 40)},
    ),
    p.pad: lambda make: ([make.values()], {"widths": ((1, 2, 0), (0, 3, 1)), "value": 1}),
    p.concatenate: lambda make: ([make.values(), make.values((100, 30))], {"axis": 1}),
    p.split: lambda make: ([make.values()], {"sizes": (30, 70), "axis": 1}),
    p.windows: lambda make: ([make.values()], {"window": (3, 3), **_SLIDE}),
    p.overlap_add: lambda make: ([make.values((3, 3, 49, 49))], {"shape": _SQUARE, **_SLIDE}),
    p.check_index: _check_index,
    p.gather: lambda make: ([make.values(), make.indices()], {}),
    p.scatter: lambda make: ([make.values(), make.values(), make.indices()], {"op": "set"}),
    p.argsort: lambda make: ([make.values()], {}),
    p.top_k: lambda make: ([make.values()], {"k": 5}),
    p.reduce: lambda make: _reduction(make, axes=(1,)),
    p.cumulative: lambda make: _reduction(make, axis=1),
    p.dot: lambda make: ([make.values(), make.values()], {}),
    p.conv: lambda make: _convolution(make, _IMAGE, _KERNEL),
    p.quantized_product: _quantized_product,
    p.conv_image_grad: lambda make: _convolution(make, _OUTPUT, _KERNEL),
    p.conv_kernel_grad: lambda make: _convolution(make, _IMAGE, _OUTPUT),
    decompositions.cholesky: lambda make: ([make.matrix()], {}),
    decompositions.eigh: lambda make: ([make.matrix()], {}),
    decompositions.qr: lambda make: ([make.matrix()], {"full": False}),
    decompositions.svd: lambda make: ([make.matrix()], {"vectors": "reduced"}),
    decompositions.lu: lambda make: ([make.matrix()[::-1].copy()], {}),
    decompositions.det: lambda make: ([make.matrix()], {}),
    linalg.pinv: _pinv,
    linalg.solve: lambda make: ([make.matrix(), make.values()], {}),
    linalg.triangular_solve: lambda make: (
        [make.matrix(), make.values()],
        {"lower": True, "unit_diagonal": False},
    ),
    fourier.fft: _fft,
    control.scan: _scan,
    control.while_: _while,
    control.cond: _cond,
    control.remat: _call,
    control.custom_vjp: _call,
    attention: lambda make: _attention(attention, make),
    attention_grad: lambda make: _attention(attention_grad, make),
    control.barrier: lambda make: ([make.values(), make.values()], {}),
    control.callback: _callback,
}
