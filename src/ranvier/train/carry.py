"""The carry of a loop: taking it apart, finding its weights, and checking that it fits."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

from ranvier import optim
from ranvier.core import tree
from ranvier.core.backend import Tensors
from ranvier.core.conversion import scalar_type, to_tensor
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.promotion import widened
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure, path_text
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn import Weights

Flat: TypeAlias = tuple[list[Tensor], Structure]

_MOST_DIFFERENCES = 12


class SplitCarry:
    """The leaves of a carry, in two parts: those that a step leaves alone, and those it changes."""

    __slots__ = ("fixed", "moved", "moves")

    def __init__(self, moves: list[bool], fixed: list[Tensor], moved: Tensors) -> None:
        self.moves = moves
        self.fixed = fixed
        self.moved = moved

    @classmethod
    def of(cls, leaves: Tensors, moves: list[bool]) -> "SplitCarry":
        """`leaves`, of which a step changes those where `moves` is true."""
        if type(leaves) is cls and leaves.moves == moves:
            return leaves
        pairs = list(zip(leaves, moves, strict=True))
        return cls(moves, [x for x, m in pairs if not m], [x for x, m in pairs if m])

    def __len__(self) -> int:
        return len(self.moves)

    def __iter__(self) -> Iterator[Tensor]:
        parts = iter(self.fixed), iter(self.moved)
        return (next(parts[moves]) for moves in self.moves)


def flatten(value: Tree, what: str) -> Flat:
    """The leaves of `value` as tensors, and its structure. Errors call it `what`."""
    leaves, structure = tree.flatten(value)
    tensors: list[Tensor] = []
    for leaf in leaves:
        try:
            tensors.append(to_tensor(leaf))
        except DTypeError as error:
            path = structure.paths()[len(tensors)]
            raise DTypeError(
                f"{what} may hold only tensors and numbers, but at {path_text(path)} it has a "
                f"{type(leaf).__name__}. {error}"
            ) from None
    return tensors, structure


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """The size of all of `tensors`."""
    return sum(tensor.spec.nbytes for tensor in tensors)


def weights_in(carry: Tree) -> Any:
    """The weights of a carry that is a `Weights` or a dict with the key "weights"; else None."""
    if isinstance(carry, Weights):
        return carry
    return carry.get("weights") if isinstance(carry, dict) else None


def with_weights(carry: Tree, weights: Any) -> Tree:
    """`carry` with other weights."""
    if weights_in(carry) is None:
        raise ArgumentError(
            "This loop's carry has no weights to replace: it is neither a Weights nor a dict with "
            "the key 'weights'. Use state.replace(carry=...)."
        )
    return weights if isinstance(carry, Weights) else {**carry, "weights": weights}


def with_wide_buffers(carry: Tree) -> Tree:
    """`carry` with its weights' half-precision buffers in float32, as a step gives them."""

    def widen(x: Any) -> Any:
        return widened(x) if isinstance(x, Tensor) else x

    def visit(node: Any) -> Any:
        if not isinstance(node, Weights):
            return node
        return dataclasses.replace(node, buffers=tree.map(widen, node.buffers))

    return tree.map(visit, carry, is_leaf=lambda node: isinstance(node, Weights))


def learning_rate(carry: Tree) -> float | None:
    """The next step's rate, if the carry is a dict whose "optimizer" entry is a state with one."""
    state = carry.get("optimizer") if isinstance(carry, dict) else None
    if not isinstance(state, dict) or state.get("scheduled_rate") is None:
        return None
    return float(cast(Tensor, optim.learning_rate(state)))


def with_rate(carry: Tree, change: Callable[[Any, float], Any], number: float) -> Tree:
    """`carry` after `change(optimizer's state, number)`, which sets or scales its rate."""
    require_rate(carry)
    return {**carry, "optimizer": change(carry["optimizer"], number)}


def require_rate(carry: Tree) -> None:
    """Raise unless the carry has a learning rate."""
    if learning_rate(carry) is None:
        raise ArgumentError(
            "This loop has no learning rate to change. A trainer has one if its optimizer does, "
            "and a custom loop if its carry is a dict with an optimizer's state under 'optimizer'."
        )


def flatten_like(value: Tree, structure: Structure, like: Tensors) -> Flat:
    """`flatten` for a new carry. A Python number takes the dtype of the leaf that it replaces."""
    leaves, found = tree.flatten(value)
    if found == structure:
        leaves = [
            leaf if scalar_type(leaf) is None else to_tensor(leaf, old.dtype)
            for leaf, old in zip(leaves, like, strict=True)
        ]
    return flatten(found.unflatten(leaves), "The carry")


def check_fit(
    found: tuple[Tensors, Structure], wanted: tuple[Tensors, Structure], complaint: str
) -> None:
    """Raise, starting with `complaint`, unless two flat trees have equal structure and types.

    Leaves are tensors or specs.
    """
    have, want = _specs(found[0]), _specs(wanted[0])
    if found[1] != wanted[1] or have != want:
        raise ShapeError(f"{complaint}\n{_differences(wanted[1], want, found[1], have)}")


def _specs(leaves: Iterable[Tensor | Spec]) -> list[Spec]:
    return [leaf if isinstance(leaf, Spec) else leaf.spec for leaf in leaves]


def _differences(
    wanted: Structure, wanted_specs: Sequence[Spec], found: Structure, found_specs: Sequence[Spec]
) -> str:
    want = dict(zip(wanted.paths(), wanted_specs, strict=True))
    have = dict(zip(found.paths(), found_specs, strict=True))
    lines = [
        f"  {path_text(path)}: expected {want.get(path, 'nothing')}, "
        f"found {have.get(path, 'nothing')}"
        for path in want | have
        if want.get(path) is not have.get(path)
    ]
    if len(lines) > _MOST_DIFFERENCES:
        lines[_MOST_DIFFERENCES:] = [f"  and {len(lines) - _MOST_DIFFERENCES} more"]
    return "\n".join(lines) or (
        "  The tensors agree, but the containers or the frozen paths do not:\n"
        f"  expected {wanted}\n  found {found}"
    )
