"""Which of a file's initializers are trained, which are statistics, and which never change."""

import collections
from collections.abc import Iterable

import numpy as np

from ranvier.core import dtypes
from ranvier.pretrained.onnx.graph import Array, Graph, pruned, reads
from ranvier.pretrained.onnx.layer import Weight


def split(
    graph: Graph, initializers: set[str], fixed: Iterable[str]
) -> tuple[Graph, dict[str, Array], dict[str, Array]]:
    """The graph without its weights, its parameters and its buffers.

    `fixed` are values that shapes are made from. Some exporters write the numbers of a formula,
    such as an exponent, and masks as initializers, so scalars and those with infinities stay too.
    """
    fixed = set(fixed)
    weights = {
        name: x
        for name, x in graph["constants"].items()
        if name in initializers and name not in fixed and _can_be_trained(x)
    }
    # PyTorch writes equal weights once, and the others as an Identity. They must part in training.
    nodes = []
    for node in graph["nodes"]:
        if node["operator"] == "Identity" and node["inputs"][0] in weights:
            weights[node["outputs"][0]] = weights[node["inputs"][0]].copy()
        else:
            nodes.append(node)
    graph = pruned({**graph, "nodes": nodes, "constants": graph["constants"] | weights})
    constants = graph["constants"]
    norms = [node for node in nodes if node["operator"] == "BatchNormalization"]
    statistics = {name for node in norms for name in node["inputs"][3:]}
    # One that two nodes share cannot follow the batches of both.
    uses = collections.Counter(name for node in nodes for name in reads(node))
    kept = [name for name in weights if name in constants]
    params = {name: constants.pop(name) for name in kept if name not in statistics}
    buffers = {name: constants.pop(name) for name in kept if name in statistics and uses[name] == 1}
    return graph, params, buffers


def described(arrays: dict[str, Array]) -> dict[str, Weight]:
    """What the layer must know of some weights. A "/" would nest a name, so it becomes a "."."""
    taken, table = set(arrays), {}
    for value, x in arrays.items():
        name = value.replace("/", ".")
        while name != value and name in taken:
            name += "_"
        taken.add(name)
        # A vector is a scale or a variance if it lies about 1, and else a bias or a mean.
        fill = float(np.median(x.astype(np.float32)) > 0.5) if x.size == max(x.shape) else None
        table[value] = (name, x.shape, x.dtype.name, fill if x.ndim != 2 else None)
    return table


def _can_be_trained(x: Array) -> bool:
    return dtypes.is_floating(x.dtype) and x.ndim > 0 and x.size > 0 and bool(np.isfinite(x).all())
