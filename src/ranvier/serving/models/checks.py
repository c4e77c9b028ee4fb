"""Refusing a request that has the wrong inputs, or is past a limit."""

from collections.abc import Collection

from ranvier.core.columns import listed
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.serving import limits


def require_names(
    given: Collection[str], required: Collection[str], optional: Collection[str] = ()
) -> None:
    """Refuse a request that lacks an input, or has one that the model does not."""
    missing = [name for name in required if name not in given]
    unknown = [name for name in given if name not in required and name not in optional]
    if missing or unknown:
        faults = {"Missing": missing, "Unknown": unknown}
        raise ArgumentError(
            f"The model has the inputs {listed([*required, *optional])}."
            + "".join(f" {what}: {listed(names)}." for what, names in faults.items() if names)
        )


def require_items(count: int) -> None:
    if not 1 <= count <= limits.ITEMS:
        raise ShapeError(f"A request has from 1 to {limits.ITEMS} items, but this has {count}.")


def require_values(count: int) -> None:
    if count > limits.VALUES:
        raise ShapeError(
            f"An answer has at most {limits.VALUES} values, but this would have {count}. Send "
            "fewer items at a time."
        )


def require_characters(count: int) -> None:
    if count > limits.CHARACTERS:
        raise ShapeError(
            f"A request has at most {limits.CHARACTERS} characters of text, but this has {count}."
        )
