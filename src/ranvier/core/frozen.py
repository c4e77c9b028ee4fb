"""Frozen dataclasses that cost next to nothing to define."""

import dataclasses
from typing import Any, ClassVar, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Frozen:
    """Each subclass is a frozen dataclass that compares by its fields.

    The methods are written once here: generating them takes half a millisecond for each class,
    which every program would pay on `import`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` works out a signature for it.
        dataclasses.dataclass(init=False, repr=False, eq=False)(cls)
        cls._defaults = {field.name: field.default for field in dataclasses.fields(cls)}

    def __init__(self, *values: Any, **named: Any) -> None:
        fields = self._defaults | dict(zip(self._defaults, values, strict=False)) | named
        fits = len(values) <= len(fields) == len(self._defaults)
        if not fits or any(value is dataclasses.MISSING for value in fields.values()):
            raise TypeError(f"{type(self).__name__} takes ({', '.join(self._defaults)}).")
        vars(self).update(fields)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Check the fields."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"Cannot set {name!r}: make a new object instead.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and other._key() == self._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={vars(self)[name]!r}" for name in self._defaults)
        return f"{type(self).__name__}({fields})"

    def _key(self) -> tuple[Any, ...]:
        return type(self), *map(vars(self).__getitem__, self._defaults)
