"""A pretrained model that embeds or classifies images."""

from __future__ import annotations

import asyncio
import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import lazy
from ranvier.core.errors import DTypeError, FormatError, ShapeError
from ranvier.pretrained import Pretrained
from ranvier.serving import limits
from ranvier.serving.models.checks import require_items, require_names, require_values
from ranvier.serving.models.heads import Head
from ranvier.serving.models.ports import TEXT, Arrays, Port
from ranvier.serving.models.served import Served, in_calls
from ranvier.serving.models.turns import Piece

_ROWS = (1, 4, 16)
# Decoded images are large, so each request has few of them waiting.
_PIECE = 4
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


class Images(Served):
    """Takes `image`: files in base64, or levels of shape `(count, height, width, channels)`."""

    def __init__(self, loaded: Pretrained) -> None:
        super().__init__()
        self._loaded, self._head = loaded, Head(loaded)
        pixels = loaded.preprocess(np.zeros(loaded.source.network.example.shape[1:], np.uint8))
        self._shape = pixels.shape
        for rows in _ROWS:
            self._width = self._head.rows(np.stack([pixels] * rows)).shape[1]
        self.inputs, self.outputs = {"image": Port(TEXT, (-1,))}, self._head.ports(self._width)

    async def infer(self, inputs: Arrays) -> Arrays:
        require_names(inputs, ["image"])
        given = inputs["image"]
        if given.dtype == TEXT and given.ndim and given.shape[1:] in ((), (1,)):
            given = given.ravel()
        elif given.dtype != np.uint8 or given.ndim != 4:
            raise DTypeError(
                "'image' is BYTES of shape [count], each a file's contents in base64, or UINT8 of "
                "shape [count, height, width, channels]."
            )
        require_items(len(given))
        require_values(len(given) * self._width)
        parts = []
        with self._place():
            for start in range(0, len(given), _PIECE):
                pixels = await asyncio.to_thread(self._pixels, given[start : start + _PIECE], start)
                parts.append((await self._answer(Piece(None, {"x": pixels}), _PIECE))["rows"])
        return self._head.outputs(np.concatenate(parts))

    def _pixels(self, images: NDArray[Any], first: int) -> NDArray[np.float32]:
        found = []
        for index, image in enumerate(images, first):
            # A string must never reach `preprocess`, which would take it for a path.
            picture = _decoded(image, index) if images.dtype == TEXT else image
            found.append(pixels := self._loaded.preprocess(picture))
            if pixels.shape != self._shape:
                raise ShapeError(
                    f"This model does not resize images, and is served for {self._shape[0]} by "
                    f"{self._shape[1]} pixels. Resize image {index} to that."
                )
        return np.stack(found)

    def _run(self, kind: Any, rows: dict[str, Any]) -> dict[str, Any]:
        return in_calls(lambda some: {"rows": self._head.rows(some["x"])}, rows, _ROWS)


def _decoded(text: str, index: int) -> Any:
    pillow = lazy.load("PIL.Image")
    try:
        contents = base64.b64decode("".join(text.split()), validate=True)
        image = pillow.open(io.BytesIO(contents), formats=_FORMATS)
        if image.width * image.height <= limits.PIXELS:
            image.load()
            return image
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        pass
    except Exception:  # Decoders raise many kinds.
        raise FormatError(
            f"Image {index} must be the contents of a file in base64, and never a path or a URL. "
            f"The formats are {', '.join(_FORMATS)}."
        ) from None
    raise ShapeError(f"Image {index} has more than {limits.PIXELS} pixels. Make it smaller.")
