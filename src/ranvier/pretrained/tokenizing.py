"""Texts to ids, with the repository's tokenizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from ranvier.core.errors import ArgumentError, DTypeError, FormatError, ShapeError
from ranvier.pretrained.extra import library
from ranvier.pretrained.repository import Files
from ranvier.pretrained.vocabularies import read_tokenizer

#: One text, or two that a model reads together, such as a question and a passage.
Text: TypeAlias = str | tuple[str, str]

# A tokenizer's record of a text is many times the size of its ids.
_TEXTS_AT_ONCE = 1024


class Tokenizer:
    """A tokenizer that never pads. It does not change once made, so threads can share it.

    With a model's `context`, a text's limit is that or the repository's own, if that is less.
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
        #: The most tokens of a text, if there is a most.
        self.limit = context
        if context is not None:
            name = "model_max_length" if "model_max_length" in self.config.options else "max_len"
            own = int(self.config.number(name, context))  # "No limit" is 1e30.
            self.limit = min(context, sentences.size("max_seq_length", own))
        sides = {"left": True, "right": False}
        self._keeps_end = self.config.choice("truncation_side", "right", sides)

    def encode(
        self, texts: Sequence[Text], *, special: bool = True, truncate: bool = False, first: int = 0
    ) -> dict[str, list[list[int]]]:
        """The `ids` of each text, and the `segments` that say which of a pair each is from.

        They have the `special` tokens that the tokenizer puts around a text. One past the limit is
        cut if `truncate`, and is otherwise an error, which numbers the texts from `first`.
        """
        found: dict[str, list[list[int]]] = {"ids": [], "segments": []}
        for index, encoding in enumerate(self._encodings(texts, special), first):
            rows = encoding.ids, encoding.type_ids
            if self.limit is not None and len(encoding) > self.limit:
                if not truncate:
                    raise ShapeError(
                        f"Text {index} has {len(encoding)} tokens, but the model reads at most "
                        f"{self.limit}. Split it, or pass truncate=True to leave out the rest."
                    )
                places = _kept(encoding.sequence_ids, self.limit, self._keeps_end)
                rows = [rows[0][i] for i in places], [rows[1][i] for i in places]
            found["ids"].append(rows[0])
            found["segments"].append(rows[1])
        return found

    def _encodings(self, texts: Sequence[Text], special: bool) -> Iterable[Any]:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            try:
                encodings = self.backend.encode_batch_fast(some, add_special_tokens=special)
            except Exception as error:  # The library has no class of its own.
                as_texts(texts)
                raise FormatError(f"The tokenizer of {self._origin!r} failed: {error}") from error
            yield from encodings


def _kept(parts: list[int | None], limit: int, keeps_end: bool) -> list[int]:
    """The places of the tokens that stay, given the text of a pair that each is from, or None.

    As in transformers, the longer text gives way first. The library's own truncation pairs every
    piece that it cuts from one text with every piece of the other, at a quadratic cost.
    """
    kept, *texts = ([i for i, part in enumerate(parts) if part == x] for x in (None, 0, 1))
    shorter, longer = sorted(texts, key=len)
    room = max(limit - len(kept), 0)
    share = min(len(shorter), room // 2)
    for places, count in ((shorter, share), (longer, room - share)):
        kept += places[len(places) - count :] if keeps_end else places[:count]
    return sorted(kept)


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
