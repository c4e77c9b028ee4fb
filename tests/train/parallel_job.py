"""A training job for the tests of data parallelism, and the script that its processes run."""

import json
import os
import signal
import sys

import numpy as np

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.train.step import stepper
from tests.systems import SIGKILL

ROWS, BATCH, EPOCHS = 37, 12, 3  # The last batch has one row, fewer than there are devices.

_random = np.random.default_rng(0)
X = _random.standard_normal((ROWS, 5), dtype=np.float32)
Y = _random.integers(3, size=ROWS)


class Examples:
    """The data, noting which rows are read."""

    def __init__(self):
        self.read = []

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.read.append(int(row))
        return X[row], Y[row]


def make_loop(seed=0):
    model = (
        nn.Input("x")
        >> nn.Dense(8, activation="tanh")
        >> nn.BatchNorm()
        >> nn.Dropout(0.25)
        >> nn.Dense(3, activation="softmax")
    )
    return (
        train.trainer(model, "categorical_cross_entropy", optim.sgd(0.1, momentum=0.9), seed)
        .metric("accuracy")
        .validate(data.batches((X[:7], Y[:7]), 7))
    )


def make_batches(source=(X, Y)):
    return data.batches(source, BATCH, shuffle=True)


def outcome(state):
    """The weights, buffers and history as one list of numbers."""
    weights = [np.asarray(leaf).ravel() for leaf in rv.tree.leaves(state.weights)]
    return np.concatenate([*weights, rv.tree.leaves(state.history)]).tolist()


def main(port, process, folder, victim):
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    loop = make_loop().data_parallel()
    report = {}
    if victim == "nobody":
        examples = Examples()
        report["unbroken"] = outcome(
            loop.run(make_batches(examples), epochs=EPOCHS, progress=False)
        )
        report["read"] = examples.read
        whole = list(make_batches())
        report["from a list"] = outcome(loop.run(whole, progress=False))
        half = X[process::2], Y[process::2]
        mistakes = {
            "loop or data": lambda: loop.run(make_batches(half)),
            "first batch": lambda: loop.run(iter(make_batches(half))),
            "metrics": lambda: loop.metric("accuracy", f"own {process}").run(whole),
            "epochs or iterations": lambda: loop.run(whole, epochs=1 + process),
            "handlers' changes": lambda: loop.on(
                "epoch_started", lambda s: None if process else s.replace(learning_rate=0.5)
            ).run(whole, progress=False),
        }
        for name, run in mistakes.items():
            try:
                run()
            except rv.Error as error:
                report[name] = str(error)

        def fail(state):
            if process == 1:
                raise OSError("unreadable")

        failing = loop.on("iteration_completed", fail, once=2).checkpoint(f"{folder}/failed")
        try:
            failing.run(make_batches(Examples()), epochs=EPOCHS, progress=False)
        except Exception as error:
            report["failed"] = str(error)

        # Each process has its own clock, and only the first has the log and the handler.
        stepper.SECONDS_PER_CALL = (0.02, 100)[process]
        counting = train.Loop(lambda n, x, key: (n + rv.sum(x), {}), lambda x, key: 0)
        counting, rows = counting.data_parallel(), data.batches(np.arange(40), 4, shuffle=True)
        watched = counting.on("iteration_completed", lambda state: None, every=37)
        logged = counting.log_csv(f"{folder}/counted.csv")
        report["counted"] = [
            each.run(rows, epochs=30, progress=False).carry.item()
            for each in (counting, logged, counting if process else watched)
        ]

        def preempt(state):
            if process == 1:
                signal.raise_signal(signal.SIGTERM)

        preempted = loop.on("iteration_completed", preempt, once=2).checkpoint(
            f"{folder}/preempted"
        )
        try:
            preempted.run(make_batches(Examples()), epochs=None, progress=False)
        except SystemExit as stop:
            report["preempted"] = stop.code, stop.state.step

    def die(state):
        if victim == str(process):
            os.kill(os.getpid(), SIGKILL)

    loop = loop.checkpoint(f"{folder}/checkpoints", every=1).log_csv(f"{folder}/log-{process}.csv")
    loop = loop.on("iteration_started", die, once=7).on(
        "iteration_completed", lambda state: report.setdefault("steps", []).append(state.step)
    )
    report["resumed"] = outcome(loop.run(make_batches(Examples()), epochs=EPOCHS, resume=True))
    with open(f"{folder}/report-{process}.json", "w") as file:
        json.dump(report, file)
    if process == 0:  # The other's program ends here.
        try:
            loop.run(make_batches())
        except rv.Error as error:
            print(error)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
