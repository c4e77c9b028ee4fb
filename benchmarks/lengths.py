"""An LSTM over sequences of 30 lengths, for two epochs.

`first_run` starts from an empty cache, and `run` is the same again. Both make their batches.
"""

from collections.abc import Callable

import numpy as np

from benchmarks.worker import Figures, best_seconds, peak_memory, seconds

EXAMPLES, FEATURES, UNITS, CLASSES, BATCH, EPOCHS = 2000, 16, 64, 4, 32, 2
LENGTHS = range(10, 100, 3)


def measure(contender: str, budget: float) -> Figures:
    """The figures of "ranvier-native" or "torch-eager"."""
    random = np.random.default_rng(0)
    lengths = random.choice(LENGTHS, EXAMPLES)
    sequences = [random.standard_normal((length, FEATURES), np.float32) for length in lengths]
    labels = random.integers(0, CLASSES, EXAMPLES)
    is_ours = contender == "ranvier-native"
    run = (_with_ranvier if is_ours else _with_torch)(sequences, labels)
    figures = {"first_run_s": seconds(run), "run_s": best_seconds(run, budget)}
    if is_ours:
        from ranvier import compile_stats

        figures["compiles"] = compile_stats().compiles
    return figures | {"peak_bytes": peak_memory()}


def _with_ranvier(sequences: list[np.ndarray], labels: np.ndarray) -> Callable[[], object]:
    from ranvier import data, nn, optim, train

    model = nn.Input("x") >> nn.LSTM(UNITS) >> nn.Dense(CLASSES, "softmax")
    loop = train.trainer(model, "categorical_cross_entropy", optim.adam(1e-3))

    def run() -> float:
        batches = data.batches((sequences, labels), BATCH, shuffle=True)
        return loop.run(batches, epochs=EPOCHS, progress=False).metrics["loss"]

    return run


def _with_torch(sequences: list[np.ndarray], labels: np.ndarray) -> Callable[[], object]:
    """Sorted by length, and padded to the longest of each batch."""
    import torch

    lstm = torch.nn.LSTM(FEATURES, UNITS, batch_first=True)
    head = torch.nn.Linear(UNITS, CLASSES)
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], 1e-3, fused=True)

    def run() -> float:
        tensors, targets = list(map(torch.from_numpy, sequences)), torch.from_numpy(labels)
        lengths = torch.tensor(list(map(len, sequences)))
        for _ in range(EPOCHS):
            batches = torch.argsort(lengths + torch.rand(EXAMPLES)).split(BATCH)
            for rows in (batches[number] for number in torch.randperm(len(batches))):
                x = torch.nn.utils.rnn.pad_sequence([tensors[i] for i in rows.tolist()], True)
                last = lstm(x)[0][torch.arange(len(rows)), lengths[rows] - 1]
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(head(last), targets[rows])
                loss.backward()
                optimizer.step()
        return loss.item()

    return run
