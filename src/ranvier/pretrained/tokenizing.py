"""Texts to ids, with the repository's tokenizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from ranvier.core.errors import ArgumentError, DTypeError, FormatError
from ranvier.pretrained.extra import library
from ranvier.pretrained.repository import Files
from ranvier.pretrained.vocabularies import read_tokenizer

#: One text, or two that a model reads together, such as a question and a passage.
Text: TypeAlias = str | tuple[str, str]

# A tokenizer's record of a text is many times the size of its ids.
_TEXTS_AT_ONCE = 1024


class Tokenizer:
    """A tokenizer that never pads. It does not change once made, so threads can share it.

    With a model's `context`, it cuts texts to that or to the repository's own limit.
    """

    def __init__(self, files: Files, context: int | None) -> None:
        #: The options of tokenizer_config.json.
        self.config = files.config("tokenizer_config.json")
        #: The `tokenizers.Tokenizer`.
        self.backend = read_tokenizer(files)
        self.backend.no_padding()
        self.backend.no_truncation()
        self._origin = files.origin
        sentences = files.config("sentence_bert_config.json")
        if sentences.flag("do_lower_case"):
            kinds, own = library("tokenizers.normalizers"), self.backend.normalizer
            steps = [kinds.Lowercase()] if own is None else [kinds.Lowercase(), own]
            self.backend.normalizer = kinds.Sequence(steps)
        if context is not None:
            own = int(self.config.number("model_max_length", context))  # "No limit" is 1e30.
            limit = min(context, sentences.size("max_seq_length", own))
            side = self.config.choice("truncation_side", "right", {s: s for s in ("left", "right")})
            self.backend.enable_truncation(limit, direction=side)

    def encode(self, texts: Sequence[Text], *, special: bool = True) -> list[list[int]]:
        """The ids of each text, with the `special` tokens that the tokenizer puts around it."""
        return [encoding.ids for encoding in self._encodings(texts, special)]

    def encode_segments(self, texts: Sequence[Text]) -> dict[str, list[list[int]]]:
        """The `ids` of each text, and the `segments` that say which of a pair each is from."""
        found = [(encoding.ids, encoding.type_ids) for encoding in self._encodings(texts, True)]
        return {"ids": [ids for ids, _ in found], "segments": [types for _, types in found]}

    def _encodings(self, texts: Sequence[Text], special: bool) -> Iterable[Any]:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            try:
                encodings = self.backend.encode_batch_fast(some, add_special_tokens=special)
            except Exception as error:  # The library has no class of its own.
                as_texts(texts)
                raise FormatError(f"The tokenizer of {self._origin!r} failed: {error}") from error
            yield from encodings


def as_texts(texts: Any) -> list[Text]:
    """A list of the texts, or pairs of texts, in any ordered collection."""
    if not isinstance(texts, Iterable) or isinstance(texts, str | bytes | Mapping | Set):
        raise DTypeError(f"Expected a list of texts, but got a {type(texts).__name__}.")
    if hasattr(texts, "columns"):
        raise DTypeError("Expected a list of texts, but got a frame. Give one of its columns.")
    return [_as_text(index, text) for index, text in enumerate(texts)]


def _as_text(index: int, text: Any) -> Text:
    is_pair = isinstance(text, tuple | list) and len(text) == 2
    for part in text if is_pair else [text]:
        if not isinstance(part, str):
            raise DTypeError(
                f"Text {index} must be a string or a pair of strings, but it holds a "
                f"{type(part).__name__}."
            )
        with contextlib.suppress(UnicodeEncodeError):
            part.encode()
            continue
        raise ArgumentError(
            f"Text {index} has a lone surrogate, which is no character. Decode its bytes with "
            "errors='replace'."
        )
    return (text[0], text[1]) if is_pair else text
