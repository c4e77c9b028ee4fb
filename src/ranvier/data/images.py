"""Folders of images, as people really have them."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ranvier.core.arguments import whole_number
from ranvier.core.errors import ArgumentError, FormatError, MissingExtraError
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
_SUFFIXES = (*" ".join(_FORMATS.values()).split(), ".heic", ".heif")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


@dataclass(frozen=True, eq=False, repr=False)
class ImageFolder:
    """A dataset of `(image, label)`, in which `classes[label]` is the image's subfolder."""

    classes: tuple[str, ...]
    paths: tuple[Path, ...]
    labels: tuple[int, ...]
    size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        return _read(self.paths[index], self.size), self.labels[index]

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} images of size {self.size}, classes={self.classes})"

    @property
    def fingerprint(self) -> str:
        """A hash of the files' names, sizes and labels, which survives moving the folder."""
        digest = hashlib.sha256(ascii((self.size, self.classes)).encode())
        for path, label in zip(self.paths, self.labels, strict=True):
            with accessing(path, "read"):
                digest.update(ascii((_composed(path.name), path.stat().st_size, label)).encode())
        return digest.hexdigest()


def image_folder(path: StrPath, size: int | tuple[int, int]) -> ImageFolder:
    """The images in the subfolders of `path`, labelled by the subfolders' sorted names.

    An example is `(image, label)`: RGB float32 in [0, 1] of shape `(height, width, 3)`, and an
    integer. `size` is `(height, width)` or one number for both. Each image is turned upright by its
    EXIF tag, laid over white if it is transparent, and stretched to `size`. Hidden files and files
    that are no images are left out. Images are read when they are asked for. It needs the `images`
    extra.

    >>> import os, PIL.Image
    >>> for name in ("dogs", "cats"):
    ...     os.makedirs(f"pets/{name}")
    ...     PIL.Image.new("L", (90, 70)).save(f"pets/{name}/1.png")
    >>> pets = data.image_folder("pets", 64)
    >>> pets.classes, pets[0][0].shape
    (('cats', 'dogs'), (64, 64, 3))
    """
    try:
        import PIL  # noqa: F401
    except ImportError as error:
        raise MissingExtraError.of("data.image_folder", "images") from error
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ArgumentError(f"The image size is one number or (height, width), not {size}.")
    height, width = (whole_number("image size", side, 1) for side in sides)

    with accessing(path, "list"):
        folders = [entry for entry in _visible(Path(path).absolute()) if entry.is_dir()]
    if not folders:
        raise ArgumentError(
            f"{quoted(path)} has no subfolders. Put each class's images in a subfolder of its own, "
            "such as cats/ and dogs/."
        )
    paths: list[Path] = []
    labels: list[int] = []
    for label, folder in enumerate(folders):
        found = list(_images_below(Path(folder), {os.path.realpath(path)}))
        if not found:
            raise ArgumentError(
                f"The class folder {quoted(folder)} has no images ({', '.join(_SUFFIXES)}). "
                "Add some, or move the folder out."
            )
        paths += found
        labels += [label] * len(found)
    classes = tuple(_composed(folder.name) for folder in folders)
    return ImageFolder(classes, tuple(paths), tuple(labels), (height, width))


def _composed(name: str) -> str:
    """One spelling of accented letters, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", name)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with accessing(folder, "list"), os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_FOLDERS]
    return sorted(kept, key=lambda entry: (_composed(entry.name), entry.name))


def _images_below(folder: Path, above: set[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:  # A symbolic link that leads back up.
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images_below(Path(entry), above | {real})
        elif entry.name.lower().endswith(_SUFFIXES):
            yield Path(entry)


def _read(path: Path, size: tuple[int, int]) -> NDArray[np.float32]:
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    formats = [name for name in (*_FORMATS, "HEIF") if name in Image.OPEN]
    with accessing(path, "read"), open(path, "rb") as file:
        try:
            with Image.open(file, formats=formats) as image:
                return _pixels(ImageOps.exif_transpose(image), size)
        except MemoryError:
            raise
        except Exception as error:  # Decoders raise many kinds, SyntaxError among them.
            known = not isinstance(error, UnidentifiedImageError)
            cause = str(error).rstrip(".") if known else "its contents are in no known format"
            raise FormatError(
                f"Cannot read the image {quoted(path)}: {cause}. Replace, convert or delete it."
            ) from error


def _pixels(image: "Image", size: tuple[int, int]) -> NDArray[np.float32]:
    from PIL import Image

    def resized(image: "Image.Image") -> NDArray[np.float32]:
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR), np.float32)

    if image.mode.startswith(("I", "F")):  # Pillow's own conversion to RGB clips these at 255.
        white = 1 if image.mode == "F" else 65535
        levels = np.asarray(image)
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(
                f"its levels run from {levels.min()} to {levels.max()}, not 0 to {white}"
            )
        if image.mode == "F":
            levels, white = np.rint(levels * 65535), 65535
        grey = resized(Image.fromarray(levels.astype(np.int32))) / np.float32(white)
        return np.repeat(grey[..., None], 3, axis=-1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return resized(image.convert("RGB")) / np.float32(255)
