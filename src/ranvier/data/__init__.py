"""Batches from arrays, frames, datasets and folders of images, in a repeatable order."""

from ranvier.data.batching import Batches, batches
from ranvier.data.images import ImageFolder, image_folder
from ranvier.data.streams import is_one_shot, open_epoch, prefetch

__all__ = [
    "Batches",
    "ImageFolder",
    "batches",
    "image_folder",
    "is_one_shot",
    "open_epoch",
    "prefetch",
]
