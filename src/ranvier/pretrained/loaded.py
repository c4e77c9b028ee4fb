"""A model with its weights, and with what turns texts and images into its inputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ranvier.core.errors import DTypeError
from ranvier.nn import Decoder, Model, Weights
from ranvier.pretrained.generation.batch import write
from ranvier.pretrained.generation.prompts import Prompt, completions, is_one_prompt
from ranvier.pretrained.generation.sampling import Sampling
from ranvier.pretrained.source import Source
from ranvier.storage.errors import quoted


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pretrained:
    """An immutable model that `pretrained.load` made.

    `model` and `weights` are an ordinary `nn.Model` and its `nn.Weights`, which train, save and
    export like any others.
    """

    model: Model
    weights: Weights
    _source: Source

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, which `model` takes as they are."""
        return self._source.tokenizer.encode(texts)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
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
        prompts: Sequence[Any] = [prompt] if (is_one := is_one_prompt(prompt)) else prompt
        sampling = Sampling.checked(temperature, top_k, top_p, seed)
        started = completions(self._source, prompts, max_tokens, sampling, stop)
        texts = dict.fromkeys(started, "")
        for completion, piece in write(self._decoder, started):
            texts[completion] += piece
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
        if not is_one_prompt(prompt):
            raise DTypeError(
                "stream takes one prompt: a string, or a list of chat messages. generate takes a "
                "list of prompts."
            )
        sampling = Sampling.checked(temperature, top_k, top_p, seed)
        started = completions(self._source, [prompt], max_tokens, sampling, stop)
        return (piece for _, piece in write(self._decoder, started) if piece)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.model, self.weights)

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

    def __repr__(self) -> str:
        return f"Pretrained({quoted(self._source.files.origin)}, {self.weights!r})"
