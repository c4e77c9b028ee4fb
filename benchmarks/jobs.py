"""The training jobs, described without reference to any library.

Each of `JOBS` comes in three sizes: `standard`; `awkward`, whose sizes fit no vector width;
and `large`, with about ten times the arithmetic in a step. `OTHER_JOBS` have one size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

LEARNING_RATE = 1e-3
STEM = 16  # The filters of the first convolution of a `resnet` or `mobilenet`.


@dataclass(frozen=True)
class Job:
    """A classifier trained with softmax cross-entropy, in float32 unless it is `mixed`."""

    kind: str  # The family of the model, which each library builds in its own way.
    example: tuple[int, ...]  # The shape of one input.
    widths: tuple[int, ...]  # Of each hidden layer; for an encoder, of each block's feed-forward.
    batch: int
    steps: int  # In one epoch.
    epochs: int = 1
    classes: int = 10
    activation: str = "relu"
    optimizer: str = "adam"
    heads: int = 4
    causal: bool = False
    table: tuple[int, int] | None = None  # The shape of the table that inputs are ids into.
    dropout: float = 0.0
    mixed: bool = False  # Whether the model computes in bfloat16, from float32 weights.

    @property
    def labels_tokens(self) -> bool:
        """Whether each token has a label, which is an id. Otherwise an example's is one-hot."""
        return self.kind == "gpt"

    def stages(self) -> Iterator[tuple[int, int, int]]:
        """The channels before and after each block of a `resnet` or `mobilenet`, and its stride."""
        for index, (before, width) in enumerate(pairwise((STEM, *self.widths))):
            yield before, width, 2 if index and width != before else 1

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Random inputs and labels for one epoch."""
        generator = np.random.default_rng(0)
        rows = self.batch * self.steps
        if self.table:
            x = generator.integers(self.table[0], size=(rows, *self.example))
        else:
            x = generator.standard_normal((rows, *self.example), dtype=np.float32)
        if self.labels_tokens:
            return x, generator.integers(self.classes, size=x.shape)
        y = np.eye(self.classes, dtype=np.float32)[generator.integers(self.classes, size=rows)]
        return x, y

    def example_batch(self) -> np.ndarray:
        """One input of the right type."""
        return replace(self, batch=1, steps=1).data()[0]

    def stacked_batches(self) -> tuple[np.ndarray, np.ndarray]:
        """`data` with the step as a leading axis."""
        x, y = self.data()
        leading = (self.steps, self.batch)
        return x.reshape(*leading, *self.example), y.reshape(*leading, -1)


JOBS = {
    "small-mlp": Job(
        "mlp",
        example=(2,),
        widths=(100, 30),
        batch=25,
        steps=40,
        epochs=100,
        classes=2,
        activation="sigmoid",
        optimizer="rmsprop",
    ),
    "wide-mlp": Job("mlp", example=(784,), widths=(128,), batch=128, steps=100, epochs=3),
    "cnn": Job("cnn", example=(28, 28, 1), widths=(32, 64), batch=64, steps=20),
    "lstm": Job("lstm", example=(50, 8), widths=(64,), batch=32, steps=50, epochs=2),
    "encoder": Job("encoder", example=(64, 128), widths=(512, 512), batch=32, steps=8),
    "recommender": Job(
        "recommender",
        example=(2,),
        widths=(64,),
        batch=1024,
        steps=500,
        classes=2,
        optimizer="adagrad",
        table=(500_000, 32),
    ),
}

OTHER_JOBS = {
    "resnet": Job(
        "resnet", example=(32, 32, 3), widths=(16, 16, 32, 32, 64, 64), batch=64, steps=6
    ),
    "mobilenet": Job(
        "mobilenet", example=(96, 96, 3), widths=(32, 64, 64, 128, 128, 256, 256), batch=32, steps=6
    ),
    "gpt": Job(
        "gpt",
        example=(256,),
        widths=(1024,) * 4,
        batch=4,
        steps=4,
        classes=8192,
        activation="gelu",
        causal=True,
        table=(8192, 256),
    ),
    "long-attention": Job(
        "encoder", example=(2048, 128), widths=(512, 512), batch=2, steps=4, heads=2, causal=True
    ),
    "big-mlp": Job("mlp", example=(2048,), widths=(2048, 2048), batch=512, steps=8, classes=100),
    "tabular": Job(
        "tabular", example=(54,), widths=(256,) * 3, batch=256, steps=100, classes=7, dropout=0.1
    ),
    "bigru": Job(
        "bigru", example=(100,), widths=(128,), batch=32, steps=10, classes=4, table=(20_000, 128)
    ),
}
OTHER_JOBS |= {
    f"{name}-bfloat16": replace(OTHER_JOBS[name], mixed=True) for name in ("gpt", "big-mlp")
}

SIZES = {
    "standard": JOBS | OTHER_JOBS,
    "awkward": {
        name: replace(JOBS[name], batch=19, **changes)
        for name, changes in {
            "small-mlp": {"example": (3,), "widths": (77, 23), "classes": 3},
            "wide-mlp": {"example": (787,), "widths": (77,), "classes": 11},
            "cnn": {"example": (29, 31, 3), "widths": (19, 77), "classes": 11},
            "lstm": {"example": (37, 7), "widths": (77,), "classes": 11},
            "encoder": {"example": (53, 77), "widths": (301, 301), "classes": 11, "heads": 7},
            "recommender": {"example": (3,), "widths": (77,), "table": (50_021, 19), "classes": 3},
        }.items()
    },
    "large": {
        name: replace(JOBS[name], **changes)
        for name, changes in {
            "small-mlp": {"widths": (200, 60), "batch": 66, "epochs": 20},
            "wide-mlp": {"widths": (512,), "batch": 320, "steps": 20},
            "cnn": {"widths": (64, 128), "batch": 168, "steps": 2},
            "lstm": {"example": (50, 16), "widths": (128,), "batch": 80, "steps": 8},
            "encoder": {"example": (64, 256), "widths": (1024, 1024), "batch": 84, "steps": 2},
            "recommender": {"example": (4,), "widths": (128,), "batch": 2560, "steps": 200},
        }.items()
    },
}
