"""Calling one trace of a jitted function: its inputs' roles, its device, and donation."""

from collections.abc import Sequence

from ranvier.core import devices, ownership, primitives
from ranvier.core.backend import Bound
from ranvier.core.binding import Compiled
from ranvier.core.contents import copy_borrowed, placement_of
from ranvier.core.graph import Graph, Roles, Var
from ranvier.core.primitives import control
from ranvier.core.profile import Profile
from ranvier.core.tensor import Tensor


class Caller:
    """A graph whose first `constants` inputs are constant, and whose `donated` ones are given up.

    Operands and results are in the order of the graph as it was traced.
    """

    def __init__(self, graph: Graph, constants: int, donated: Sequence[int]) -> None:
        successors = _successors(graph, donated)
        self._constants, self._donated = constants, donated
        self._state = list(successors)
        self._fresh = [i for i in range(constants, len(graph.inputs)) if i not in successors]
        first = list(successors.values())
        order = first + [i for i in range(len(graph.outputs)) if i not in first]
        self._result_places = sorted(range(len(order)), key=order.__getitem__)
        self._graph = Graph(
            [graph.inputs[i] for i in (*range(constants), *self._state, *self._fresh)],
            graph.equations,
            [graph.outputs[i] for i in order],
            roles=Roles(constants, len(successors)),
        )
        self._compiled: dict[str, Compiled] = {}

    def __call__(
        self, operands: list[Tensor], chosen: str | None, borrowed: Sequence[Tensor]
    ) -> list[Tensor]:
        """The results. The memory of the `borrowed` operands is a caller's, who may change it."""
        given = [operands[place] for place in self._donated] if self._donated else ()
        compiled, placement = self._place(operands, chosen)
        if borrowed and compiled.returns_views:
            for tensor in borrowed:
                copy_borrowed(tensor)
        bound = compiled.bind(operands[: self._constants])
        if given:
            return self._call_giving(bound, operands, given, placement)
        return bound((), operands[self._constants :], placement)[1]

    def explain(self, operands: list[Tensor], chosen: str | None) -> str:
        """How the backend runs the graph. No operand's data is read."""
        return self._on(chosen or _device_of(operands)[0]).explain()

    def profile(self, operands: list[Tensor], chosen: str | None) -> Profile:
        """The cost of each kernel. Nothing is donated."""
        compiled, _ = self._place(operands, chosen)
        state, fresh = ([operands[i] for i in places] for places in (self._state, self._fresh))
        return compiled.bind(operands[: self._constants]).profile(state, fresh)

    def _place(self, operands: list[Tensor], chosen: str | None) -> tuple[Compiled, str | None]:
        """The code for `operands` and the placement of its results. Stray operands are moved."""
        device, placement = (chosen, chosen) if chosen else _device_of(operands)
        if placement is not None:
            for place in range(self._constants, len(operands)):
                if placement_of(operands[place]) not in (None, device):
                    operands[place] = devices.place(operands[place], device)
        return self._compiled.get(device) or self._on(device), placement

    def _on(self, device: str) -> Compiled:
        if device not in self._compiled:
            self._compiled[device] = Compiled(self._graph, device)
        return self._compiled[device]

    def _call_giving(
        self, bound: Bound, operands: list[Tensor], given: Sequence[Tensor], placement: str | None
    ) -> list[Tensor]:
        # Through twins, a tensor that is passed twice shows as shared, and is not written over.
        twins = {place: ownership.twin(operands[place]) for place in self._state + self._fresh}
        spares = [
            twins[place] if tensor is operands[place] else ownership.twin(tensor)
            for place, tensor in zip(self._donated, given, strict=True)
        ]
        for tensor in given:
            ownership.give_up(tensor)
        state, fresh = ([twins[i] for i in places] for places in (self._state, self._fresh))
        try:
            next_state, others = bound(state, fresh, placement, spent=True)
        except BaseException:
            if not bound.has_used_up(state):
                for tensor, spare in zip(given, spares, strict=True):
                    ownership.take_back(tensor, spare)
            raise
        results = [*next_state, *others]
        return [results[place] for place in self._result_places]


def _device_of(operands: Sequence[Tensor]) -> tuple[str, str | None]:
    """Where `operands` have a call run, and the placement of its results."""
    placement = devices.common_placement(operands)
    device = placement or devices.default_device()
    return device, placement or devices.implied_placement(device)


def _successors(graph: Graph, donated: Sequence[int]) -> dict[int, int]:
    """For each donated input that can have one, the output to put in its memory.

    An update of an input goes there first. The other outputs take inputs of their type in order.
    """
    if not donated:
        return {}
    free = {graph.inputs[place]: place for place in donated}
    origins = _update_origins(graph)
    pairs: dict[int, int] = {}
    for output, var in enumerate(graph.outputs):
        origin = origins.get(var, var)
        if origin in free and origin.spec == var.spec:
            pairs[output] = free.pop(origin)
    for output, var in enumerate(graph.outputs):
        match = next((given for given in free if given.spec == var.spec), None)
        if match is not None and output not in pairs:
            pairs[output] = free.pop(match)
    return {place: output for output, place in pairs.items()}


def _update_origins(graph: Graph) -> dict[Var, Var]:
    """For each value that writes, reshapes, loops or branches made of another, that other."""
    origins: dict[Var, Var] = {}
    for primitive, inputs, outputs, params, _ in graph.equations:
        before: Sequence[Var | None] = ()
        if primitive in (primitives.scatter, primitives.reshape):
            before = inputs[:1]
        elif primitive is primitives.select:
            before = inputs[-1:]
        elif primitive in (control.scan, control.while_):
            before = inputs[params["consts"] :][: params.get("carries")]
        elif primitive is control.cond:
            branch = params["if_true"]
            inner, operands = (
                _update_origins(branch),
                dict(zip(branch.inputs, inputs[1:], strict=True)),
            )
            before = [operands.get(inner.get(var, var)) for var in branch.outputs]
        for old, new in zip(before, outputs, strict=False):
            if old is not None:
                origins[new] = origins.get(old, old)
    return origins
