"""Reading the options in a repository's JSON files."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from ranvier.core.errors import FormatError, UnsupportedError, printable

_T = TypeVar("_T")

# The options for which transformers takes a null to mean the default. For any other number or name
# it has no meaning.
_NULL_IS_DEFAULT = frozenset({
    *("classifier_dropout", "attention_dropout", "n_inner", "head_dim", "num_key_value_heads"),
    *("num_labels", "problem_type", "repetition_penalty", "model_max_length", "max_len"),
    *("rope_theta", "type", "attention_factor", "beta_fast", "beta_slow", "max_seq_length"),
    *("original_max_position_embeddings", "feature_extractor_type", "size", "resample", "crop_pct"),
})  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Config:
    """The options of one file. One that is absent has the default that its reader gives.

    Every option that transformers acts on must be read, or be given to `require`. Others are
    ignored, as they are there: real repositories carry many.
    """

    #: The file, as messages name it.
    source: str
    options: Mapping[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        """An option as it is, unchecked, or the default if it is absent or null."""
        value = self.options.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        """A whole number."""
        value = self._given(name, default)
        if type(value) is not int or value < least:
            raise self.malformed(name, f"a whole number of at least {least}")
        return value

    def sizes(self, name: str, default: list[int]) -> list[int]:
        """A list of one or more positive whole numbers."""
        value = self._given(name, default)
        if not isinstance(value, list) or not value or not all(map(_is_count, value)):
            raise self.malformed(name, "a list of positive whole numbers")
        return value

    def sides(self, name: str, default: int | None = None) -> tuple[int, int]:
        """A height and a width: by name, as a pair, or as one number for both."""
        match self._given(name, default):
            case {"height": height, "width": width} | [height, width] | (height as width):
                if _is_count(height) and _is_count(width):
                    return height, width
        raise self.malformed(name, "a positive whole number, or a height and a width")

    def number(self, name: str, default: float | None = None) -> float:
        """A finite number that is not negative."""
        value = self._given(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.malformed(name, "a number that is not negative")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        """True or false. A null is false, since transformers asks only whether it is true."""
        value = self.options.get(name, default)
        if not isinstance(value, bool | None):
            raise self.malformed(name, "true or false")
        return bool(value)

    def choice(self, name: str, default: str | None, choices: Mapping[str, _T]) -> _T:
        """What `choices` has for the option. Any other value is an error that names it."""
        value = self._given(name, default)
        if not isinstance(value, str) or value not in choices:
            raise self.unsupported(name, f"It supports {', '.join(choices)}.")
        return choices[value]

    def require(self, **honoured: Any) -> None:
        """Raise unless each of these options is absent, or has the one value that is honoured."""
        for name, value in honoured.items():
            if self.get(name, value) != value or (value is True and not self.flag(name, True)):
                raise self.unsupported(name, f"It supports only {json.dumps(value)}.")

    def section(self, name: str) -> Config:
        """The options that are nested under `name`, if any."""
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.malformed(name, "an object")
        return Config(f"{name!r} of {self.source}", value)

    def changed(self, **options: Any) -> Config:
        """These options with some set, and without those that are given as None."""
        kept = {name: value for name, value in self.options.items() if name not in options}
        return Config(self.source, kept | {k: v for k, v in options.items() if v is not None})

    def unsupported(self, name: str, advice: str) -> UnsupportedError:
        """The error for an option whose value would change the result, and is not honoured."""
        return UnsupportedError(
            f"Ranvier does not support {printable(name)}={self._shown(name)} in {self.source}. "
            f"{advice}"
        )

    def malformed(self, name: str, wanted: str) -> FormatError:
        """The error for an option that is not `wanted`, such as "a list"."""
        return FormatError(f"{name} in {self.source} must be {wanted}, but is {self._shown(name)}.")

    def _given(self, name: str, default: Any) -> Any:
        return (self.get if name in _NULL_IS_DEFAULT else self.options.get)(name, default)

    def _shown(self, name: str) -> str:
        text = json.dumps(self.options.get(name))
        return text if len(text) <= 200 else f"{text[:200]}..."


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
