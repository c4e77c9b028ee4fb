"""A run that is killed goes on in another process, which compiles for itself, to the same bits.

On a GPU this fails if XLA chooses kernels by timing them, or adds in the order that threads arrive.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.systems import KILLED, SIGKILL
from tests.train.loops import digest, quietly

ROWS, BATCH, EPOCHS, KILLED_AT = 256, 64, 3, 6

# The shape of one example, and the layers before the last. The embedding's ids repeat in a batch.
MODELS = {
    "dense": ((784,), nn.Dense(128) >> nn.BatchNorm() >> nn.Activation("relu") >> nn.Dropout(0.2)),
    "convolutional": (
        (16, 16, 3),
        nn.Conv(16, 3, activation="relu") >> nn.MaxPool(2) >> nn.Conv(32, 3) >> nn.Flatten(),
    ),
    "recurrent": ((12, 8), nn.LSTM(32)),
    "embedding": ((32,), nn.Embedding(50, 32) >> nn.MultiHeadAttention(2) >> nn.GlobalAvgPool()),
}


def loop_and_batches(name):
    shape, body = MODELS[name]
    chance = np.random.default_rng(0)
    x = chance.integers(50, size=(ROWS, *shape))
    x = x if name == "embedding" else (x / 25 - 1).astype(np.float32)
    model = nn.Input("x") >> body >> nn.Dense(10, activation="softmax")
    loop = train.trainer(model, "categorical_cross_entropy", optim.adam(1e-2))
    return loop, data.batches((x, chance.integers(10, size=ROWS)), BATCH, shuffle=True)


def run_until_killed(folder, names):
    """Start each run from inside the one before, so that one kill lands in all of them."""
    if not names:
        os.kill(os.getpid(), SIGKILL)
    loop, batches = loop_and_batches(names[0])
    loop = loop.checkpoint(folder / names[0], every=KILLED_AT - 1).on(
        "iteration_completed", lambda _: run_until_killed(folder, names[1:]), once=KILLED_AT
    )
    quietly(loop, batches, epochs=EPOCHS)


def test_killed_runs_end_with_the_bits_of_unbroken_ones(tmp_path):
    killed = subprocess.run(
        [sys.executable, "-m", "tests.backends.xla.test_resume", tmp_path],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"RANVIER_BACKEND": "xla", "RANVIER_CACHE_DIR": str(tmp_path / "cache")},
    )
    assert killed.returncode == KILLED
    resumed, unbroken = {}, {}
    with rv.use_backend("xla"):
        for name in MODELS:
            assert train.load_state(tmp_path / name).step == KILLED_AT - 1
            loop, batches = loop_and_batches(name)
            unbroken[name] = digest(quietly(loop, batches, epochs=EPOCHS))
            loop = loop.checkpoint(tmp_path / name)
            resumed[name] = digest(quietly(loop, batches, epochs=EPOCHS, resume=True))
    assert resumed == unbroken


if __name__ == "__main__":
    run_until_killed(Path(sys.argv[1]), list(MODELS))
