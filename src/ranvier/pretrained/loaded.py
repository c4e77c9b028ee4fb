"""A model with its weights, and with what turns texts and images into its inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ranvier.core.errors import DTypeError
from ranvier.nn import Model, Weights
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
