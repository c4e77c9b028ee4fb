"""Which values of a graph are needed while it is traced, such as the shape of a `Reshape`."""

from collections.abc import Collection
from typing import Any

from ranvier.core.spec import Spec
from ranvier.pretrained.onnx.graph import Graph, Node
from ranvier.pretrained.onnx.rules import rule_for


def needed_early(graph: Graph, opset: int, kinds: Collection[Any]) -> dict[str, Node]:
    """The inputs of these `kinds` and all that they are made from, each with a node that needs it.

    The search ends at an input whose type alone is read, as by `Shape`.
    """
    needed: dict[str, Node] = {}

    def search(graph: Graph) -> None:
        for node in reversed(graph["nodes"]):
            reader = next((needed[name] for name in node["outputs"] if name in needed), None)
            for inner in node["graphs"].values():
                if reader is not None:
                    needed.update(dict.fromkeys(inner["outputs"], reader))
                search(inner)
            for name, kind in zip(node["inputs"], rule_for(node, opset).kinds(node), strict=True):
                if name and (kind in kinds or (reader is not None and kind is not Spec)):
                    needed[name] = node if reader is None else reader

    search(graph)
    return needed
