"""The names of the columns and classes that weights were trained on."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ranvier.core import tree
from ranvier.core.frozen import Frozen

#: Pairs of an input or output, and its names in order. A model's only output is called "".
ByPlace: TypeAlias = tuple[tuple[str, tuple[str, ...]], ...]


class Names(Frozen):
    """The columns of each input, and the columns or classes of each output's targets.

    They are part of the structure of `Weights`. Weights with other names make another tree, which
    `tree.map` will not combine with this one, but those without names go with any.
    """

    inputs: ByPlace = ()
    targets: ByPlace = ()
    classes: ByPlace = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Names) and (not self or not other or vars(self) == vars(other))

    def __hash__(self) -> int:
        return 0

    def __bool__(self) -> bool:
        return bool(self.inputs or self.targets or self.classes)

    def filled(self, **others: Mapping[str, Sequence[str]]) -> "Names":
        """These names, and `others` for the inputs and outputs that have none."""
        fields = {}
        for field, own in vars(self).items():
            merged = {**others.get(field, {}), **dict(own)}
            fields[field] = tuple([(key, tuple(map(str, merged[key]))) for key in sorted(merged)])
        return Names(**fields) if any(fields.values()) else NO_NAMES

    def to_tree(self) -> dict[str, dict[str, list[str]]]:
        """These names as the plain data that `filled` takes."""
        return {field: {key: [*names] for key, names in own} for field, own in vars(self).items()}


class _NoNames(Names):
    """A type of its own, which `jit` tells from equal `Names`, and so gives back what it got."""

    def __reduce__(self) -> str:
        return "NO_NAMES"

    def __repr__(self) -> str:
        return "Names()"


NO_NAMES: Names = _NoNames()

tree.register_dataclass(Names, static=("inputs", "targets", "classes"))
