"""Compiling a graph whose inputs have roles, and binding it to each set of constants."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ranvier.core import compilation, devices, hoisting
from ranvier.core.backend import Bound, BoundFirst
from ranvier.core.graph import Graph, Var
from ranvier.core.ownership import WhileAlive, twin
from ranvier.core.profile import Profile
from ranvier.core.tensor import Tensor

# What has been made from constants, by recipe, device and the identities of those constants. No
# part of the key comes from a call's other arguments, so one copy serves every shape.
_derived: WhileAlive[Tensor] = WhileAlive()


class _Recipe(NamedTuple):
    """How one value is made from the constants numbered `sources`."""

    fingerprint: str
    sources: tuple[int, ...]


class Compiled(BoundFirst):
    """`graph` on `device`, with its work on constants alone done once for each set of them."""

    def __init__(self, graph: Graph, device: str) -> None:
        self.roles = graph.roles
        self._device = device
        self._backend = devices.backend_of(device)
        constants = graph.inputs[: graph.roles.constant]
        parts = hoisting.split(graph, self._backend.with_packing)
        self._once, each = parts or (Graph(constants, [], constants), graph)
        self._executable = compilation.executable_for(each, device)
        self.returns_views = self._executable.returns_views
        places = {var: place for place, var in enumerate(constants)}
        self._makers = {
            var: n for n, each in enumerate(self._once.equations) for var in each.outputs
        }
        # For each constant of the executable: which of ours it is, or else how it is made.
        self._needs = [
            places[var] if var in places else self._recipe(var, places)
            for var in self._once.outputs
        ]
        self._bound: WhileAlive[Bound] = WhileAlive()

    def bind(self, constants: Sequence[Tensor]) -> Bound:
        key = tuple(map(id, constants))
        return self._bound.get(key) or self._bound.put(
            key, constants, self._executable.bind(self._prepared(constants))
        )

    def explain(self) -> str:
        made = [var.spec for var in self._once.outputs if var not in self._once.inputs]
        note = f"\nmade once from the constants: {', '.join(map(str, made))}" if made else ""
        return self._executable.explain() + note

    def profile(self, arguments: Sequence[Tensor]) -> Profile:
        constants, state, fresh = self.roles.split(arguments)
        return self.bind(constants).profile(state, fresh)

    def _prepared(self, constants: Sequence[Tensor]) -> list[Tensor]:
        """The executable's constants, none of which keeps one of `constants` alive."""
        made = self._made_from(constants)
        return [
            self._resident(constants[need]) if isinstance(need, int) else made[need]
            for need in self._needs
        ]

    def _made_from(self, constants: Sequence[Tensor]) -> dict[_Recipe, Tensor]:
        """The value of each recipe. One compiled call makes all those that nobody has made yet."""

        def key(recipe: _Recipe) -> Hashable:
            return recipe.fingerprint, self._device, *[id(constants[i]) for i in recipe.sources]

        made: dict[_Recipe, Tensor] = {}
        missing: dict[_Recipe, Var] = {}
        for need, var in zip(self._needs, self._once.outputs, strict=True):
            if isinstance(need, _Recipe):
                if (found := _derived.get(key(need))) is None:
                    missing[need] = var
                else:
                    made[need] = found
        if missing:
            graph = self._making(list(missing.values()))
            given = dict(zip(self._once.inputs, constants, strict=True))
            executable = compilation.executable_for(graph, self._device)
            results = executable(
                [devices.place(given[v], self._device) for v in graph.inputs], self._device
            )
            for recipe, result in zip(missing, results, strict=True):
                sources = [constants[place] for place in recipe.sources]
                made[recipe] = _derived.put(key(recipe), sources, result)
        return made

    def _resident(self, constant: Tensor) -> Tensor:
        """`constant` on the device. Host data is sent once, and not with every call."""
        placement = constant._placement
        if placement == self._device or (placement is None and self._backend.on_host):
            return twin(constant)
        key = self._device, id(constant)
        if (found := _derived.get(key)) is not None:
            return found
        return _derived.put(key, [constant], devices.place(constant, self._device))

    def _recipe(self, var: Var, places: dict[Var, int]) -> _Recipe:
        graph = self._making([var])
        return _Recipe(graph.fingerprint, tuple([places[source] for source in graph.inputs]))

    def _making(self, values: list[Var]) -> Graph:
        """The graph that makes `values` from the constants that they depend on."""
        # A walk of all the equations for each weight would cost the square of a model's depth.
        needed, pending = set[int](), list(values)
        while pending:
            if (maker := self._makers.get(pending.pop())) is not None and maker not in needed:
                needed.add(maker)
                pending += self._once.equations[maker].inputs
        equations = [self._once.equations[maker] for maker in sorted(needed)]
        made = {var for equation in equations for var in equation.outputs}
        used = [var for equation in equations for var in equation.inputs if var not in made]
        return Graph(dict.fromkeys(used), equations, values)
