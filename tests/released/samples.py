"""What the first release stored in `version_1`. Never change what is here, or write that again.

`python -m tests.released.samples FOLDER` writes the same things with the Ranvier that runs it.
`version_2` has three of the checkpoints, in that format.
"""

import functools
import itertools
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.nn import initializers

ROWS = (np.arange(24).reshape(12, 2) * 5 % 7 - 3).astype(np.float32)
LABELS = np.arange(12) * 5 % 3
INPUTS = {
    "image": (np.arange(64, dtype=np.float32).reshape(2, 4, 4, 2) * 7 % 11 - 5) / 4,
    "tokens": np.array([[1, 2, 0], [3, 1, 2]]),
    "table": ROWS[:2],
}


def tensors():
    dtypes = ("bool", "uint8", "int64", "float16", "bfloat16", "float32", "complex64")
    return {name: rv.astype(rv.asarray([[0, 1, 3]]), getattr(rv, name)) for name in dtypes}


def model():
    """Most kinds of layer and initializer."""
    image, tokens, table = map(nn.Input, INPUTS)
    seen = (
        image
        >> nn.Pad(1)
        >> nn.Conv(2, 3, activation="relu", kernel_initializer=initializers.he_normal())
        >> nn.BatchNorm()
        >> nn.Residual(nn.Block([nn.DepthwiseConv(1), nn.GroupNorm(1), nn.SpatialDropout(0.1)]))
        >> nn.MaxPool(2)
        >> nn.ConvTranspose(2, 2, kernel_initializer=initializers.uniform(0.5))
        >> nn.Resize((4, 4))
        >> nn.SeparableConv(2, 1)
        >> nn.AvgPool(2)
        >> nn.InstanceNorm()
        >> nn.AdaptiveMaxPool(1)
        >> nn.Flatten()
    )
    read = (
        tokens
        >> nn.Embedding(4, 2, kernel_initializer=initializers.normal(1.0))
        >> nn.PositionEmbedding(3)
        >> nn.MultiHeadAttention(1, causal=True)
        >> nn.RMSNorm()
        >> nn.Bidirectional(nn.GRU(1, return_sequences=True))
        >> nn.LSTM(2)
    )
    shared = nn.Dense(2, "tanh", kernel_initializer=initializers.orthogonal())
    known = table >> nn.Normalize([0.0, 1.0], [2.0, 4.0]) >> shared >> shared >> nn.Lambda(rv.sin)
    left, right = nn.Concatenate()(seen, read, known) >> nn.Dropout(0.5) >> nn.Split(2)
    mixed = nn.Add()(left, nn.Multiply()(left, right)) >> nn.LayerNorm()
    return nn.outputs(
        {
            "class": mixed >> nn.Dense(3, bias_initializer="ones") >> nn.Activation("softmax"),
            "value": mixed
            >> nn.Bias(bias_initializer=initializers.full(0.5))
            >> nn.Reshape((3, 1)),
        }
    )


def optimizers():
    schedule = optim.warmup_cosine_decay_schedule(0.0, 0.1, 2, 10)
    return [
        optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(schedule)),
        optim.MultiSteps(optim.rmsprop(optim.exponential_decay(0.1, 2, 0.5)), 2),
        optim.sgd(0.1, momentum=0.9),
    ]


def parts():
    """Every public class and function that a pickled model or optimizer may name."""
    layers = [getattr(nn, name) for name in nn.__all__]
    layers = [each for each in layers if isinstance(each, type) and issubclass(each, nn.Layer)]
    modules = nn.activations, initializers, optim
    return layers + [getattr(module, name) for module in modules for name in module.__all__]


def classifier():
    """A trainer with buffers, randomness, moments, a metric and handlers' memory."""
    layers = nn.Input("x") >> nn.Dense(3, "tanh") >> nn.BatchNorm() >> nn.Dropout(0.25)
    layers = layers >> nn.Dense(3, "softmax")
    loop = train.trainer(layers, "categorical_cross_entropy", optim.adam(0.05), seed=1)
    loop = loop.metric("accuracy").validate([(ROWS[:4], LABELS[:4])])
    return loop.early_stop("validation_loss", 5, restore_best=True)


def line():
    """A trainer in whose first steps nothing rounds, so that every release gives the same bits."""
    layers = nn.Input("x") >> nn.Dense(1, kernel_initializer="zeros")
    return train.trainer(layers, "mean_squared_error", optim.sgd(1 / 8), dtype=rv.float64)


def _fold(total, batch, key):
    x, y = batch
    drawn = rv.random.randint(key, (), 0, 100)
    return total * 3 + rv.astype(rv.sum(x * rv.reshape(y, (-1, 1))), rv.int64) + drawn, {}


def folding():
    """A custom loop on whole numbers, whose carry depends on each batch, its place and its key."""
    return train.Loop(_fold, lambda batch, key: 0, seed=2)


class Dataset:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index], LABELS[index]


def _listed(shift=0):
    return [(ROWS[start::3] + shift, LABELS[start::3]) for start in range(3)]


def _shuffled(source):
    return data.batches(source, 4, shuffle=True, seed=3)


def _shifted(batch, key):
    return batch[0] + rv.astype(rv.random.randint(key, (), 0, 3), rv.float32), batch[1]


#: By name: a loop, its source, and the other arguments of its run.
RUNS = {
    "classifier-arrays": (classifier, lambda: _shuffled((ROWS, LABELS)), {}),
    "line-list": (line, _listed, {}),
    "folding-dataset": (folding, lambda: _shuffled(Dataset()).map(_shifted), {}),
    "folding-function": (folding, lambda: _listed, {}),
    "folding-generator": (folding, lambda: itertools.cycle(_listed()), {"iterations": 2}),
}


def run(name, change=lambda loop: loop, **options):
    loop, source, more = RUNS[name]
    return change(loop()).run(source(), epochs=3, progress=False, **more, **options)


def _interrupt(state):
    if (state.epoch, state.iteration) == (1, 1):
        raise KeyboardInterrupt


def _stopping(loop, folder):
    return loop.checkpoint(folder, keep=1).on("iteration_completed", _interrupt)


def write(folder):
    """Pickles, and a checkpoint of each run from the middle of its second epoch."""
    folder.mkdir()
    states = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as saved:
            try:
                run(name, functools.partial(_stopping, folder=saved))
            except KeyboardInterrupt as stop:
                states[name] = stop.state
            (path,) = Path(saved).glob("*.safetensors")
            (folder / name).mkdir()
            (folder / name / path.name).write_bytes(path.read_bytes())
    weights = model().init(INPUTS, seed=4).freeze("embedding_0")
    things = {
        "tensors": tensors(),
        "model": model(),
        "weights": weights,
        "optimizers": optimizers(),
        "parts": parts(),
        "state": states["classifier-arrays"],
    }
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
    results = {name: rv.tree.leaves(run(name).carry) for name in RUNS}
    results["classifier-arrays"] = run("classifier-arrays").weights.params
    rv.save(folder / "results.safetensors", results | {"model": model().predict(weights, INPUTS)})


if __name__ == "__main__":
    write(Path(sys.argv[1]))
