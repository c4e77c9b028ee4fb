"""Batches from arrays, frames, datasets and folders of images, in a repeatable order."""

from ranvier.data.batching import Batches, batches
from ranvier.data.images import ImageFolder, image_folder

# The names that are repeated with `as` serve the training loop, and are not public.
from ranvier.data.streams import is_one_shot as is_one_shot
from ranvier.data.streams import open_epoch as open_epoch
from ranvier.data.streams import prefetch

__all__ = [
    "Batches",
    "ImageFolder",
    "batches",
    "image_folder",
    "prefetch",
]
