"""How an operator is declared: as a function, whose signature says what it takes.

Its positional parameters are the node's inputs, and its named ones the attributes. What was an
attribute in one opset and is an input in the next is a parameter that can be given either way. An
attribute that the function lacks is an error, and so is a value outside its `Literal`.
"""

import enum
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

from ranvier import ops
from ranvier.core.arguments import whole_number
from ranvier.core.dtypes import DType
from ranvier.core.errors import FormatError, OutOfRangeError, UnsupportedError
from ranvier.core.tensor import Tensor
from ranvier.nn import Scope
from ranvier.pretrained.onnx.graph import Graph, Node, label

#: The newest opset whose operators these rules have been checked against.
_NEWEST_OPSET = 29

#: An input that must be worked out while tracing. It arrives as Python's numbers, in lists.
Known: TypeAlias = Annotated[Any, "known"]
#: An input that is a NumPy array if it is one number that is known while tracing, else a tensor.
Wished: TypeAlias = Annotated[Any, "wished"]
#: An input that arrives as it is held, for a rule that only passes it on.
Held: TypeAlias = Annotated[Any, "held"]
#: An input that is a list of tensors.
Tensors: TypeAlias = Annotated[list[Tensor], "sequence"]

_F = TypeVar("_F", bound=Callable[..., Any])


class Channels(enum.Enum):
    """Where a rule wants its channels. A file has them second, and convolutions last."""

    #: As in the file.
    SECOND = enum.auto()
    #: Last, in its first input and its first result.
    LAST = enum.auto()
    #: Anywhere, as long as its inputs broadcast together.
    ANY = enum.auto()
    #: Where its first input has them. It finds its axes with `NodeCall.axis`.
    FIRST_INPUT = enum.auto()


class NodeCall(NamedTuple):
    """What a rule that starts with a parameter `call` learns about the use of it."""

    node: Node
    scope: Scope
    #: Those of the inputs that are arrays while tracing, which `Known` would hide.
    dtypes: list[DType]
    #: Whether to drop values and learn statistics.
    training: bool
    #: By the name of their values, the buffers that this node may update.
    buffers: dict[str, str]
    is_channels_last: bool
    #: Gives the outputs of one of the node's graphs. `is_traced` says that it is inside a loop or
    #: branch of Ranvier's, and then they are tensors.
    run: Callable[[Graph, Sequence[Any], bool], list[Any]]

    def axis(self, axis: int, rank: int) -> int:
        """Where an axis of the file's is in the rule's inputs."""
        axis = from_start(axis, rank)
        return (0, rank - 1, *range(1, rank - 1))[axis] if self.is_channels_last else axis

    def in_file_order(self, x: Tensor) -> Tensor:
        """`x`, which is laid out like the rule's inputs, with its axes as the file has them."""
        return ops.moveaxis(x, -1, 1) if self.is_channels_last else x


class Rule(NamedTuple):
    """An operator, from some opset on."""

    function: Callable[..., Any]
    channels: Channels
    since: int
    takes_call: bool
    #: Without `call`.
    signature: inspect.Signature

    def kinds(self, node: Node) -> list[Any]:
        """The annotation of each of a node's inputs."""
        listed = [p for p in self.signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        return [listed[min(i, len(listed) - 1)].annotation for i in range(len(node["inputs"]))]


RULES: dict[str, list[Rule]] = {}


def operator(name: str, channels: Channels = Channels.SECOND, since: int = 1) -> Callable[[_F], _F]:
    """Declare a function as the rule for `name`, from opset `since` until that of a later rule."""

    def declare(function: _F) -> _F:
        parameters = inspect.signature(function).parameters
        signature = inspect.Signature([p for p in parameters.values() if p.name != "call"])
        rule = Rule(function, channels, since, "call" in parameters, signature)
        RULES[name] = sorted([*RULES.get(name, ()), rule], key=lambda each: -each.since)
        return function

    return declare


def rule_for(node: Node, opset: int) -> Rule:
    """The rule of a node that `check` has passed."""
    return next(rule for rule in RULES[node["operator"]] if rule.since <= opset)


def check(nodes: Sequence[Node], opset: int) -> None:
    """Raise unless the rules cover these nodes, with all their attributes."""
    if unknown := sorted({node["operator"] for node in nodes} - RULES.keys()):
        raise UnsupportedError(
            f"Ranvier does not have the ONNX operators {unknown}. Export the model without them, "
            "and without a runtime's own fused operators."
        )
    if opset > _NEWEST_OPSET:
        raise UnsupportedError(
            f"The model has ONNX opset {opset}, and Ranvier knows those up to {_NEWEST_OPSET}. "
            "Export it with an older opset, or upgrade Ranvier."
        )
    for node in nodes:
        if opset < (oldest := RULES[node["operator"]][-1].since):
            raise UnsupportedError(
                f"Ranvier has {node['operator']} from ONNX opset {oldest} on, and the model has "
                f"opset {opset}. Convert it with onnx.version_converter."
            )
        _check_arguments(node, rule_for(node, opset).signature)


def _check_arguments(node: Node, signature: inspect.Signature) -> None:
    attributes = node["attributes"] | node["graphs"]
    for name, value in attributes.items():
        parameter = signature.parameters.get(name)
        if parameter is None or parameter.kind is parameter.POSITIONAL_ONLY:
            raise UnsupportedError(
                f"Ranvier does not have the attribute {name!r} of {label(node)}. Export the model "
                "without it, or with another opset."
            )
        choices = typing.get_args(parameter.annotation)
        if typing.get_origin(parameter.annotation) is Literal and value not in choices:
            raise UnsupportedError(
                f"Ranvier does not have {name}={value!r} in {label(node)}. It has {list(choices)}."
            )
    try:
        signature.bind(*node["inputs"], **attributes)
    except TypeError as error:
        raise FormatError(f"The inputs of {label(node)} do not fit it: {error}.") from None


def from_start(axis: int, rank: int) -> int:
    """An axis that may count from the end, counted from the start."""
    if not -rank <= whole_number("axis", axis) < rank:
        raise OutOfRangeError(f"There is no axis {axis} among {rank}.")
    return axis % rank
