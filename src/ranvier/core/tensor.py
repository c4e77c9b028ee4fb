"""The tensor: an immutable array on some device."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core.dtypes import DType
from ranvier.core.errors import ShapeError
from ranvier.core.spec import Shape, Spec


def _binary(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented  # type: ignore[no-any-return]
        function = getattr(operators, name)
        return operators.apply(function, *((other, self) if reflected else (self, other)))

    return method


class Tensor:
    """An immutable n-dimensional array. Make one with `rv.asarray`."""

    __slots__ = ("__weakref__", "_address", "_buffer", "_placement", "spec")

    # Makes `array + tensor` call the tensor's operator and not NumPy's.
    __array_priority__ = 100

    def __init__(
        self, spec: Spec, buffer: Any, placement: str | None = None, address: int = 0
    ) -> None:
        self.spec = spec
        self._buffer = buffer
        self._placement = placement
        # Where C-ordered host data starts, once compiled code has needed to know; else 0.
        self._address = address

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.spec.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.spec.size

    @property
    def device(self) -> str:
        """The name of the device that holds the data, such as "native" or "xla:cpu:0"."""
        if self._placement is not None:
            return self._placement
        default = devices.default_device()
        return default if self._buffer is None or devices.backend_of(default).on_host else "native"

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """This tensor on `device`, where operations on it will then run."""
        return devices.place(self, device)

    def _concrete(self, use: str) -> Tensor:
        """This tensor with its data, for `use`. A traced value may have none, and then raises."""
        return self

    def _host_array(self, use: str = "a NumPy array") -> NDArray[Any]:
        """The values as a NumPy array, which the caller must neither change nor hand out."""
        tensor = self._concrete(use)
        if tensor._placement is None:
            return tensor._buffer  # type: ignore[no-any-return]
        return devices.backend_of(tensor._placement).get(tensor._buffer)

    def _item(self, use: str) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"Only a tensor of one element can serve for {use}, and this has shape "
                f"{self.shape}. Reduce it first, for example with rv.any, rv.all or rv.mean."
            )
        return self._host_array(use).item()

    def item(self) -> Any:
        """The only element, as a Python scalar."""
        return self._item("item()")

    def tolist(self) -> Any:
        """The elements as nested Python lists."""
        return self._host_array("tolist()").tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        view = self._host_array().view()
        view.flags.writeable = False
        return np.asarray(view, dtype=dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._item("`if`, `while`, `and`, `or` or bool()"))

    def __int__(self) -> int:
        return int(self._item("int()"))

    def __float__(self) -> float:
        return float(self._item("float()"))

    def __index__(self) -> int:
        return operator.index(self._item("a Python integer"))

    def __repr__(self) -> str:
        return f"Tensor({self._host_array()}, dtype={self.dtype}, device={self.device!r})"

    def __neg__(self) -> Tensor:
        return operators.apply(lambda x: primitives.neg(conversion.to_tensor(x)), self)

    def __invert__(self) -> Tensor:
        return primitives.not_(self)

    def __and__(self, other: Any) -> Tensor:
        return primitives.and_(*promotion.align(self, other))

    def __or__(self, other: Any) -> Tensor:
        return primitives.or_(*promotion.align(self, other))

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __pow__, __rpow__ = _binary("power"), _binary("power", reflected=True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", reflected=True)
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]


_OPERAND_TYPES = (Tensor, int, float, complex, np.ndarray, np.generic, list, tuple)

# These need `Tensor`, and its methods need them.
from ranvier.core import conversion, devices, operators, primitives, promotion  # noqa: E402
