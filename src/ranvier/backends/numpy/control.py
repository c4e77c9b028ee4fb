"""Loops, branches and callbacks, as Python loops, branches and calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ranvier.backends.numpy.kernel import Array, Kernel
from ranvier.core import devices
from ranvier.core.backend import Interpreter
from ranvier.core.graph import Graph
from ranvier.core.primitives import control
from ranvier.core.spec import Spec


def _runner(graph: Graph) -> Callable[[Sequence[Array]], list[Array]]:
    return Interpreter(devices.backend_of("numpy"), graph, "numpy").run


def scan(
    *operands: Array, body: Graph, length: int, consts: int, carries: int, reverse: bool
) -> list[Array]:
    step = _runner(body)
    fixed, xs = operands[:consts], operands[consts + carries :]
    carry = list(operands[consts : consts + carries])
    ys = [np.empty((length, *row.shape), row.dtype) for row in body.output_specs[carries:]]
    for index in reversed(range(length)) if reverse else range(length):
        results = step([*fixed, *carry, *[x[index, ...] for x in xs]])
        carry = results[:carries]
        for y, row in zip(ys, results[carries:], strict=True):
            y[index] = row
    return carry + ys


def while_(*operands: Array, test: Graph, body: Graph, consts: int) -> list[Array]:
    goes_on, step = _runner(test), _runner(body)
    fixed, carry = operands[:consts], list(operands[consts:])
    while goes_on([*fixed, *carry])[0]:
        carry = step([*fixed, *carry])
    return carry


def cond(pred: Array, *operands: Array, if_true: Graph, if_false: Graph) -> list[Array]:
    return _runner(if_true if pred else if_false)(operands)


def call(*operands: Array, body: Graph, **_: Any) -> list[Array]:
    return _runner(body)(operands)


def callback(handle: Array, *operands: Array, results: tuple[Spec, ...]) -> list[Array]:
    # The function may keep or change its arguments, which compiled code may be about to reuse.
    return list(control.function_of(int(handle))(*[np.array(x) for x in operands]))


KERNELS: dict[str, Kernel] = {
    "scan": scan,
    "while": while_,
    "cond": cond,
    "remat": call,
    "custom_vjp": call,
    "attention": call,
    "attention_grad": call,
    "barrier": lambda *operands: operands,
    "callback": callback,
}
