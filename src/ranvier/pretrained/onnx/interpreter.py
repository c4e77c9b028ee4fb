"""Applying a graph's nodes to tensors.

A value is held as a tensor, as a NumPy array if it is known while tracing, as `ChannelsLast`, or as
a list for one of ONNX's sequences. An image stays channels-last from its first convolution until a
node needs the file's order.
"""

import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import devices, tracing, tree
from ranvier.core.errors import Error, FormatError, UnsupportedError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.nn import Scope
from ranvier.pretrained.onnx.folding import needed_early
from ranvier.pretrained.onnx.graph import Graph, Node, label
from ranvier.pretrained.onnx.rules import (
    Channels,
    Held,
    Known,
    NodeCall,
    Rule,
    Tensors,
    Wished,
    rule_for,
)


@dataclasses.dataclass(frozen=True)
class ChannelsLast:
    """A tensor of three axes or more, whose last is the file's second."""

    tensor: Tensor


class Interpreter:
    """One pass through a model's graph. `buffers` has the names of the buffers, by value."""

    def __init__(self, graph: Graph, opset: int, scope: Scope, buffers: dict[str, str]) -> None:
        self._graph = graph
        self._opset = opset
        self._scope = scope
        self._buffers = buffers
        # Only these are folded. Other constants are left to the backend, whose bits are portable.
        self._early = needed_early(graph, opset, (Known, Wished))

    def outputs(self, inputs: Sequence[Tensor], weights: Mapping[str, Tensor]) -> list[Tensor]:
        """The graph's outputs."""
        results = self._run(self._graph, inputs, ChainMap(dict(weights)), self._scope.training)
        return [_tensor(value) for value in results]

    def _run(
        self, graph: Graph, inputs: Sequence[Any], outer: ChainMap[str, Any], training: bool
    ) -> list[Any]:
        values = outer.new_child({name: np.asarray(x) for name, x in graph["constants"].items()})
        values.update(zip(graph["inputs"], inputs, strict=True))
        for node in graph["nodes"]:
            with _blaming(node):
                results = self._apply(node, values, training)
                if any(node["outputs"][len(results) :]):
                    raise UnsupportedError(f"Ranvier gives only its first {len(results)} outputs.")
            values.update(zip(node["outputs"], results, strict=False))
        return [values[name] for name in graph["outputs"]]

    def _apply(self, node: Node, values: ChainMap[str, Any], training: bool) -> list[Any]:
        rule = rule_for(node, self._opset)
        kinds = rule.kinds(node)
        inputs = [values[name] if name else None for name in node["inputs"]]
        rank = _channels_last_rank(rule, inputs, kinds)

        def run(graph: Graph, arguments: Sequence[Any], is_traced: bool) -> list[Any]:
            results = self._run(graph, arguments, values, training and not is_traced)
            return [_tensor(value) for value in results] if is_traced else results

        def results() -> list[Any]:
            arguments = _arguments(rule, inputs, kinds, rank)
            if rule.takes_call:
                dtypes = [x.dtype for x in inputs if isinstance(x, np.ndarray)]
                call = NodeCall(node, self._scope, dtypes, training, self._buffers, rank > 0, run)
                arguments.insert(0, call)
            given = rule.function(*arguments, **node["attributes"], **node["graphs"])
            return list(given) if isinstance(given, tuple) else [given]

        read = [x for x, kind in zip(inputs, kinds, strict=True) if kind is not Spec]
        is_known = all(isinstance(x, np.ndarray) for x in tree.leaves(read))
        is_early = any(name in self._early for name in node["outputs"])
        if is_known and is_early and not node["graphs"] and not rank:
            with tracing.suspended(), devices.use_backend("numpy"):
                folded: list[Any] = tree.map(np.asarray, results())
                return folded
        # A result with fewer axes than the inputs is in the file's order.
        return [ChannelsLast(y) if rank and y.ndim == rank else y for y in results()]


def _channels_last_rank(rule: Rule, inputs: list[Any], kinds: list[Any]) -> int:
    """The rank of a node's inputs if it is to run channels-last, and else 0."""
    if rule.channels is Channels.SECOND:
        return 0
    data = [x for x, k in zip(inputs, kinds, strict=True) if x is not None and k is not Spec]
    data = data if rule.channels is Channels.ANY else data[:1]
    rank = max(len(_spec(x).shape) for x in data)
    is_so = any(isinstance(x, ChannelsLast) and x.tensor.ndim == rank for x in data)
    return rank if is_so or (rule.channels is Channels.LAST and rank > 2) else 0


def _arguments(rule: Rule, inputs: list[Any], kinds: list[Any], rank: int) -> list[Any]:
    """The inputs, each in the form that its parameter asks for."""
    arguments = []
    for index, (value, kind) in enumerate(zip(inputs, kinds, strict=True)):
        is_known = isinstance(value, np.ndarray)
        if value is None or kind == Held or (kind == Wished and is_known and value.size == 1):
            arguments.append(value)
        elif kind is Spec:
            arguments.append(_spec(value))
        elif kind == Known:
            if not is_known:
                raise UnsupportedError(
                    f"its input {index} depends on the data's values, and Ranvier needs it before "
                    "it has any. Export the model with that input fixed, or made from shapes."
                )
            arguments.append(value.tolist())
        elif kind == Tensors:
            arguments.append([_tensor(item) for item in _sequence(value)])
        elif rank and (index == 0 or rule.channels is not Channels.LAST):
            arguments.append(_channels_last(value, rank))
        else:
            arguments.append(_tensor(value))
    return arguments


def _sequence(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise FormatError("it takes a sequence, but is given a tensor.")
    return value


def _spec(value: Any) -> Spec:
    """The type of a value as the file sees it. That of a sequence tells only its length."""
    if isinstance(value, list):
        return Spec((len(value),), np.dtype(bool))
    if isinstance(value, ChannelsLast):
        batch, *space, channels = value.tensor.shape
        return Spec((batch, channels, *space), value.tensor.dtype)
    return Spec(value.shape, value.dtype)


def _tensor(value: Any) -> Tensor:
    """A value as a tensor with the file's order of axes."""
    if isinstance(value, list):
        raise UnsupportedError("A sequence cannot be an output, or pass through a loop or branch.")
    if isinstance(value, ChannelsLast):
        return ops.moveaxis(value.tensor, -1, 1)
    return ops.asarray(value)


def _channels_last(value: Any, rank: int) -> Tensor:
    """A value as a tensor that broadcasts against a channels-last one of `rank` axes."""
    if isinstance(value, ChannelsLast) and value.tensor.ndim == rank:
        return value.tensor
    x = _tensor(value)
    return ops.moveaxis(x.reshape((1,) * (rank - x.ndim) + x.shape), 1, -1) if x.ndim else x


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    """Name the node in an error. Python's own come from attributes or inputs that make no sense."""
    try:
        yield
    except Error as error:
        if len(error.args) == 1:
            error.args = (f"In {label(node)}: {error.args[0]}",)
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(
            f"The attributes or inputs of {label(node)} do not fit it: {error}. Check the shapes "
            "of the model's inputs, and the file with onnx.checker."
        ) from error
