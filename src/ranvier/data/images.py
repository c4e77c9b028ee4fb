"""Folders of images, as people really have them."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ranvier.core.arguments import whole_number
from ranvier.core.columns import listed
from ranvier.core.errors import (
    ArgumentError,
    DTypeError,
    MissingFileError,
)
from ranvier.data.pictures import SUFFIXES, read, require_pillow
from ranvier.storage.errors import StrPath, accessing, quoted

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "dev", "test", "testing"})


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
        picture = read(self.paths[index])
        return picture.levels(self.size) / np.float32(picture.white), self.labels[index]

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
    require_pillow("data.image_folder")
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
    is_image = entry.name.lower().endswith(SUFFIXES)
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
            f"The class folder {quoted(folder)} has no images ({', '.join(SUFFIXES)}). "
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
        elif entry.name.lower().endswith(SUFFIXES):
            yield Path(entry)
