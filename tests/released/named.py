"""A run on a frame, as each format version stored it. Never change it, or write its files again.

`python -m tests.released.named FOLDER` writes them with the Ranvier that runs it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import ranvier as rv
from ranvier import data, nn, optim, train

FRAME = pd.DataFrame({"age": np.arange(8) * 5 % 7, "pay": np.arange(8) / 4, "own": [1, 0] * 4})
TARGETS = pd.DataFrame({"low": np.arange(8.0) % 3, "high": np.arange(8.0)})


def model():
    return nn.Input("x") >> nn.Normalize.from_data(FRAME) >> nn.Dense(2)


def run(folder, frame=FRAME, **options):
    """Two epochs, of which a checkpoint holds the first."""
    batches = data.batches((frame, TARGETS), 4, shuffle=True)
    loop = train.trainer(model(), "mean_squared_error", optim.sgd(0.1)).validate(batches)
    return loop.checkpoint(folder).run(batches, progress=False, **{"epochs": 2, **options})


def write(folder):
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        weights = run(scratch, epochs=1).weights
        (checkpoint,) = Path(scratch).glob("*.safetensors")
        (folder / checkpoint.name).write_bytes(checkpoint.read_bytes())
    nn.save(folder / "model.safetensors", model(), weights)
    rv.save(folder / "weights.safetensors", [weights, model().predict(weights, FRAME)])


if __name__ == "__main__":
    with rv.use_backend("numpy"):
        write(Path(sys.argv[1]))
