"""Control flow from Python functions on lists of tensors, which may close over other tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ranvier.core import tracing
from ranvier.core.primitives import control, row_of
from ranvier.core.tensor import Tensor
from ranvier.transforms.graphs import share_captures
from ranvier.transforms.staging import specs_of

Tensors: TypeAlias = Sequence[Tensor]


def scan(
    step: Callable[[Tensors, Tensors], Tensors],
    carry: Tensors,
    xs: Tensors,
    length: int,
    reverse: bool = False,
) -> list[Tensor]:
    """`(*carry, *ys)`, where `step(carry, x)` gives `(*carry, *y)`."""
    count = len(carry)
    specs = [*specs_of(carry), *map(row_of, xs)]
    body = tracing.trace(lambda *inputs: step(inputs[:count], inputs[count:]), specs)
    return bind_scan(body, carry, xs, length, reverse)


def bind_scan(
    body: tracing.Traced, carry: Tensors, xs: Tensors, length: int, reverse: bool
) -> list[Tensor]:
    """`scan` with a body that is traced already."""
    consts, (graph,) = share_captures([body])
    params: dict[str, Any] = {"body": graph, "length": length, "reverse": reverse}
    params.update(consts=len(consts), carries=len(carry))
    return control.scan.bind([*consts, *carry, *xs], params)


def while_loop(
    test: Callable[[Tensors], Tensors], step: Callable[[Tensors], Tensors], carry: Tensors
) -> list[Tensor]:
    """The last carry, where `test(carry)` gives a list of one flag and `step(carry)` the next."""
    specs = specs_of(carry)
    traced_test = tracing.trace(lambda *inputs: test(inputs), specs)
    return bind_while(traced_test, tracing.trace(lambda *inputs: step(inputs), specs), carry)


def bind_while(test: tracing.Traced, body: tracing.Traced, carry: Tensors) -> list[Tensor]:
    """`while_loop` with functions that are traced already."""
    consts, graphs = share_captures([test, body])
    params = {"test": graphs[0], "body": graphs[1], "consts": len(consts)}
    return control.while_.bind([*consts, *carry], params)


def cond(
    pred: Tensor, if_true: Callable[[], Tensors], if_false: Callable[[], Tensors]
) -> list[Tensor]:
    """The results of the function that `pred` chooses."""
    return bind_cond(pred, tracing.trace(if_true, []), tracing.trace(if_false, []), [])


def bind_cond(
    pred: Tensor, if_true: tracing.Traced, if_false: tracing.Traced, operands: Tensors
) -> list[Tensor]:
    """`cond` with functions of `operands` that are traced already."""
    captured, graphs = share_captures([if_true, if_false])
    params = {"if_true": graphs[0], "if_false": graphs[1]}
    return control.cond.bind([pred, *captured, *operands], params)
