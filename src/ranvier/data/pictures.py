"""One image, from a file, Pillow or an array: upright, opaque, and in RGB or deep grey."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier.core import lazy
from ranvier.core.errors import (
    ArgumentError,
    DTypeError,
    FormatError,
    MissingExtraError,
    ShapeError,
)
from ranvier.storage.errors import StrPath, accessing, quoted

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow tries only these decoders, whatever a file contains: some others run outside programs.
_FORMATS = {
    "AVIF": ".avif",
    "BMP": ".bmp",
    "GIF": ".gif",
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "JPEG2000": ".jp2",
    "PNG": ".png",
    "PPM": ".ppm .pgm .pbm .pnm",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
}
# Phones' HEIC photos are listed, and so fail by name instead of being left out in silence.
SUFFIXES = (*" ".join(_FORMATS.values()).split(), ".heic", ".heif")
_BITS_PER_SAMPLE, _ORIENTATION = 258, 274  # TIFF's and EXIF's tags.
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

BILINEAR = 2  # Pillow's number for that filter.


class Picture(NamedTuple):
    """An image in 8-bit RGB, or in grey of more bits, with its level of white."""

    image: "Image"
    white: int

    def levels(self, size: tuple[int, int], resample: int = BILINEAR) -> NDArray[np.float32]:
        """The `(height, width, 3)` levels, from 0 to `white`, of the image stretched to `size`."""
        levels = np.asarray(self.image.resize(size[::-1], resample), np.float32)
        if levels.ndim == 3:
            return levels
        return np.repeat(levels.clip(0, self.white)[..., None], 3, axis=-1)


def require_pillow(feature: str) -> None:
    """Raise unless Pillow, which `feature` needs, is installed."""
    try:
        with lazy.importing():
            import PIL  # noqa: F401
    except ImportError as error:
        raise MissingExtraError.of(feature, "images") from error


def as_picture(source: object) -> Picture:
    """The picture in a file, a Pillow image or an array, none of which is changed."""
    with lazy.importing():
        from PIL.Image import Image

    if isinstance(source, str | os.PathLike):
        return read(source)
    image = source if isinstance(source, Image) else _from_array(source)
    if not image.width or not image.height:
        raise ShapeError(f"An image of {image.height} by {image.width} pixels is empty.")
    try:
        return _plain(image)
    except (OSError, SyntaxError, ValueError) as error:  # Pillow decodes a file at its first use.
        raise FormatError(f"Cannot read an image: {str(error).rstrip('.')}.") from error


def read(path: StrPath) -> Picture:
    """The picture in a file."""
    with lazy.importing():
        from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [name for name in (*_FORMATS, "HEIF") if name in Image.OPEN]
    with accessing(path, "read"), open(path, "rb") as file:
        try:
            with Image.open(file, formats=formats) as image:
                return _plain(image)
        except MemoryError:
            raise
        except Exception as error:  # Decoders raise many kinds, SyntaxError among them.
            known = not isinstance(error, UnidentifiedImageError)
            cause = str(error).rstrip(".") if known else "its contents are in no known format"
            raise FormatError(
                f"Cannot read the image {quoted(path)}: {cause}. Replace, convert or delete it."
            ) from error


def _from_array(source: Any) -> "Image":
    with lazy.importing():
        from PIL import Image

    array = np.asarray(source) if hasattr(source, "__array__") else None
    if array is None or array.dtype.kind not in "biuf":
        kind = type(source).__name__ if array is None else f"an array of {array.dtype}"
        raise DTypeError(f"An image is a path, a Pillow image or an array of numbers, not {kind}.")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise ShapeError(
            "An image has the shape (height, width) or (height, width, channels), with 1, 3 or 4 "
            f"channels last, not {array.shape}."
        )
    if array.dtype == np.uint16 and array.ndim == 2:
        return Image.fromarray(array)
    white = 255 if array.dtype.kind in "iu" else 1
    if not 0 <= array.min() <= array.max() <= white:
        raise ArgumentError(
            f"An image's {array.dtype} levels run from 0 to {white}, not from {array.min()} to "
            f"{array.max()}. Give uint8 from 0 to 255, or floats from 0 to 1."
        )
    return Image.fromarray((array if white == 255 else np.rint(array * 255.0)).astype(np.uint8))


def _plain(original: "Image") -> Picture:
    with lazy.importing():
        from PIL import Image

    image = _upright(original)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion to RGB clips these at 255.
        levels, white = np.asarray(image), _white(original)
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(
                f"its levels run from {levels.min()} to {levels.max()}, not 0 to {white}"
            )
        if image.mode == "F":
            levels, white = np.rint(levels * 65535), 65535
        return Picture(Image.fromarray(levels.astype(np.int32)), white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Picture(image.convert("RGB"), 255)


def _upright(image: "Image") -> "Image":
    """`ImageOps.exif_transpose` would also write the other tags again, which can fail."""
    with lazy.importing():
        from PIL.Image import Transpose

    image.load()  # Pillow turns a TIFF as it loads it, and then drops the tag.
    turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    return image if turn is None else image.transpose(Transpose[turn])


def _white(image: "Image") -> int:
    """The level of white, if the image is grey and has more than 8 bits."""
    if image.mode == "F":
        return 1
    # Pillow stretches the levels of other formats to 16 bits, but not those of a TIFF.
    bits = image.getexif().get(_BITS_PER_SAMPLE) if image.format == "TIFF" else None
    return 4095 if bits in (12, (12,)) else 65535
