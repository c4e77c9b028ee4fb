"""Loops and data that the training tests share."""

import hashlib

import numpy as np

import ranvier as rv
from ranvier import data, nn, optim, train


def quietly(loop, batches, weights=None, **options):
    return loop.run(batches, weights, progress=False, **options)


def digest(state):
    """A hash of every bit that a state's future or its report depends on."""
    leaves = [np.asarray(leaf).tobytes() for leaf in rv.tree.leaves(state.carry)]
    record = (leaves, state.step, state.epoch, state.iteration, state.history, state.halted)
    return hashlib.sha256(repr(record).encode()).hexdigest()


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in rv.tree.leaves(tree)]


def examples(rows, seed=0):
    """Features of whole eighths, which no CPU rounds differently, and labels of three classes."""
    x = (np.arange(rows * 4).reshape(rows, 4) * (37 + seed) % 23 - 11) / 8
    return x, (np.arange(rows) * (5 + seed) % 7) % 3


def _count(total, x, key):
    return total + rv.sum(x), {"loss": rv.mean(rv.astype(x, rv.float32))}


# Adds up its batches. One object, so that it is traced once for each type of batch.
COUNTER = train.Loop(_count, lambda x, key: 0)


def scripted(losses):
    """A loop of one step an epoch, whose carry counts epochs and whose validation loss is given."""
    table = np.array([0.0, *losses, *losses[-1:] * 10])

    def step(carry, _batch, _key):
        new = {"weights": carry["weights"] + 1, "optimizer": carry["optimizer"]}
        return new, {"loss": rv.take(table, carry["weights"])}

    def init(_batch, _key):
        return {"weights": 0, "optimizer": optim.sgd(1.0).init(rv.zeros(1))}

    return train.Loop(step, init)


def small_trainer(optimizer=None, seed=0, units=5, loss="categorical_cross_entropy"):
    model = nn.Input("x") >> nn.Dense(units, activation="tanh") >> nn.Dense(3, activation="softmax")
    return train.trainer(model, loss, optimizer or optim.adam(0.05), seed=seed)


def full_trainer(patience=2, first=lambda loop: loop):
    """Everything at once whose state a resume could lose."""
    model = (
        nn.Input("x")
        >> nn.Dense(6)
        >> nn.BatchNorm()
        >> nn.Activation("relu")
        >> nn.Dropout(0.25)
        >> nn.Dense(3, activation="softmax")
    )
    schedule = optim.cosine_decay_schedule(0.2, 2000)
    optimizer = optim.chain(optim.centralize(), optim.adam(schedule))
    return (
        first(train.trainer(model, "categorical_cross_entropy", optimizer, seed=3))
        .metric("accuracy")
        .early_stop("validation_loss", patience=patience, restore_best=True)
        .reduce_lr_on_plateau("validation_loss", factor=0.99, patience=1)
        .validate(data.batches(examples(6, seed=1), 6))
    )


def full_batches():
    """Three batches an epoch, shuffled, the last one short."""
    return data.batches(examples(11), 4, shuffle=True, seed=5)


class Crash(Exception):
    """Ends a run as a kill would: with no checkpoint on the way out."""


def raising(error):
    def handler(_state):
        raise error

    return handler


class Worst(nn.Metric):
    def init(self):
        return 0.0

    def update(self, state, y_true, y_pred):
        return rv.maximum(state, rv.max(abs(y_true - y_pred)))

    def result(self, state):
        return state
