"""A model with its weights, and with what turns texts and images into its inputs."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core.errors import DTypeError
from ranvier.nn import Decoder, Model, Weights, quantize
from ranvier.pretrained import classifying, embedding, imaging, saving
from ranvier.pretrained.generation.batch import write
from ranvier.pretrained.generation.prompts import Prompt, as_prompts, completions
from ranvier.pretrained.generation.sampling import Sampling
from ranvier.pretrained.progress import progress
from ranvier.pretrained.source import Source
from ranvier.pretrained.tokenizing import Text, as_texts
from ranvier.storage.errors import quoted

# Enough for `predict` to find texts of like lengths, and few enough for a bar to move.
_TEXTS_AT_ONCE = 512


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pretrained:
    """An immutable model that `pretrained.load` made.

    `model` and `weights` are an ordinary `nn.Model` and its `nn.Weights`, which train, save and
    export like any others. The model gives logits if it has a head, and else hidden states.
    """

    model: Model
    weights: Weights
    _source: Source

    def tokenize(self, texts: Iterable[Text], *, truncate: bool = False) -> Any:
        """A list of ids for each text, which `model` takes as they are.

        A text past an encoder's length limit is an error, or with `truncate` is cut to it. A text
        may be a pair of strings. If BERT is given pairs, the result is a dict of such lists: `ids`
        and `segments`.
        """
        return self._inputs(as_texts(texts), truncate)

    def preprocess(self, images: Any) -> Any:
        """Images as the float32 `(count, height, width, channels)` that `model` takes.

        An image is a path, a Pillow image, or an array with channels last: of integers up to 255,
        or of floats up to 1. It is resized, cropped and normalized as the repository says. A
        `data.image_folder` gives a dataset that does so as it reads, with the model's `labels`.
        """
        return imaging.preprocessed(self._source, images)

    def embed(self, texts_or_images: Any, *, prompt: str | None = None) -> NDArray[np.float32]:
        """A float32 row for each text or image, pooled and normalized as the repository says.

        `prompt` is the name of one of the repository's prompts, such as "query". A string or an
        image outside a list gives one vector. A row does not depend on the others. As in
        sentence-transformers, a text is cut to the repository's length limit.
        """
        if self._is_one(texts_or_images):
            return self.embed([texts_or_images], prompt=prompt).reshape(-1)
        start = embedding.prompt_text(self._source.files, prompt)
        if self._source.network.vision is not None:
            return self._rows_of_images("Embedding", self.embedder(start), texts_or_images)
        texts: list[Text] = [
            start + text if isinstance(text, str) else (start + text[0], text[1])
            for text in as_texts(texts_or_images)
        ]
        return self._rows_of_texts("Embedding", self.embedder(start), texts, truncate=True)

    def classify(self, texts_or_images: Any, *, truncate: bool = False) -> Any:
        """For each text, pair of texts or image, a dict from label to probability, likeliest first.

        A string or an image outside a list gives one dict. A text past the repository's length
        limit is an error, or with `truncate` is cut to it.
        """
        if self._is_one(texts_or_images):
            return self.classify([texts_or_images], truncate=truncate)[0]
        if self._source.network.vision is not None:
            scores = self._rows_of_images("Classifying", self.scorer, texts_or_images)
        else:
            scores = self._rows_of_texts(
                "Classifying", self.scorer, as_texts(texts_or_images), truncate
            )
        return classifying.ranked(self._source, scores)

    def generate(
        self,
        prompt: Prompt | Iterable[Prompt],
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] = (),
    ) -> Any:
        """The text that follows a string, or that answers a list of chat messages.

        A list of prompts gives a list of texts. At `temperature` 0 each token is the likeliest.
        Otherwise it is drawn from the `top_k` likeliest, and of those from the fewest that make up
        the share `top_p`. One `seed` gives one text, alone or in a list. The text ends at the
        repository's end token, before a `stop` string, after `max_tokens` or with the context.
        """
        prompts, is_one = as_prompts(prompt)
        sampling = Sampling.checked(temperature, top_k, top_p, seed)
        started = completions(self._source, prompts, max_tokens, sampling, stop)
        texts = dict.fromkeys(started, "")
        with progress("Generating", sum(each.max_tokens for each in started)) as advance:
            for each, piece in write(self.decoder, started):
                texts[each] += piece
                advance(1 + each.max_tokens - len(each.tokens) if each.ending else 1)
        return texts[started[0]] if is_one else list(texts.values())

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """The text of `generate` for one prompt, in pieces of whole characters as it is made."""
        prompts, is_one = as_prompts(prompt)
        if not is_one:
            raise DTypeError(
                "stream takes one prompt: a string, or a list of chat messages. generate takes a "
                "list of prompts."
            )
        sampling = Sampling.checked(temperature, top_k, top_p, seed)
        started = completions(self._source, prompts, max_tokens, sampling, stop)
        return (piece for _, piece in write(self.decoder, started) if piece)

    def quantize(self, dtype: str = "int8", *, keep: str | Sequence[str] = ()) -> Pretrained:
        """This with its kernels in int8, but for the layers in `keep`. See `nn.quantize`."""
        return Pretrained(*quantize(self.model, self.weights, dtype, keep=keep), self._source)

    def replace(self, *, model: Model | None = None, weights: Weights | None = None) -> Pretrained:
        """This with another model or other weights, such as those of a run of fine-tuning."""
        model = self.model if model is None else model
        weights = self.weights if weights is None else weights
        if not isinstance(model, Model) or not isinstance(weights, Weights):
            raise DTypeError(
                f"replace takes an nn.Model and nn.Weights, but got a {type(model).__name__} and "
                f"a {type(weights).__name__}. A run's weights are state.weights."
            )
        model.check(weights, self._source.network.example)
        return Pretrained(model, weights, self._source)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `pretrained.load` and transformers read, and make it if need be.

        It has the weights as they are, with any adapters merged in, and the repository's tokenizer
        and other descriptions. Each file is written atomically. Only Ranvier reads a quantized one.
        """
        saving.save(folder, self._source, self.model, self.weights)

    @property
    def source(self) -> Source:
        """All that the repository says, besides the weights.

        :meta private:
        """
        return self._source

    def embedder(self, start: str) -> Model:
        """The model behind `embed`, for texts that begin with the prompt `start`.

        :meta private:
        """
        if start not in self._embedders:
            self._embedders[start] = embedding.embedder(self._source, self.model, start)
        return self._embedders[start]

    @functools.cached_property
    def scorer(self) -> Model:
        """The model behind `classify`.

        :meta private:
        """
        return classifying.scorer(self._source, self.model)

    @functools.cached_property
    def decoder(self) -> Decoder:
        """The decoder behind `generate`.

        :meta private:
        """
        return Decoder(self.model, self.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pretrained, (self.model, self.weights, self._source)  # Without the compiled code.

    def __repr__(self) -> str:
        return f"Pretrained({quoted(self._source.files.origin)}, {self.weights!r})"

    @functools.cached_property
    def _embedders(self) -> dict[str, Model]:
        """By the text of their prompt."""
        return {}

    def _is_one(self, given: object) -> bool:
        takes_texts = self._source.network.vision is None
        return isinstance(given, str) if takes_texts else imaging.is_one_image(given)

    def _rows_of_images(self, description: str, model: Model, images: Any) -> NDArray[np.float32]:
        return imaging.rows(description, self._source, model, self.weights, images)

    def _inputs(self, texts: list[Text], truncate: bool, first: int = 0) -> Any:
        found = self._source.tokenizer.encode(texts, truncate=truncate, first=first)
        has_segments = "segments" in self.model.plan.inputs and tuple in map(type, texts)
        return found if has_segments else found["ids"]

    def _rows_of_texts(
        self, description: str, model: Model, texts: list[Text], truncate: bool
    ) -> NDArray[np.float32]:
        if not texts:
            return model.predict(self.weights, [[0]])[:0].astype(np.float32)  # type: ignore[no-any-return]
        parts = []
        with progress(description, len(texts)) as advance:
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                ids = self._inputs(texts[start : start + _TEXTS_AT_ONCE], truncate, start)
                parts.append(model.predict(self.weights, ids))
                advance(len(parts[-1]))
        return np.concatenate(parts, dtype=np.float32)
