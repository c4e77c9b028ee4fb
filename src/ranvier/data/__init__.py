"""Batches from arrays, frames, datasets and folders of images, in a repeatable order."""

from ranvier.core import exports, ragged
from ranvier.core.ragged import Padded as Padded
from ranvier.data import columns, sources, streams
from ranvier.data.batching import Batches as Batches
from ranvier.data.batching import batches as batches
from ranvier.data.images import ImageFolder as ImageFolder
from ranvier.data.images import image_folder as image_folder
from ranvier.data.series import windows as windows
from ranvier.data.streams import prefetch as prefetch

exports.publish(
    globals(),
    pickled=[
        sources.Source,
        columns.ArrayColumn,
        columns.DatasetColumn,
        columns.FrameColumn,
        columns.RaggedColumn,
        ragged.Ragged,
        streams.Prefetched,
    ],
)
