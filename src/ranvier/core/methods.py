"""Gives `Tensor`'s methods the functions behind them, which are themselves built on tensors."""

import functools
import inspect

from ranvier.core import conversion, devices, indexing, operators, primitives
from ranvier.core.tensor import behind

behind.operators = {
    name: functools.partial(operators.apply, function)
    for name, function in inspect.getmembers(operators, inspect.isfunction)
}
behind.to_tensor = conversion.to_tensor
behind.matrix_transpose = primitives.matrix_transpose
behind.at = indexing.At
behind.read = indexing.read
behind.unstack = indexing.unstack
behind.device_of = devices.device_of
behind.backend_of = devices.backend_of
behind.place = devices.place
behind.wait = devices.wait
