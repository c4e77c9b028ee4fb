"""JSON and a table of named arrays become the tree that was saved."""

import struct
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.storage import classes
from ranvier.storage.arrays import Array, host_tensor
from ranvier.storage.errors import StrPath, UnknownClassError, interpreting, quoted

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict}
_COMPLEX = {"float32": np.complex64, "float64": np.complex128}


def decode(
    path: StrPath, node: Any, arrays: dict[str, Array], preferred: Iterable[type], plain: bool
) -> Any:
    """The tree that `node` describes. With `plain`, instances of classes become dicts."""
    decoder = _Decoder(path, arrays, tuple(preferred), plain)
    with interpreting(path):
        return decoder.decode(node)


class _Decoder:
    def __init__(
        self, path: StrPath, arrays: dict[str, Array], preferred: tuple[type, ...], plain: bool
    ) -> None:
        self._path = path
        self._unused = dict(arrays)
        self._preferred = preferred
        self._plain = plain
        self._found: dict[tuple[str, ...], type | None] = {}

    def decode(self, node: Any, *, hashable: bool = False) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        match _untag(node):
            case tag, list(pairs) if tag in _MAPPINGS:
                return _MAPPINGS[tag](
                    [(self.decode(key, hashable=True), self.decode(item)) for key, item in pairs]
                )
            case "tensor" | "complex_tensor", str():
                return host_tensor(self._array(node))
            case tag, list(items) if tag in _COLLECTIONS:
                hashable = hashable or tag != "tuple"
                return _COLLECTIONS[tag]([self.decode(item, hashable=hashable) for item in items])
            case "record", [str(module), str(name), dict(fields)]:
                values = {key: self.decode(item, hashable=hashable) for key, item in fields.items()}
                if self._plain:
                    return tuple(values.items()) if hashable else values
                return classes.rebuild(self._class(module, name, tuple(values)), values)
            case "scalar", dict(array):
                return self._array(array).reshape(())[()]
            case "float", str(digits):
                return struct.unpack(">d", bytes.fromhex(digits))[0]
            case "int", str(digits):
                return int(digits, 16)
            case "complex", [real, imaginary]:
                return complex(self.decode(real), self.decode(imaginary))
            case "bytes", str(digits):
                return bytes.fromhex(digits)
            case "dtype", str(name):
                return dtypes.BY_NAME[name]
            case tag, _:
                raise ValueError(f"it has a malformed entry of type {tag!r}")

    def _array(self, node: dict[str, Any]) -> Array:
        tag, name = _untag(node)
        # One use each, or a small file could ask for one large tensor a million times.
        array = self._unused.pop(name)
        if tag == "complex_tensor":
            return array.view(_COMPLEX[array.dtype.name]).reshape(array.shape[:-1])
        return array

    def _class(self, module: str, name: str, fields: tuple[str, ...]) -> type:
        key = (module, name, *fields)
        if key not in self._found:
            self._found[key] = classes.find(module, name, fields, self._preferred)
        if (cls := self._found[key]) is None:
            raise UnknownClassError(
                f"{quoted(self._path)} holds a {name!r} from {module!r}, with the fields "
                f"{list(fields)}. No named tuple or registered dataclass has that name and those "
                "fields, and loading imports nothing. Define or import the class first, or get "
                "dicts in its place with rv.load(path, plain=True)."
            )
        return cls


def _untag(node: dict[str, Any]) -> tuple[str, Any]:
    if len(node) != 1:
        raise ValueError(f"it has an entry with {len(node)} types")
    return next(iter(node.items()))
