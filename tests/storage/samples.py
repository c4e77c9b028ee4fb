"""Trees and hand-made files that the storage tests share."""

import dataclasses
import json
import struct
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

import ranvier as rv


@dataclasses.dataclass(frozen=True)
class Carry:
    weights: object
    frozen: frozenset


rv.tree.register_dataclass(Carry, static=["frozen"])


class Moments(NamedTuple):
    mean: object
    count: int


def everything():
    """One of each kind of value. fixtures/version_1.safetensors holds it, so never change it."""
    return {
        "tensors": {
            "kernel": rv.asarray(np.arange(6, dtype=np.float32).reshape(2, 3)),
            "half": rv.asarray(np.array([1.5, -2]).astype(rv.bfloat16)),
            "complex": rv.asarray(np.array([1 + 2j])),
            "mask": rv.asarray(np.array(True)),
        },
        "numbers": [0, 2**70, 0.1, float("inf"), 1 - 2j, np.float32(3)],
        (1, "key"): (None, True, "naïve", b"\0", rv.int8),
        "collections": [{1, 2}, OrderedDict(b=1, a=2)],
        "records": Carry(Moments(rv.asarray(np.array([7])), 3), frozenset(["dense_0"])),
    }


def exactly(value):
    """A form of `value` whose `==` sees types, order, dtypes and the bits of floats."""
    if isinstance(value, rv.Tensor | np.generic):
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes()
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    if isinstance(value, dict):
        return type(value), [exactly(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    if dataclasses.is_dataclass(value):
        return type(value), exactly(vars(value)["weights"]), value.frozen
    return type(value), value


def safetensors_bytes(header, payload=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + payload


def split_safetensors(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def npy_bytes(shape, descr="<f4", payload=b""):
    header = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode() + b"\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + payload
