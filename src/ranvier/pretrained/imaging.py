"""Users' images through a model, a few at a time."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import operator
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core.columns import listed
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.data.images import ImageFolder
from ranvier.data.pictures import as_picture, read
from ranvier.nn import Model, Weights
from ranvier.pretrained.network import labels_of
from ranvier.pretrained.preprocessing import Pixels, Preprocessor
from ranvier.pretrained.progress import progress
from ranvier.pretrained.source import Source

# No more images than this are in memory at once, however many there are.
_BATCH = 16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PreprocessedFolder(ImageFolder):
    """A folder whose images go through `preprocessor`, and are not stretched to its `size`."""

    preprocessor: Preprocessor

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        return self.preprocessor(read(self.paths[index])), self.labels[index]

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} preprocessed images, classes={self.classes})"

    @property
    def fingerprint(self) -> str:
        """That of the files, with what is done to them."""
        both = ascii((super().fingerprint, dataclasses.astuple(self.preprocessor)))
        return hashlib.sha256(both.encode()).hexdigest()


def is_one_image(images: object) -> bool:
    """Whether this is one image, and no collection of them."""
    if isinstance(images, str | os.PathLike) or getattr(images, "ndim", None) in (2, 3):
        return True
    return hasattr(images, "getexif")  # Pillow's class cannot be named until it is imported.


def preprocessed(source: Source, images: Any) -> Pixels | ImageFolder:
    """The images as one array of the model's inputs, or a folder as a dataset of them."""
    preprocessor = source.preprocessor
    if is_one_image(images):
        return preprocessor(as_picture(images))
    if isinstance(images, ImageFolder):
        folder = _labelled(source, images)
        return PreprocessedFolder(
            folder.classes, folder.paths, folder.labels, folder.size, preprocessor
        )
    pixels = [preprocessor(as_picture(image)) for image in _each(images)]
    if len(shapes := {each.shape for each in pixels}) > 1:
        raise ShapeError(
            f"This repository does not bring images to one size, and these have {len(shapes)} "
            "sizes, which make no one array. Resize them first, or preprocess each by itself."
        )
    return np.stack(pixels) if pixels else _blank(source)[:0]


def rows(
    description: str, source: Source, model: Model, weights: Weights, images: Any
) -> NDArray[np.float32]:
    """The row that `model` gives for each image."""
    preprocessor, given, parts = source.preprocessor, _each(images), []
    pixels = (preprocessor(as_picture(image)) for image in given)
    with progress(description, operator.length_hint(given)) as advance:
        for _, alike in itertools.groupby(pixels, np.shape):
            while batch := list(itertools.islice(alike, _BATCH)):
                parts.append(model.predict(weights, np.stack(batch)))
                advance(len(batch))
    return np.concatenate(parts or [model.predict(weights, _blank(source))[:0]], dtype=np.float32)


def _labelled(source: Source, folder: ImageFolder) -> ImageFolder:
    """The folder with its classes in the order of the head's outputs."""
    if source.task != "classify":
        return folder
    labels = labels_of(source.config)
    if unknown := sorted({folder.classes[label] for label in folder.labels} - set(labels)):
        raise ArgumentError(
            f"The folder has images of the class {listed(unknown)}, but the model's labels are "
            f"{listed(labels)}. Load the model with labels=folder.classes."
        )
    return folder.relabelled(labels)


def _blank(source: Source) -> Pixels:
    return np.zeros(source.network.example.shape, np.float32)


def _each(images: Any) -> Iterable[object]:
    if isinstance(images, ImageFolder):
        return images.paths
    if isinstance(images, bytes | Mapping | Set) or not isinstance(images, Iterable):
        raise DTypeError(
            "Images are given as a list of paths, Pillow images or arrays, or as one array "
            f"(count, height, width, channels), and not as a {type(images).__name__}."
        )
    return images
