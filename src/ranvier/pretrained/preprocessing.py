"""From a picture to a model's pixels, as a repository's preprocessor_config.json says."""

from __future__ import annotations

import dataclasses
import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core.errors import ShapeError
from ranvier.data.pictures import BILINEAR, Picture
from ranvier.pretrained.configuration import Config

Pixels: TypeAlias = NDArray[np.float32]
Sides: TypeAlias = tuple[int, int]

_BICUBIC, _LAST_FILTER = 3, 5  # In Pillow's numbers, as the files have them.
_KINDS = {
    kind + ending: kind
    for kind in ("ViT", "ConvNext")
    for ending in ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")
}
# ConvNeXt's processor stretches images to this size or more, and crops smaller ones.
_STRETCHED_FROM = 384
# A sliver of a few bytes would grow to gigabytes when its shorter side is enlarged.
_MOST_PIXELS = 1 << 26


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Resizes, crops, rescales and normalises, as the Pillow processors of transformers do."""

    #: Height and width, or the shorter side alone, or None to keep the size.
    size: Sides | int | None
    resample: int
    #: Each is cut from the middle of the last.
    crops: tuple[Sides, ...]
    #: What multiplies levels that run from 0 to 255.
    scale: float
    #: One for each of the model's channels.
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __call__(self, picture: Picture) -> Pixels:
        """The `(height, width, channels)` input of the model."""
        if len(self.mean) == 1 and picture.image.mode == "RGB":
            picture = picture._replace(image=picture.image.convert("L"))
        levels = picture.levels(self._resized(picture), self.resample)[..., : len(self.mean)]
        for crop in self.crops:
            levels = _middle(levels, crop)
        scale = np.float64(self.scale * (255 / picture.white))
        pixels: Pixels = (levels * scale).astype(np.float32)
        pixels -= np.array(self.mean, np.float32)
        pixels /= np.array(self.deviation, np.float32)
        return pixels

    def _resized(self, picture: Picture) -> Sides:
        width, height = picture.image.size
        if not isinstance(self.size, int):
            return self.size or (height, width)
        longer = int(self.size * max(height, width) / min(height, width))
        if longer * self.size > _MOST_PIXELS:
            raise ShapeError(
                f"An image of {height} by {width} pixels is too narrow to have its shorter side "
                f"resized to {self.size}. Crop it first."
            )
        return (longer, self.size) if width <= height else (self.size, longer)


def read_preprocessor(config: Config, default_kind: str, channels: int) -> Preprocessor:
    """The preprocessor that `config` describes, for a model that takes so many channels."""
    config.require(auto_map={}, do_pad=False)
    option = (
        "image_processor_type" if config.get("image_processor_type") else "feature_extractor_type"
    )
    is_vit = config.choice(option, f"{default_kind}ImageProcessor", _KINDS) == "ViT"
    size: Sides | int | None = None
    crops: tuple[Sides, ...] = ()
    if config.flag("do_resize", True):
        size, crops = (_size(config, 224, is_vit), ()) if is_vit else _convnext_sizes(config)
    if config.flag("do_center_crop"):
        crops += (config.sides("crop_size"),)
    resample = config.size("resample", BILINEAR if is_vit else _BICUBIC, least=0)
    if resample > _LAST_FILTER:
        raise config.unsupported("resample", f"Pillow's filters are 0 to {_LAST_FILTER}.")
    scale = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1.0
    mean, deviation = (0.0,) * channels, (1.0,) * channels
    if config.flag("do_normalize", True):
        mean, deviation = (_by_channel(config, n, channels) for n in ("image_mean", "image_std"))
    if not all(deviation):
        raise config.malformed("image_std", "free of zeros")
    return Preprocessor(size, resample, crops, scale, mean, deviation)


def _size(config: Config, default: int, is_square: bool) -> Sides | int:
    size = config.get("size")
    if isinstance(size, dict):
        given = {name for name, value in size.items() if value is not None}
        if given == {"shortest_edge"}:
            return config.section("size").size("shortest_edge")
        if given != {"height", "width"}:
            raise config.unsupported("size", "It supports height with width, and shortest_edge.")
    elif not isinstance(size, list) and not config.flag("default_to_square", is_square):
        return config.size("size", default)
    return config.sides("size", default)


def _convnext_sizes(config: Config) -> tuple[Sides | int, tuple[Sides, ...]]:
    side = _size(config, _STRETCHED_FROM, is_square=False)
    if not isinstance(side, int):
        raise config.unsupported("size", "ConvNeXt's processor takes a shortest_edge.")
    if side >= _STRETCHED_FROM:
        return (side, side), ()
    share = config.number("crop_pct", 224 / 256)
    if not 0 < share <= side:
        raise config.malformed("crop_pct", "a share above 0")
    return int(side / share), ((side, side),)


def _by_channel(config: Config, name: str, channels: int) -> tuple[float, ...]:
    value = config.get(name, 0.5)
    values = value if isinstance(value, list) else [value] * channels
    if len(values) != channels or not all(
        type(x) in (int, float) and math.isfinite(x) for x in values
    ):
        raise config.malformed(name, f"a number, or one for each of {channels} channels")
    return tuple(map(float, values))


def _middle(levels: Pixels, size: Sides) -> Pixels:
    """The middle of the image, with black where that reaches past it."""
    spare = [have - want for have, want in zip(levels.shape, size, strict=False)]
    top, left = (max(each // 2, 0) for each in spare)
    kept = levels[top : top + size[0], left : left + size[1]]
    margins = [(-(each // 2), -each // 2) if each < 0 else (0, 0) for each in spare]
    return np.pad(kept, [*margins, (0, 0)])
