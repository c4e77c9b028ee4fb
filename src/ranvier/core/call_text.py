"""Calls as text that later releases write the same way, which checkpoints keep and compare.

A call shows only the arguments that are not at their defaults, so a new option changes no text.
Models and optimizers each say how their own values are written, since files fix both ways.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def not_at_defaults(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any], form: Callable[[Any], Any]
) -> dict[str, Any]:
    """The `form` of each of `arguments`, where that is not the form of its default."""
    forms = {name: form(value) for name, value in arguments.items()}
    return {n: each for n, each in forms.items() if n not in defaults or each != form(defaults[n])}


def call_text(name: str, keywords: Iterable[tuple[str, str]], args: Iterable[str] = ()) -> str:
    """A call of `name`, from the texts of its arguments."""
    return f"{name}({', '.join([*args, *(f'{key}={text}' for key, text in keywords)])})"
