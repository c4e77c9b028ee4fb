"""Batches from arrays, frames, datasets and folders of images, in a repeatable order."""

import importlib
from typing import TYPE_CHECKING, Any

from ranvier.data.batching import Batches, batches

# The names that are repeated with `as` serve the training loop, and are not public.
from ranvier.data.streams import is_one_shot as is_one_shot
from ranvier.data.streams import open_epoch as open_epoch
from ranvier.data.streams import prefetch

if TYPE_CHECKING:
    from ranvier.data.images import ImageFolder, image_folder

__all__ = [
    "Batches",
    "ImageFolder",
    "batches",
    "image_folder",
    "prefetch",
]


def __getattr__(name: str) -> Any:
    """Import what reads images on first use, so that a program starts training sooner."""
    if name not in __all__:
        raise AttributeError(f"module 'ranvier.data' has no attribute {name!r}")
    return getattr(importlib.import_module("ranvier.data.images"), name)
