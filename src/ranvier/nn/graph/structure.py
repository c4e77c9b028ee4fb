"""The layers that feed a graph and route its values. Users meet them through `Model`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks
from ranvier.nn.casting import cast_floats
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope


class InputLayer(Layer):
    """Stands for data that the caller gives."""

    shape: Sequence[int | None] | None = None
    optional: bool = False

    def __post_init__(self) -> None:
        if self.name is None:
            raise ArgumentError("An Input needs a name, such as nn.Input('x').")
        checks.flags(self, "optional")
        if self.shape is None:
            return
        if not isinstance(self.shape, tuple | list) or not all(
            size is None or (checks.is_integer(size) and size >= 0) for size in self.shape
        ):
            raise checks.bad_option(self, "shape", "a tuple of sizes and Nones, like (None, 8)")
        checks.store(self, "shape", tuple(size and int(size) for size in self.shape))

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise unless data of this shape fits the declared one."""
        if self.shape is None:
            return
        wanted = tuple(self.shape)
        if wanted[:1] != (None,) and len(shape) != len(wanted):
            wanted = (None, *wanted)
        if len(shape) != len(wanted) or any(
            size is not None and size != actual for size, actual in zip(wanted, shape, strict=True)
        ):
            hint = ""
            if len(shape) == len(wanted) + 1 and wanted == self.shape:
                hint = f" A leading None is the batch axis: for sequences, give {(None, *wanted)}."
            raise ShapeError(f"Input {self.name!r} takes shape {wanted}, but got {shape}.{hint}")


class ConstantLayer(Layer):
    """Gives one tensor."""

    value: Tensor

    def __post_init__(self) -> None:
        checks.tensor(self, "value")

    def apply(self, scope: Scope) -> Tensor:
        return cast_floats(self.value, scope.dtype)  # type: ignore[no-any-return]


class Pack(Layer):
    """Gathers its inputs in a tuple, or in a dict with these keys."""

    keys: tuple[str, ...] | None = None

    takes_absent = True
    full_precision = True

    def apply(self, scope: Scope, *inputs: Any) -> Any:
        return inputs if self.keys is None else dict(zip(self.keys, inputs, strict=True))


class Select(Layer):
    """Takes one item of a tuple or dict."""

    index: int | str

    full_precision = True

    def apply(self, scope: Scope, values: Any) -> Any:
        if not isinstance(values, tuple | list | dict):
            raise DTypeError(
                f"model[{self.index!r}] picks one of several outputs, but this model gives a "
                "single tensor. To index the tensor, use nn.Lambda(lambda x: x[...])."
            )
        choices = list(values) if isinstance(values, dict) else range(-len(values), len(values))
        if self.index not in choices:
            names = choices if isinstance(values, dict) else list(range(len(values)))
            raise ArgumentError(f"There is no output {self.index!r}. The outputs are {names}.")
        return values[self.index]  # type: ignore[index]
