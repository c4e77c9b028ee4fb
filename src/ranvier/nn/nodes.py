"""The nodes that models are built from. Adding one costs the same however large the graph is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ranvier.core.dtypes import DType
    from ranvier.nn.layer import Layer
    from ranvier.nn.model import Model


class Node:
    """One application of a layer, inside the named blocks `within`."""

    __slots__ = ("inputs", "keywords", "layer", "notes", "within")

    def __init__(
        self,
        layer: Layer,
        inputs: tuple[Node, ...],
        keywords: Mapping[str, Node],
        within: tuple[Layer, ...] = (),
        notes: Notes | None = None,
    ) -> None:
        self.layer = layer
        self.inputs = inputs
        self.keywords = keywords
        self.within = within
        self.notes = notes

    def noted(self, notes: Notes) -> Node:
        """A node that computes nothing: it stands for this one, and carries `notes`."""
        return Node(self.layer, (self,), {}, notes=notes)


class ModelBase:
    """What a layer is applied to: a model, as seen by the layers that it is made of."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def _grown(
        self, layer: Layer, inputs: Sequence[object], keywords: Mapping[str, object]
    ) -> Model:
        """The model that applies `layer` to the outputs of `inputs`, of which this is the first."""
        raise NotImplementedError


class Hook(NamedTuple):
    """A function that is shown a layer's values on some occasion."""

    layer: Layer
    on: str
    function: Callable[[Any], object]


class Adapter(NamedTuple):
    """A low-rank product that the dense layer at `path` adds to its own, times `scale`."""

    path: str
    rank: int
    scale: float


class Notes(NamedTuple):
    """What a model that was cut, changed or loaded passes on to the models built from it."""

    #: The paths that its layers had, which position alone might no longer give them.
    paths: tuple[tuple[Layer, str], ...]
    #: The paths of the layers that were cut away. Their weights and inputs are ignored.
    spare: frozenset[str]
    compute_dtype: DType | None
    hooks: tuple[Hook, ...]
    #: Under the paths that `paths` has.
    adapters: tuple[Adapter, ...]
    precisions: tuple[tuple[str, DType | None], ...]


def in_order(root: Node) -> Iterator[Node]:
    """Every node once, after its inputs, which are visited from left to right."""
    seen = {root}
    stack = [(root, _sources(root))]
    while stack:
        node, sources = stack[-1]
        source = next((source for source in sources if source not in seen), None)
        if source is None:
            stack.pop()
            yield node
        else:
            seen.add(source)
            stack.append((source, _sources(source)))


def _sources(node: Node) -> Iterator[Node]:
    return iter((*node.inputs, *(node.keywords[keyword] for keyword in sorted(node.keywords))))
