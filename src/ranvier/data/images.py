"""Folders of images, as people really have them."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ranvier.core import lazy
from ranvier.core.arguments import whole_number
from ranvier.core.columns import listed
from ranvier.core.errors import (
    ArgumentError,
    DTypeError,
    FormatError,
    MissingExtraError,
    MissingFileError,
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
_SUFFIXES = (*" ".join(_FORMATS.values()).split(), ".heic", ".heif")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "dev", "test", "testing"})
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

    def relabelled(self, classes: tuple[str, ...]) -> "ImageFolder":
        """These images, labelled by the place of their subfolder's name in `classes`.

        :meta private:
        """
        if classes == self.classes:
            return self
        places = {name: place for place, name in enumerate(classes)}
        present = [self.classes[label] for label in sorted(set(self.labels))]
        if unknown := [name for name in present if name not in places]:
            raise ArgumentError(
                f"There are images of the class {listed(unknown)}, but the classes that the model "
                f"is trained on are {listed(classes)}. Rename or leave out those folders; to train "
                "weights on other classes, pass weights.without_names()."
            )
        labels = tuple(places[self.classes[label]] for label in self.labels)
        return replace(self, classes=classes, labels=labels)


def image_folder(
    path: StrPath, size: int | tuple[int, int], classes: Sequence[str] | None = None
) -> ImageFolder:
    """The images in the subfolders of `path`, labelled by the subfolders' sorted names.

    An example is `(image, label)`: RGB float32 in [0, 1] of shape `(height, width, 3)`, and an
    integer. `size` is `(height, width)` or one number for both. Each image is turned upright by its
    EXIF tag, laid over white if it is transparent, and stretched to `size`. Hidden files and files
    that are no images are left out. Images are read when they are asked for. It needs the `images`
    extra.

    With `classes`, a label is the place of its subfolder's name among them. Other subfolders are
    left out, and a class may have none.

    >>> import os, PIL.Image
    >>> for name in ("dogs", "cats"):
    ...     os.makedirs(f"pets/{name}")
    ...     PIL.Image.new("L", (90, 70)).save(f"pets/{name}/1.png")
    >>> pets = data.image_folder("pets", 64)
    >>> pets.classes, pets[0][0].shape
    (('cats', 'dogs'), (64, 64, 3))
    """
    try:
        with lazy.importing():
            import PIL  # noqa: F401
    except ImportError as error:
        raise MissingExtraError.of("data.image_folder", "images") from error
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ArgumentError(f"The image size is one number or (height, width), not {size}.")
    height, width = (whole_number("image size", side, 1) for side in sides)

    folders = _class_folders(Path(path).absolute())
    if not folders:
        raise ArgumentError(
            f"{quoted(path)} has no subfolders. Put each class's images in a subfolder of its own, "
            "such as cats/ and dogs/."
        )
    names = tuple(_composed(folder.name) for folder in folders)
    wanted = names if classes is None else _checked_classes(classes, names, path)
    places = {name: place for place, name in enumerate(wanted)}
    found = {f: _images_in(f) for f, name in zip(folders, names, strict=True) if name in places}
    if classes is None:
        _refuse_splits(path, found)
    paths = tuple(image for images in found.values() for image in images)
    labels = tuple(places[_composed(f.name)] for f, images in found.items() for _ in images)
    return ImageFolder(wanted, paths, labels, (height, width))


def _class_folders(root: Path) -> list[Path]:
    """The subfolders, and the broken links that may have led to one."""
    return [Path(entry) for entry in _visible(root) if entry.is_dir() or _is_lost_folder(entry)]


def _is_lost_folder(entry: os.DirEntry[str]) -> bool:
    is_image = entry.name.lower().endswith(_SUFFIXES)
    return entry.is_symlink() and not is_image and not os.path.exists(entry)


def _checked_classes(classes: object, present: tuple[str, ...], path: StrPath) -> tuple[str, ...]:
    is_ordered = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    if not is_ordered or not all(isinstance(name, str) for name in classes):  # type: ignore[attr-defined]
        raise DTypeError(f"classes is a list of the subfolders' names, not {classes!r}.")
    names = tuple(_composed(str(name)) for name in classes)  # type: ignore[attr-defined]
    if len(set(names)) < len(names):
        raise ArgumentError(f"classes has a name more than once: {listed(names)}.")
    absent, others = set(names) - set(present), sorted(set(present) - set(names))
    if absent and others:  # A subset or a superset is meant, but this is more likely a misspelling.
        raise ArgumentError(
            f"{quoted(path)} has no subfolder for the class {listed(sorted(absent))}, and has "
            f"{listed(others)}, which classes does not name. Rename the folders or the classes."
        )
    if not names:
        raise ArgumentError("classes is empty. Leave it out to take every subfolder.")
    return names


def _refuse_splits(path: StrPath, found: dict[Path, list[Path]]) -> None:
    """Refuse a folder that holds train/ and val/, each of which holds the classes."""
    splits = [folder for folder in found if _SPLITS & {*re.split("[^a-z]", folder.name.lower())}]
    nested = [f for f in splits if all(image.parent != f for image in found[f])]
    # "train" alone is also a vehicle, whose pictures may be in folders of their own.
    if nested and len(splits) >= min(len(found), 2):
        raise ArgumentError(
            f"The subfolders {listed(folder.name for folder in splits)} of {quoted(path)} are "
            f"splits of a dataset, and not classes. Pass one of them, such as {quoted(nested[0])}. "
            "If they are classes, name them all in classes=."
        )


def _images_in(folder: Path) -> list[Path]:
    images = list(_images_below(folder, {os.path.realpath(folder.parent)}))
    if not images:
        raise ArgumentError(
            f"The class folder {quoted(folder)} has no images ({', '.join(_SUFFIXES)}). "
            "Add some, or move the folder out."
        )
    return images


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
    if not os.path.exists(real):
        raise MissingFileError(
            f"{quoted(folder)} is a link to {quoted(real)}, which does not exist, so its images "
            "would be missing. Mend the link or delete it."
        )
    for entry in _visible(folder):
        if entry.is_dir() or _is_lost_folder(entry):
            yield from _images_below(Path(entry), above | {real})
        elif entry.name.lower().endswith(_SUFFIXES):
            yield Path(entry)


def _read(path: Path, size: tuple[int, int]) -> NDArray[np.float32]:
    with lazy.importing():
        from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [name for name in (*_FORMATS, "HEIF") if name in Image.OPEN]
    with accessing(path, "read"), open(path, "rb") as file:
        try:
            with Image.open(file, formats=formats) as image:
                return _pixels(_upright(image), size, _white(image))
        except MemoryError:
            raise
        except Exception as error:  # Decoders raise many kinds, SyntaxError among them.
            known = not isinstance(error, UnidentifiedImageError)
            cause = str(error).rstrip(".") if known else "its contents are in no known format"
            raise FormatError(
                f"Cannot read the image {quoted(path)}: {cause}. Replace, convert or delete it."
            ) from error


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


def _pixels(image: "Image", size: tuple[int, int], white: int) -> NDArray[np.float32]:
    with lazy.importing():
        from PIL import Image

    def resized(image: "Image.Image") -> NDArray[np.float32]:
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR), np.float32)

    if image.mode.startswith(("I", "F")):  # Pillow's own conversion to RGB clips these at 255.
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
