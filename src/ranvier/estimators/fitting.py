"""An estimator's run of the ordinary loop."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier import nn, optim, train
from ranvier.core import tree
from ranvier.core.errors import ArgumentError
from ranvier.core.tree import Tree
from ranvier.data import shuffling
from ranvier.data.draws import Draws, draws

# The loop's epochs are made of several of a small table's, to have about this many steps.
_LEAST_STEPS = 100


class Examples(NamedTuple):
    """Encoded rows, their targets, and their weights, which are all above 0."""

    x: NDArray[np.float32]
    y: NDArray[Any]
    sample_weights: NDArray[np.float64]

    def take(self, rows: NDArray[Any]) -> "Examples":
        """Some of them."""
        return Examples(*(part[rows] for part in self))


class Settings(NamedTuple):
    """An estimator's checked options for training."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    #: The share of the rows to stop early by. With 0, every epoch is run.
    held_out: float
    patience: int
    seed: int
    verbose: bool


def fit(
    model: nn.Model, weights: nn.Weights, loss: Any, examples: Examples, settings: Settings
) -> tuple[nn.Weights, list[dict[str, float]]]:
    """The trained weights, and the figures along the way, each with its "epoch"."""
    size, epochs, validation = settings.batch_size, settings.epochs, None
    if settings.held_out:
        examples, validation = _split(examples, settings)
    steps = epochs * -(-len(examples.x) // size)
    rounds = epochs if validation else min(max(steps // _LEAST_STEPS, 1), epochs)
    # Drawing rows by weight is unbiased. A batch's weighted mean would mute a rare heavy row.
    x, y, sample_weights = examples
    batches = draws((x, y), sample_weights, size, -(-steps // rounds), settings.seed)
    rate = optim.cosine_decay_schedule(settings.learning_rate, rounds * len(batches))
    # An L2 penalty. AdamW's decay, if as strong, would bound each weight and starve a narrow body.
    penalty = optim.add_decayed_weights(settings.weight_decay, _kernels)
    optimizer = optim.chain(penalty, optim.adam(rate))
    loop = train.trainer(model, loss, optimizer, settings.seed)
    if validation:
        loop = (
            loop.validate(_each_once(validation, size))
            .reduce_lr_on_plateau("validation_loss", 0.3, max(settings.patience // 3, 1))
            .early_stop("validation_loss", settings.patience, restore_best=True)
        )
    state = loop.run(batches, weights, epochs=rounds, progress=settings.verbose)
    history = [
        {**figures, "epoch": done * epochs // rounds}
        for done, figures in enumerate(state.history, 1)
    ]
    return state.weights, history


def _kernels(params: Tree) -> Tree:
    """Which parameters are penalised: not biases, nor the scales of norms."""
    return tree.map(lambda param: param.ndim > 1, params)


def _split(examples: Examples, settings: Settings) -> tuple[Examples, Examples]:
    """The examples to train on and those to hold out, which are spread evenly over the targets."""
    rows, targets = len(examples.x), examples.y.reshape(len(examples.x), -1)[:, 0]
    order = shuffling.permutation(rows, settings.seed, -1)
    order = order[np.argsort(targets[order], kind="stable")]
    if targets.dtype.kind == "i":  # Training keeps a row of each class.
        order = order[np.diff(targets[order], prepend=-1) == 0]
    count = min(max(round(rows * settings.held_out), 1), len(order), rows - 1)
    if not count:
        raise ArgumentError(f"With n_samples = {rows}, none can be held out for early_stopping.")
    is_held = np.zeros(rows, bool)
    is_held[order[(2 * np.arange(count) + 1) * len(order) // (2 * count)]] = True
    return examples.take(~is_held), examples.take(is_held)


def _each_once(examples: Examples, size: int) -> Draws:
    """Full batches that have each example once with its weight, and then copies with none."""
    rows = len(examples.x)
    steps = -(-rows // size)
    x, y, weights = examples.take(np.arange(steps * size) % rows)
    weights[rows:] = 0
    return draws((x, y, weights.astype(np.float32)), np.ones(len(x)), size, steps, seed=0)
