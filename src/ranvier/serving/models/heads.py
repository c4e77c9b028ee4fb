"""What a pretrained encoder or vision model gives: embeddings, or a classifier's scores."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.pretrained import Pretrained, embedding
from ranvier.pretrained.network import labels_of
from ranvier.serving.models.ports import Arrays, Port, labelled


class Head:
    """The model behind `classify` if there is one, and else that behind `embed`."""

    def __init__(self, loaded: Pretrained) -> None:
        source = loaded.source
        self._weights = loaded.weights
        self.labels = labels_of(source.config) if source.task == "classify" else ()
        #: What goes before each text.
        self.prompt = "" if self.labels else embedding.prompt_text(source.files, None)
        self._model = loaded.scorer if self.labels else loaded.embedder(self.prompt)

    def rows(self, x: Any) -> NDArray[np.float32]:
        """A row for each example."""
        return np.asarray(self._model.predict(self._weights, x), np.float32)

    def ports(self, width: int) -> dict[str, Port]:
        """Those of the outputs, for rows of `width`."""
        return {
            name: Port(y.dtype, y.shape if name == "classes" else (-1, *y.shape[1:]))
            for name, y in self.outputs(np.zeros((1, width), np.float32)).items()
        }

    def outputs(self, rows: NDArray[np.float32]) -> Arrays:
        if not self.labels:
            return {"embedding": rows}
        return {"scores": rows, **labelled(rows.argmax(axis=-1), self.labels)}
