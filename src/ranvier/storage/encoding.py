"""A tree of Python values and tensors becomes JSON and a table of named arrays."""

import dataclasses
import json
import math
import struct
from collections import OrderedDict
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.errors import ArgumentError, DTypeError, printable
from ranvier.storage import classes, limits
from ranvier.storage.arrays import Array, canonical, dtype_name

_Path = tuple[object, ...]
_EXACT_IN_JSON = 2**53  # Other languages read JSON's numbers as doubles.


def encode(tree: Any) -> tuple[Any, dict[str, Array], int]:
    """The JSON for `tree`, the arrays that it names, and the first format version to hold it."""
    encoder = _Encoder()
    return encoder.encode(tree, ()), encoder.arrays, encoder.version


def canonical_json(value: Any) -> str:
    """The one spelling of `value`: sorted keys, no spaces, ASCII only."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.version = 1

    def encode(self, value: Any, path: _Path) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind is int:
            return value if abs(value) <= _EXACT_IN_JSON else {"int": hex(value)}
        if kind is np.str_:
            return str(value)
        if kind is complex:
            return {"complex": [self.encode(value.real, path), self.encode(value.imag, path)]}
        if kind is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, np.dtype) and value.name in dtypes.BY_NAME:
            return {"dtype": value.name}
        if isinstance(value, np.generic):
            return {"scalar": self._array(value, path)}
        if hasattr(kind, "__dlpack__") and hasattr(kind, "__array__"):
            return self._array(value, path)
        return self._container(value, path)

    def _container(self, value: Any, path: _Path) -> Any:
        kind = type(value)
        if len(path) >= limits.TREE_DEPTH:
            raise ArgumentError(
                f"Cannot save {_describe(path[:4])}...: it contains itself, or is nested past "
                f"the limit of {limits.TREE_DEPTH} levels."
            )
        if kind in (list, tuple, set, frozenset):
            items = [self.encode(item, (*path, index)) for index, item in enumerate(_items(value))]
            return items if kind is list else {kind.__name__: items}
        if kind in (dict, OrderedDict):
            pairs = [
                [self.encode(key, (*path, "key")), self.encode(item, (*path, key))]
                for key, item in value.items()
            ]
            return {"dict" if kind is dict else "ordered_dict": pairs}
        names = classes.field_names(kind)
        if names is None:
            raise _unsupported(value, path)
        values = {name: getattr(value, name) for name in names}
        for name, absent in classes.later_fields(kind).items():
            if values[name] is absent:
                del values[name]
            else:
                self.version = 2
        fields = {name: self.encode(item, (*path, name)) for name, item in values.items()}
        return {"record": [classes.module_of(kind), kind.__name__, fields]}

    def _array(self, value: Any, path: _Path) -> Any:
        if type(value).__name__ == "MaskedArray":
            raise DTypeError(
                f"Cannot save {_describe(path)}: its mask would be lost. "
                "Save its .data and its .mask."
            )
        array = np.asarray(value)
        if dtype_name(array.dtype) not in dtypes.BY_NAME:
            raise DTypeError(
                f"Cannot save {_describe(path)}: its dtype is {array.dtype}, and tensors hold only "
                "numbers and booleans. Save text as a list of strings."
            )
        array, tag = canonical(array), "tensor"
        if array.dtype.kind == "c":  # The safetensors format has no complex128.
            array, tag = array[..., None].view(array.real.dtype), "complex_tensor"
        name = wanted = _join(path) or "tensor"
        if name in self.arrays or name == "__metadata__":  # {"a/b": x, "a": {"b": y}}
            number = len(self.arrays)
            while (name := f"{wanted}#{number}") in self.arrays:
                number += 1
        self.arrays[name] = array
        return {tag: name}


def _items(collection: Any) -> Any:
    if isinstance(collection, set | frozenset):  # Their own order changes with the process.
        return sorted(collection, key=lambda item: (canonical_json(encode(item)[0]), _step(item)))
    return collection


def _step(key: object) -> str:
    """A key's part in a tensor's name. The text of other keys may vary with the process."""
    if isinstance(key, int) and abs(key) > _EXACT_IN_JSON:
        return hex(key)
    return str(key) if isinstance(key, str | int | float | np.generic) else "key"


def _join(path: _Path) -> str:
    return printable("/".join(map(_step, path)))


def _describe(path: _Path) -> str:
    return f"'{_join(path)}'" if path else "this value"


def _unsupported(value: object, path: _Path) -> DTypeError:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fix = "Register its class with rv.tree.register_dataclass."
    elif callable(value):
        fix = "Files hold data and never code. To save a model, use nn.save."
    else:
        fix = (
            "Files hold tensors, numbers, strings and None, in lists, tuples, dicts and registered "
            "dataclasses: convert it to those."
        )
    return DTypeError(f"Cannot save {_describe(path)}, of type {type(value).__name__}. {fix}")
