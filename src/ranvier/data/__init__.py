"""Batches from arrays, frames, datasets and folders of images, in a repeatable order."""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use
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

_LAZY = {"images": ("ImageFolder", "image_folder")}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY)
