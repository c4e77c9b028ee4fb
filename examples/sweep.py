"""Try 10 learning rates with 10 seeds each. Only the first of the 100 runs compiles anything.

Rates, seeds and weights are arguments of the compiled code, so a plain Python loop is all it takes.

The data ships with scikit-learn: the chemistry of 178 wines, by M. Forina and others (UCI Machine
Learning Repository, 1991).
"""

import cyclopts
import numpy as np
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

import ranvier as rv
from ranvier import data, nn, optim, train

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0)
SEEDS = range(10)

model = nn.Input("wine") >> nn.Dense(16, activation="relu") >> nn.Dense(3, activation="softmax")


def programs() -> int:
    """How many programs this process has compiled, or read from the cache on disk."""
    stats = rv.compile_stats()
    return stats.compiles + stats.disk_hits


def main(epochs: int = 20) -> None:
    """Print the validation loss of each rate, as its mean and spread over the seeds."""
    x, y = load_wine(return_X_y=True)
    x_train, x_valid, y_train, y_valid = train_test_split(x, y, stratify=y, random_state=0)
    mean, deviation = x_train.mean(axis=0), x_train.std(axis=0)
    training = ((x_train - mean) / deviation, y_train)
    validation = data.batches(((x_valid - mean) / deviation, y_valid), 64)

    losses, counts = {rate: [] for rate in RATES}, [programs()]
    for rate in RATES:
        for seed in SEEDS:
            loop = train.trainer(model, "categorical_cross_entropy", optim.adam(rate), seed)
            batches = data.batches(training, 16, shuffle=True, seed=seed)
            state = loop.validate(validation).run(batches, epochs=epochs, progress=False)
            losses[rate].append(state.metrics["validation_loss"])
            counts.append(programs())
        print(f"rate {rate:<6}  loss {np.mean(losses[rate]):.3f} +- {np.std(losses[rate]):.3f}")

    print(f"Best rate: {min(RATES, key=lambda rate: np.mean(losses[rate]))}")
    print(f"Programs for the first run: {counts[1] - counts[0]}")
    print(f"Programs for the other {len(counts) - 2}: {counts[-1] - counts[1]}")


if __name__ == "__main__":
    cyclopts.run(main)
