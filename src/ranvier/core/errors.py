"""The errors that Ranvier raises. Each is also the built-in that Python users would catch."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that Ranvier raises."""


class ArgumentError(Error, ValueError):
    """An argument has a value that makes no sense here."""


class ShapeError(Error, ValueError):
    """Shapes or tree structures do not fit together."""


class DTypeError(Error, TypeError):
    """A value has a dtype or a Python type that the operation cannot take."""


class KeywordError(ArgumentError, TypeError):
    """A call has an option that goes by another name here."""


class MissingAttributeError(Error, AttributeError):
    """A module or an object has no such name."""


class OutOfRangeError(Error, IndexError):
    """An index, label or axis lies outside its range."""


class TraceError(Error, TypeError):
    """A traced value was used in a way that a graph cannot express."""


class DonatedError(Error, RuntimeError):
    """A tensor was used after it had been donated to a jitted function."""


class BackendError(Error, RuntimeError):
    """A backend or device cannot do what was asked."""


class UnsupportedError(Error, NotImplementedError):
    """An operation has no implementation for this backend, transform or format."""


class AllocationError(Error, MemoryError):
    """A result needs more memory than there is."""


class DLPackError(Error, BufferError):
    """A tensor's memory cannot be handed to another library in the way that was asked."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, feature: str, extra: str) -> "MissingExtraError":
        """The error for `feature`, which needs the package extra `extra`."""
        return cls(
            f"{feature} needs the '{extra}' extra. Install Ranvier with it: "
            f'ranvier[{extra}], or pip install ".[{extra}]" in a clone.'
        )


class FormatError(Error, ValueError):
    """A file is damaged, foreign or from a newer release."""


class MissingFileError(Error, FileNotFoundError):
    """A path does not exist."""


def printable(text: str) -> str:
    """`text` with escapes in place of control characters, which could steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> ArgumentError:
    """The error for a misspelt name, with the nearest right one."""
    known, typed = sorted(choices), str(name).lower()
    # Short forms, such as "acc" and "mse", are too unlike their names for difflib.
    short = [
        choice
        for choice in known
        if choice.startswith(typed) or typed == "".join(word[:1] for word in choice.split("_"))
    ]
    nearest = short if len(short) == 1 else difflib.get_close_matches(typed, known, 1, 0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ArgumentError(f"Unknown {kind} {name!r}.{hint} The choices are: {', '.join(known)}.")


def index_out_of_range(what: str, value: int, size: int, wrap: bool) -> Error:
    """The error for an index outside an axis, worded alike by every backend.

    `what` is a noun. A whole sentence is the message for a bad argument, with `{}` for the value.
    """
    if what.endswith("."):
        return ArgumentError(what.format(value))
    valid = f"use {-size if wrap else 0} to {size - 1}" if size else "there is nothing to select"
    return OutOfRangeError(f"The {what} {value} is out of range for size {size}: {valid}.")
