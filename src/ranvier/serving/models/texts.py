"""A pretrained model that embeds or classifies texts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.pretrained import Pretrained
from ranvier.pretrained.tokenizing import Text
from ranvier.serving import limits
from ranvier.serving.models.checks import (
    require_characters,
    require_items,
    require_names,
    require_values,
)
from ranvier.serving.models.heads import Head
from ranvier.serving.models.ports import TEXT, Arrays, Port
from ranvier.serving.models.sequences import as_ragged, lengths_to_warm
from ranvier.serving.models.served import Served
from ranvier.serving.models.turns import Piece
from ranvier.serving.offloading import to_thread_unless

_PIECE = 32
# Fewer characters than this are tokenized sooner than a thread could be woken.
_QUICK_CHARACTERS = 4096


class Texts(Served):
    """Takes `text`: a string or a pair of strings in each row, and perhaps `truncate`."""

    def __init__(self, loaded: Pretrained, context: int | None) -> None:
        super().__init__()
        self._loaded, self.head = loaded, Head(loaded)
        tokenizer = loaded.source.tokenizer
        self._vocabulary = tokenizer.backend.get_vocab_size()
        self._markers: list[int] = loaded.tokenize([""])[0]
        self._longest = min(filter(None, [tokenizer.limit, context or limits.STEPS]))
        # Pairs have shapes of their own, and only a classifier is usually given them.
        has_pairs = self.head.labels and "segments" in loaded.model.plan.inputs
        for names in [["ids"], ["ids", "segments"]] if has_pairs else [["ids"]]:
            for lengths in lengths_to_warm(self._longest):
                ids = [np.zeros(length, np.int64) for length in lengths]
                self.width: int = self._run(None, dict.fromkeys(names, ids))["rows"].shape[1]
        self.inputs, self.outputs = {"text": Port(TEXT, (-1,))}, self.head.ports(self.width)

    async def infer(self, inputs: Arrays) -> Arrays:
        require_names(inputs, ["text"], ["truncate"])
        given, truncate = inputs["text"], inputs.get("truncate", np.zeros(1, bool))
        if truncate.dtype != bool or truncate.size != 1:
            raise DTypeError("'truncate' is one BOOL.")
        if given.dtype != TEXT or not given.ndim or given.shape[1:] not in ((), (1,), (2,)):
            raise DTypeError("'text' is BYTES of shape [count], or [count, 2] for pairs of texts.")
        if given.shape[1:] == (2,) and not self.head.labels:
            raise ShapeError("This model embeds single texts, so 'text' has the shape [count].")
        if any(text is None for text in given.flat):
            raise DTypeError("'text' holds strings, but one is null.")
        texts = list(map(tuple, given)) if given.shape[1:] == (2,) else given.ravel().tolist()
        return self.head.outputs((await self.read(texts, truncate.item()))[0])

    async def read(self, texts: Sequence[Text], truncate: bool) -> tuple[NDArray[np.float32], int]:
        """The model's row for each text, and how many tokens they all have."""
        self._require_count(len(texts))
        size = sum(len(text if isinstance(text, str) else "".join(text)) for text in texts)
        require_characters(size)
        with self._place():
            is_quick = size < _QUICK_CHARACTERS and len(texts) <= _PIECE
            return await self._rows(
                await to_thread_unless(is_quick, self._tokenized, texts, truncate)
            )

    async def read_ids(self, examples: list[list[int]]) -> tuple[NDArray[np.float32], int]:
        """As `read`, for what `tokenize` gave."""
        self._require_count(len(examples))
        for index, ids in enumerate(examples):
            # Clients of OpenAI may send another tokenizer's ids, which would give nonsense.
            is_own = ids and min(ids) >= 0 and max(ids) < self._vocabulary
            if not is_own or not set(self._markers) <= set(ids):
                raise ArgumentError(
                    f"Input {index} is not from this model's tokenizer, whose ids are below "
                    f"{self._vocabulary} and include {self._markers}. Send the text instead."
                )
        with self._place():
            return await self._rows({"ids": examples})

    def _require_count(self, count: int) -> None:
        require_items(count)
        require_values(count * self.width)

    def _tokenized(self, texts: Sequence[Text], truncate: bool) -> dict[str, list[list[int]]]:
        if self.head.prompt:
            texts = [f"{self.head.prompt}{text}" for text in texts]
        found = self._loaded.tokenize(texts, truncate=truncate)
        return found if isinstance(found, dict) else {"ids": found}

    async def _rows(self, rows: dict[str, list[list[int]]]) -> tuple[NDArray[np.float32], int]:
        for index, ids in enumerate(rows["ids"]):
            if len(ids) > self._longest:
                raise ShapeError(
                    f"Text {index} has {len(ids)} tokens, but this server reads at most "
                    f"{self._longest}. Split it, or start the server with a larger --context."
                )
        answer = await self._answer(Piece(tuple(rows), rows), _PIECE)
        return answer["rows"], sum(map(len, rows["ids"]))

    def _run(self, kind: Any, rows: dict[str, Any]) -> dict[str, Any]:
        x = {name: as_ragged(each, name) for name, each in rows.items()}
        return {"rows": self.head.rows(x if len(x) > 1 else x["ids"])}
