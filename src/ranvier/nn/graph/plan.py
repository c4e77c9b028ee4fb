"""A model's graph as a flat list of named steps: the form that is run, saved and drawn."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ranvier.core.dtypes import DType, float16
from ranvier.core.errors import ArgumentError
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.layer import Composite, Layer, options_of, require_layer, snake_case
from ranvier.nn.nodes import Adapter, Hook, Node, Notes, in_order
from ranvier.nn.paths import ancestors


class PlanStep(NamedTuple):
    """A layer applied to the results of earlier steps. Steps with one path share one layer."""

    layer: Layer
    path: str
    inputs: tuple[int, ...]
    keywords: tuple[tuple[str, int], ...]

    @property
    def sources(self) -> tuple[int, ...]:
        """The steps that this one reads, as inputs or by keyword."""
        return (*self.inputs, *(position for _, position in self.keywords))


class Plan(NamedTuple):
    """Steps in running order. The last gives the model's output."""

    steps: tuple[PlanStep, ...]
    spare: frozenset[str] = frozenset()
    compute_dtype: DType | None = None
    hooks: tuple[Hook, ...] = ()
    adapters: tuple[Adapter, ...] = ()
    #: By path, the layers that do not compute in `compute_dtype`. None is the weights' dtype.
    precisions: tuple[tuple[str, DType | None], ...] = ()

    @property
    def half_dtype(self) -> DType | None:
        """A half type in which mixed precision has some layer compute: float16 if any does."""
        used = [
            each
            for each in (self.compute_dtype, *dict(self.precisions).values())
            if each is not None
        ]
        return float16 if float16 in used else next(iter(used), None)

    @property
    def inputs(self) -> dict[str, InputLayer]:
        """The inputs, by name."""
        return {s.path: s.layer for s in self.steps if isinstance(s.layer, InputLayer)}


def make_plan(root: Node) -> tuple[Plan, list[Node]]:
    """The plan of the graph that ends at `root`, and the node of each step."""
    nodes: list[Node] = []
    notes: list[Notes] = []
    position: dict[Node, int] = {}
    inputs: dict[str | None, Node] = {}
    for node in in_order(root):
        if node.notes is not None:
            notes.append(node.notes)
            position[node] = position[node.inputs[0]]
        elif isinstance(node.layer, InputLayer) and _repeats_input(node, inputs):
            position[node] = position[inputs[node.layer.name]]
        else:
            position[node] = len(nodes)
            nodes.append(node)
    paths = _assign_paths(nodes, {id(layer): path for note in notes for layer, path in note.paths})
    steps = tuple(
        PlanStep(
            node.layer,
            paths[id(node.layer)],
            tuple(position[source] for source in node.inputs),
            tuple(sorted((name, position[source]) for name, source in node.keywords.items())),
        )
        for node in nodes
    )
    spare = frozenset().union(*(note.spare for note in notes)).difference(paths.values())
    policies = [note.compute_dtype for note in notes if note.compute_dtype is not None]
    hooks = {(id(h.layer), h.on, id(h.function)): h for note in notes for h in note.hooks}
    kept = tuple(hook for hook in hooks.values() if id(hook.layer) in paths)
    adapters = tuple(sorted({each for note in notes for each in _moved_adapters(note, paths)}))
    precisions = {path: dtype for note in notes for path, dtype in _moved_precisions(note, paths)}
    policy = policies[-1] if policies else None
    return Plan(steps, spare, policy, kept, adapters, tuple(sorted(precisions.items()))), nodes


def make_graph(plan: Plan, change: Callable[[str, Layer], Layer] = lambda _, layer: layer) -> Node:
    """The graph of a plan, with each layer but the inputs passed through `change`."""
    nodes: list[Node] = []
    layers: dict[str, Layer] = {}
    paths = []
    heirs: dict[int, Layer] = {}
    for layer, path, inputs, keywords in plan.steps:
        if path not in layers:
            new = layers[path] = layer if isinstance(layer, InputLayer) else change(path, layer)
            require_layer(new)
            # A block put in a layer's place may hold that layer, which then keeps its path.
            heirs[id(layer)] = layer if isinstance(new, Composite) else new
            paths.append((heirs[id(layer)], path))
        sources = tuple(nodes[index] for index in inputs)
        nodes.append(layers[path]._attach(sources, {k: nodes[i] for k, i in keywords}, ()))
    hooks = tuple(hook._replace(layer=heirs[id(hook.layer)]) for hook in plan.hooks)
    notes = Notes(
        tuple(paths), plan.spare, plan.compute_dtype, hooks, plan.adapters, plan.precisions
    )
    return nodes[-1].noted(notes)


def cut(plan: Plan, end: Node) -> Node:
    """The graph that ends at `end`, one of the plan's nodes, with its layers' paths kept."""
    kept = {id(node.layer) for node in in_order(end)}
    paths = tuple((step.layer, step.path) for step in plan.steps if id(step.layer) in kept)
    spare = plan.spare.union(step.path for step in plan.steps if id(step.layer) not in kept)
    return end.noted(
        Notes(paths, spare, plan.compute_dtype, plan.hooks, plan.adapters, plan.precisions)
    )


def _moved_adapters(note: Notes, paths: dict[int, str]) -> Iterable[Adapter]:
    """The adapters of the note's layers that are still in the graph, under their new paths."""
    moves = {old: paths[id(layer)] for layer, old in note.paths if id(layer) in paths}
    for adapter in note.adapters:
        for old in (adapter.path, *ancestors(adapter.path)):
            if old in moves:
                yield adapter._replace(path=moves[old] + adapter.path.removeprefix(old))


def _moved_precisions(note: Notes, paths: dict[int, str]) -> Iterable[tuple[str, DType | None]]:
    """As `_moved_adapters`, for the dtypes of single layers."""
    chosen = dict(note.precisions)
    for layer, old in note.paths:
        if old in chosen and id(layer) in paths:
            yield paths[id(layer)], chosen[old]


def _repeats_input(node: Node, inputs: dict[str | None, Node]) -> bool:
    first = inputs.setdefault(node.layer.name, node)
    return first is not node and options_of(first.layer) == options_of(node.layer)


def _assign_paths(nodes: list[Node], earlier: dict[int, str]) -> dict[int, str]:
    """A path for each layer: its given name, else the path it had before, else its position."""
    names = _Paths()
    pending: dict[int, tuple[Layer, str, str | None]] = {}
    for node in nodes:
        layer, prefix = node.layer, ""
        for block in node.within:
            names.claim(f"{prefix}{block.name}", block)
            prefix += f"{block.name}/"
        if id(layer) in pending:
            continue
        former = earlier.get(id(layer))
        if former is not None:
            prefix = former[: former.rfind("/") + 1]
            names.blocks.update(ancestors(former))
        pending[id(layer)] = layer, prefix, former

    paths = {}
    for key, (layer, prefix, _) in pending.items():
        if layer.name is not None:
            paths[key] = names.claim(prefix + layer.name, layer)
    for key, (layer, _, former) in pending.items():
        if key not in paths and former is not None and names.is_free(former):
            paths[key] = names.claim(former, layer)
    for key, (layer, prefix, _) in pending.items():
        if key not in paths:
            stem = prefix + snake_case(type(layer).__name__)
            paths[key] = names.claim(names.next_free(stem), layer)
    return paths


class _Paths:
    """Who holds each path."""

    def __init__(self) -> None:
        self.holders: dict[str, Layer] = {}
        self.blocks: set[str] = set()
        self.counts: collections.Counter[str] = collections.Counter()

    def is_free(self, path: str) -> bool:
        return path not in self.holders and path not in self.blocks

    def next_free(self, stem: str) -> str:
        while not self.is_free(path := f"{stem}_{self.counts[stem]}"):
            self.counts[stem] += 1
        return path

    def claim(self, path: str, layer: Layer) -> str:
        holder = self.holders.setdefault(path, layer)
        if holder is not layer or (path in self.blocks and not isinstance(layer, Composite)):
            other = "a block" if holder is layer else f"a {type(holder).__name__}"
            raise ArgumentError(
                f"Two layers are named {path!r}: {other} and a {type(layer).__name__}. Rename one "
                "(a copy takes copy(name=...)), or apply one layer object twice to share it."
            )
        return path
