"""An ONNX graph as plain data, which pickles and which `nn.save` can write."""

from collections.abc import Iterator
from typing import Any, TypeAlias, TypedDict

from numpy.typing import NDArray

from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.core.errors import UnsupportedError, printable

Array: TypeAlias = NDArray[Any]

# ONNX's element types, in the order of their numbers. Those in capitals have no dtype here.
_ELEMENT_TYPES = """
    UNDEFINED float32 uint8 int8 uint16 int16 int32 int64 STRING bool float16 float64 uint32 uint64
    COMPLEX64 COMPLEX128 bfloat16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ UINT4 INT4
    FLOAT4E2M1 FLOAT8E8M0 UINT2 INT2
"""


class Node(TypedDict):
    """One use of an operator. An absent input, or an output that nothing reads, is ""."""

    operator: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    #: The attributes that are graphs. They may read the values of the graphs around them.
    graphs: dict[str, "Graph"]


class Graph(TypedDict):
    """Nodes in running order, and the values that never change."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    constants: dict[str, Array]


def dtype_of(code: int) -> DType:
    """The dtype for the number of an ONNX element type."""
    name = dict(enumerate(_ELEMENT_TYPES.split())).get(code, str(code))
    if not name.islower():
        raise UnsupportedError(
            f"Ranvier has no dtype for the ONNX element type {name}. Export the model with "
            "booleans, integers of 8 to 64 bits and floats of 16 to 64."
        )
    return dtypes.as_dtype(name)


def label(node: Node) -> str:
    """A node as messages name it."""
    name = node["name"] or next(filter(None, node["outputs"]), "")
    return f"the {printable(node['operator'])} node {name!r}"


def every_node(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph and of the graphs inside it."""
    for node in graph["nodes"]:
        yield node
        for inner in node["graphs"].values():
            yield from every_node(inner)


def reads(node: Node) -> list[str]:
    """The values that a node takes, itself or through its graphs."""
    inner = [name for graph in node["graphs"].values() for name in free_names(graph)]
    return [*filter(None, node["inputs"]), *inner]


def free_names(graph: Graph) -> list[str]:
    """The values that a graph reads before it has made them."""
    made, free = {*graph["inputs"], *graph["constants"]}, []
    for node in graph["nodes"]:
        free += [name for name in reads(node) if name not in made]
        made.update(node["outputs"])
    return free + [name for name in graph["outputs"] if name not in made]


def pruned(graph: Graph) -> Graph:
    """A graph without the nodes, results and constants that none of its outputs needs."""
    needed, nodes = set(graph["outputs"]), []
    for node in reversed(graph["nodes"]):
        if not needed.isdisjoint(node["outputs"]):
            nodes.append(node.copy())
            nodes[-1]["outputs"] = [name if name in needed else "" for name in node["outputs"]]
            needed.update(reads(node))
    constants = {name: value for name, value in graph["constants"].items() if name in needed}
    return {**graph, "nodes": nodes[::-1], "constants": constants}
