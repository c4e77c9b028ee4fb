"""Texts to ids and back, with the repository's tokenizer."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.pretrained.extra import library
from ranvier.pretrained.repository import Files
from ranvier.storage.errors import interpreting


class Tokenizer:
    """A tokenizer that never pads. It does not change once made, so threads can share it."""

    def __init__(self, files: Files) -> None:
        #: The options of tokenizer_config.json.
        self.config = files.config("tokenizer_config.json")
        tokenizers = library("tokenizers")
        with interpreting(files.path("tokenizer.json")):
            #: The `tokenizers.Tokenizer`.
            self.backend = tokenizers.Tokenizer.from_str(files.text("tokenizer.json"))
        self.backend.no_padding()
        self.backend.no_truncation()

    def encode(self, texts: Sequence[str], *, special: bool = True) -> list[list[int]]:
        """The ids of each text, with the `special` tokens that the tokenizer puts around it."""
        found = self.backend.encode_batch_fast(texts, add_special_tokens=special)
        return [encoding.ids for encoding in found]
