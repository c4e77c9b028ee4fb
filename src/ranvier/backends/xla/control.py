"""Loops, branches and calls. Each passes the fault record in and out of its nested graphs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax import lax

from ranvier.backends.xla.faults import Faults, can_fault
from ranvier.backends.xla.rule import Array, Rule
from ranvier.core.graph import Graph

# Values with the fault record, which is None around graphs that cannot fault.
_State: TypeAlias = tuple[list[Array], Array | None]


class ControlFlow:
    """The rules for primitives with nested graphs, which `lower` turns into JAX operations."""

    def __init__(
        self, lower: Callable[[Graph, Sequence[Array]], list[Array]], faults: Faults
    ) -> None:
        self._lower = lower
        self._faults = faults
        self.rules: dict[str, Rule] = {
            "scan": self.scan,
            "while": self.while_,
            "cond": self.cond,
            "remat": self.call,
            "custom_vjp": self.call,
            "attention": self.call,
            "attention_grad": self.call,
            "barrier": lambda *operands: lax.optimization_barrier(operands),  # type: ignore[no-untyped-call]
        }

    def scan(
        self, *operands: Array, body: Graph, length: int, consts: int, carries: int, reverse: bool
    ) -> list[Array]:
        fixed, xs = operands[:consts], operands[consts + carries :]

        def step(state: _State, x: Sequence[Array]) -> tuple[_State, list[Array]]:
            results, record = self._nested(body, [*fixed, *state[0], *x], state[1])
            return (results[:carries], record), results[carries:]

        start = self._enter(operands[consts : consts + carries], body)
        end, ys = lax.scan(step, start, xs, length, reverse)
        return self._leave(end) + ys

    def while_(self, *operands: Array, test: Graph, body: Graph, consts: int) -> list[Array]:
        fixed = operands[:consts]

        def goes_on(state: _State) -> Array:
            values, record = state
            flag = values[-1]
            # After a fault the values mean nothing, and might keep the loop going for ever.
            return flag if record is None else flag & (record[0] == 0)

        def step(state: _State) -> _State:
            return self._nested(body, [*fixed, *state[0]], state[1])

        def tested(state: _State) -> _State:
            flags, record = self._nested(test, [*fixed, *state[0]], state[1])
            return [*state[0], *flags], record

        start = self._enter(operands[consts:], test, body)
        if not can_fault(test):
            end = lax.while_loop(lambda state: goes_on(tested(state)), step, start)
            return self._leave(end)
        # XLA's test can return no record, so this one runs in the body and its flag is carried.
        end = lax.while_loop(
            goes_on, lambda state: tested(step((state[0][:-1], state[1]))), tested(start)
        )
        return self._leave(end)[:-1]

    def cond(self, pred: Array, *operands: Array, if_true: Graph, if_false: Graph) -> list[Array]:
        end = lax.cond(
            pred,
            lambda state: self._nested(if_true, *state),
            lambda state: self._nested(if_false, *state),
            self._enter(operands, if_true, if_false),
        )
        return self._leave(end)

    def call(self, *operands: Array, body: Graph, **_: Any) -> list[Array]:
        return self._lower(body, operands)

    def _enter(self, values: Sequence[Array], *graphs: Graph) -> _State:
        return list(values), self._faults.current() if any(map(can_fault, graphs)) else None

    def _nested(self, graph: Graph, values: Sequence[Array], record: Array | None) -> _State:
        outer, self._faults.record = self._faults.record, record
        state = self._lower(graph, values), self._faults.record
        self._faults.record = outer
        return state

    def _leave(self, state: _State) -> list[Array]:
        values, record = state
        if record is not None:
            self._faults.record = record
        return values
