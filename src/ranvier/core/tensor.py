"""The tensor: an immutable array on some device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes, habits
from ranvier.core.dtypes import DType, DTypeLike
from ranvier.core.errors import DLPackError, DTypeError, ShapeError, unknown_name
from ranvier.core.spec import Shape, Spec

if TYPE_CHECKING:
    from ranvier.core.backend import Backend
    from ranvier.core.indexing import At

_Operator: TypeAlias = "Callable[[Tensor, Any], Tensor]"

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_DLPACK_CPU = 1


class _Behind:
    """What a tensor's methods call. It is all built on tensors, so `methods.py` fills it in."""

    namespace: ModuleType  # `ranvier`, which sets this itself.
    operators: dict[str, Callable[..., Tensor]]
    to_tensor: Callable[[object], Tensor]
    matrix_transpose: Callable[[Tensor], Tensor]
    at: Callable[[Tensor], At]
    read: Callable[[Tensor, Any], Tensor]
    unstack: Callable[[Tensor, int], Sequence[Tensor]]
    device_of: Callable[[Tensor], str]
    backend_of: Callable[[str], Backend]
    place: Callable[[Tensor, str], Tensor]
    wait: Callable[[Sequence[Tensor]], None]


behind = _Behind()


def _binary(name: str) -> tuple[_Operator, _Operator]:
    """The methods for `tensor op other` and `other op tensor`."""

    def forward(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented  # type: ignore[no-any-return]
        return behind.operators[name](self, other)

    def reflected(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented  # type: ignore[no-any-return]
        return behind.operators[name](other, self)

    return forward, reflected


def _reduction(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: int | Sequence[int] | None = None, **options: Any) -> Any:
        # Only NumPy passes `out`: `np.sum(t)` calls `t.sum`, and should give NumPy's result.
        if "out" in options:
            return getattr(np.asarray(self), name)(axis=axis, **options)
        try:
            return getattr(behind.namespace, name)(self, axis=axis, **options)
        except TypeError:
            habits.check_keywords(getattr(behind.namespace, name), options)
            raise

    method.__name__, method.__doc__ = name, f"Short for `rv.{name}(self, axis=axis, ...)`."
    return method


@habits.with_attribute_advice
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
        return behind.device_of(self)

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix. Other ranks raise: see `mT` and `rv.permute_dims`."""
        if self.ndim != 2:
            raise ShapeError(
                f".T transposes a matrix, and this tensor has shape {self.shape}. Swap the last "
                "two axes with .mT, or order them all with rv.permute_dims."
            )
        return self.mT

    @property
    def mT(self) -> Tensor:
        """This tensor with its last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"Transposing takes two axes or more, not shape {self.shape}.")
        return behind.matrix_transpose(self)

    @property
    def at(self) -> At:
        """`t.at[index].set(v)` and `.add(v)` give a changed copy, in place of assignment.

        >>> rv.arange(4).at[1:3].set(0).tolist()
        [0, 0, 0, 3]
        """
        return behind.at(behind.to_tensor(self))

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """This tensor on `device`, where operations on it will then run."""
        return behind.place(self, device)

    def block_until_ready(self) -> Tensor:
        """This tensor, once its device has finished computing it. Call it when timing."""
        behind.wait([self])
        return self

    def _concrete(self, use: str) -> Tensor:
        """This tensor with its data, for `use`. A traced value may have none, and then raises."""
        return self

    def _host_array(self, use: str = "a NumPy array") -> NDArray[Any]:
        """The values as a NumPy array, which the caller must neither change nor hand out."""
        tensor = self._concrete(use)
        if tensor._placement is None:
            return tensor._buffer  # type: ignore[no-any-return]
        return behind.backend_of(tensor._placement).get(tensor._buffer)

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

    def astype(self, dtype: DTypeLike, /) -> Tensor:
        """Short for `rv.astype(self, dtype)`."""
        return behind.namespace.astype(self, dtype)  # type: ignore[no-any-return]

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """Short for `rv.reshape(self, shape)`. The sizes may be given one by one."""
        return behind.namespace.reshape(self, shape[0] if len(shape) == 1 else shape)  # type: ignore[no-any-return]

    def flatten(self) -> Tensor:
        """Short for `rv.reshape(self, -1)`."""
        return self.reshape(self.size)

    def squeeze(self, axis: int | Sequence[int] | None = None) -> Tensor:
        """Short for `rv.squeeze(self, axis)`."""
        return behind.namespace.squeeze(self, axis)  # type: ignore[no-any-return]

    prod, std, var = map(_reduction, ("prod", "std", "var"))
    sum, mean, min, max = map(_reduction, ("sum", "mean", "min", "max"))
    argmin, argmax, all, any = map(_reduction, ("argmin", "argmax", "all", "any"))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *_API_VERSIONS):
            raise unknown_name("array API version", api_version, _API_VERSIONS)
        return behind.namespace

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        view = self._host_array().view()
        view.flags.writeable = False
        return np.asarray(view, dtype=dtype, copy=copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A copy in host memory, since consumers such as PyTorch ignore the read-only flag."""
        if copy is False:
            raise DLPackError(
                "A tensor is immutable, so DLPack gives only copies of it. Leave out copy=False, "
                "or take a read-only view with np.asarray(t)."
            )
        if self.dtype == dtypes.bfloat16:
            raise DLPackError("Cannot export bfloat16 by DLPack. Convert to float32 first.")
        array = np.array(self, order="C")
        return array.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def __reduce__(self) -> tuple[Any, ...]:
        """The values alone, so that a pickle loads on a machine with other devices."""
        return behind.to_tensor, (np.asarray(self),)

    def __copy__(self) -> Tensor:
        """A tensor that stays valid if this one is donated. No data is copied."""
        is_plain = type(self) is Tensor
        return Tensor(self.spec, self._buffer, self._placement, self._address) if is_plain else self

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __bool__(self) -> bool:
        return bool(self._item("`if`, `while`, `and`, `or` or bool()"))

    def __int__(self) -> int:
        dtypes.require("int()", self.dtype, "biuf")
        return int(self._item("int()"))

    def __float__(self) -> float:
        dtypes.require("float()", self.dtype, "biuf")
        return float(self._item("float()"))

    def __complex__(self) -> complex:
        return complex(self._item("complex()"))

    def __round__(self, ndigits: int | None = None) -> float:
        return round(float(self), ndigits)

    def __index__(self) -> int:
        if self.ndim or not dtypes.is_integer(self.dtype):
            raise DTypeError(f"Only an integer tensor of shape () is an index, not {self.spec}.")
        return int(self._item("a Python integer"))

    def __repr__(self) -> str:
        array = self._host_array("printing")
        if self.dtype == dtypes.bfloat16:
            array = array.astype(np.float32)
        values = np.array2string(array, separator=", ", prefix="Tensor(", suffix=",")
        is_whole = 0 < self.size <= np.get_printoptions()["threshold"]
        shape = "" if is_whole else f"shape={self.shape}, "
        return f"Tensor({values}, {shape}dtype={self.dtype}, device={self.device!r})"

    def __format__(self, format_spec: str) -> str:
        if not format_spec:
            # As in NumPy, JAX and PyTorch, f"loss {loss}" shows a scalar's bare value.
            is_bare = not self.ndim and self._buffer is not None
            return str(self._host_array()[()]) if is_bare else repr(self)
        return format(self._item(f"the format {format_spec!r}"), format_spec)

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("A tensor of shape () has no length. Read its value with item().")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(behind.unstack(self, 0) if len(self) else ())

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __getitem__(self, index: Any) -> Tensor:
        return behind.read(behind.to_tensor(self), index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise DTypeError(
            "A tensor is immutable, so its items cannot be assigned. Make a changed copy with "
            "t = t.at[index].set(value) or t = t.at[index].add(value)."
        )

    def __neg__(self) -> Tensor:
        return behind.operators["negative"](self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return behind.operators["abs"](self)

    def __invert__(self) -> Tensor:
        return behind.operators["bitwise_invert"](self)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("remainder")
    __pow__, __rpow__ = _binary("pow")
    __matmul__, __rmatmul__ = _binary("matmul")
    __and__, __rand__ = _binary("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__ = _binary("bitwise_left_shift")
    __rshift__, __rrshift__ = _binary("bitwise_right_shift")
    __lt__, __gt__ = _binary("less")
    __le__, __ge__ = _binary("less_equal")
    __eq__ = _binary("equal")[0]  # type: ignore[assignment]
    __ne__ = _binary("not_equal")[0]  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]


_OPERAND_TYPES = (Tensor, int, float, complex, np.ndarray, np.generic, list, tuple)
