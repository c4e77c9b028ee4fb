"""The derivative and batching rules of primitives that hold graphs."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ranvier.core.primitive import Primitive, Tangents
from ranvier.core.primitives import or_zeros
from ranvier.core.tensor import Tensor
from ranvier.transforms.graphs import Mask

Params: TypeAlias = Mapping[str, Any]

# From a cotangent for each result to a cotangent for each operand.
Pullback: TypeAlias = Callable[[Tangents], Tangents]


class Rules(abc.ABC):
    """How the transforms treat a primitive whose rules themselves transform graphs."""

    @abc.abstractmethod
    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Params
    ) -> tuple[Sequence[Tensor], Tangents]:
        """As `Primitive.jvp`."""

    @abc.abstractmethod
    def vjp(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Pullback]:
        """The results, and a pullback from the `seeded` ones to the `active` operands.

        Both the rule and its pullback run inside a trace, which drops whatever goes unused.
        """

    @abc.abstractmethod
    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        """As `Primitive.batch`."""


#: The rules of each primitive that holds graphs or calls Python. Their files add them here.
RULES: dict[Primitive, Rules] = {}


def present(tangents: Tangents) -> list[bool]:
    """Which of `tangents` may be other than zero."""
    return [tangent is not None for tangent in tangents]


def dense(tangents: Tangents, primals: Sequence[Tensor], mask: Mask) -> list[Tensor]:
    """The tangents that `mask` selects, with zeros like their primals in place of None."""
    triples = zip(tangents, primals, mask, strict=True)
    return [or_zeros(tangent, primal.spec) for tangent, primal, marked in triples if marked]
