"""Running a plan on some steps of a sequence, with a memory of the steps before."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn.casting import cast_floats
from ranvier.nn.graph.execution import ForwardPass
from ranvier.nn.graph.plan import Plan
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.history import History, Memory
from ranvier.nn.layer import Layer
from ranvier.nn.weights import Weights
from ranvier.transforms.compiling.jitted import Jitted


class Context(NamedTuple):
    """What no step changes: the inputs that are given whole, and what is made of those alone."""

    inputs: dict[str, Tensor]
    constants: dict[str, Tree]


class DecodingPass(ForwardPass):
    """An inference pass in which the layers that depend on the inputs `sequences` get `history`."""

    def __init__(
        self, plan: Plan, weights: Weights, sequences: Collection[str], history: History
    ) -> None:
        super().__init__(plan, weights)
        self._shared = history
        self._stepping = _reached(plan, sequences)
        read = {i for index in self._stepping for i in plan.steps[index].sources}
        self._constant = (read & _reached(plan, plan.inputs)) - self._stepping
        self._pending = (i for i, s in enumerate(plan.steps) if not isinstance(s.layer, InputLayer))
        self._is_inside = False

    def _apply(
        self, path: str, layer: Layer, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if self._is_inside:
            return super()._apply(path, layer, inputs, keywords)
        index = next(self._pending)
        self.history = self._shared if index in self._stepping else None
        self._is_inside = True
        output = super()._apply(path, layer, inputs, keywords)
        self._is_inside = False
        if index not in self._constant:
            return output
        # The layers that led here were traced for their masks alone, and drop out of the graph.
        known = self._shared.constant(path, output)
        return self.masks.carry(output, known) if self.masks else known


class Decoding(NamedTuple):
    """The compiled functions of a decoder. They close over the weights, so no call walks those."""

    #: From the context's inputs and one step of the others: the first memory, and the `Context`.
    begin: Jitted
    #: From `(memory, context, steps, counts)`: the next memory, and the output.
    advance: Jitted
    #: The same with None for the output, and so without the work that only the output needs.
    absorb: Jitted


def compile_decoding(plan: Plan, weights: Weights, capacity: int) -> Decoding:
    """The functions for these weights, and a cache that starts with room for `capacity` steps."""
    dtype = weights.dtype
    weights = Weights(weights.params, weights.buffers, (), dtype)

    def begin(whole: Any, steps: Any) -> tuple[Memory, Context]:
        starts = ops.zeros(_leading(steps)[:1], dtype=dtypes.int64)
        history, unseen = History(starts[:, None]), plan._replace(hooks=())
        DecodingPass(unseen, weights, steps, history).whole(unseen, whole | steps)
        memory = Memory(starts, history.carried, history.cached).with_capacity(capacity)
        return memory, Context(whole, history.constants)

    def advance(
        memory: Memory,
        context: Context,
        steps: dict[str, Tensor],
        counts: Tensor | None,
    ) -> tuple[Memory, Any]:
        length = _leading(steps)[1]
        positions = memory.positions[:, None] + ops.arange(length, dtype=dtypes.int64)
        history = History(positions, counts, memory, context.constants)
        run = DecodingPass(plan, weights, steps, history)
        output = run.whole(plan, context.inputs | steps)[-1]
        ends = memory.positions + (length if counts is None else counts)
        after = Memory(ends, history.carried, history.cached)
        return after, cast_floats(output, dtype)

    def absorb(memory: Memory, *given: Any) -> tuple[Memory, None]:
        return advance(memory, *given)[0], None

    return Decoding(
        Jitted(begin),
        # Their shapes are already few, and a caller could not pad them.
        Jitted(advance, donate="memory", is_quiet=True),
        Jitted(absorb, donate="memory", is_quiet=True),
    )


def _leading(steps: Mapping[str, Tensor]) -> Sequence[int]:
    first: Tensor = tree.leaves(steps)[0]
    return first.shape[:2]


def _reached(plan: Plan, inputs: Collection[str]) -> set[int]:
    """The steps of the plan that depend on these inputs."""
    reached: set[int] = set()
    for index, step in enumerate(plan.steps):
        is_one = isinstance(step.layer, InputLayer) and step.path in inputs
        if is_one or not reached.isdisjoint(step.sources):
            reached.add(index)
    return reached
