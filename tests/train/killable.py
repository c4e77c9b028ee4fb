"""A training script for the kill test: `killable.py FOLDER EPOCHS [ACTION]`.

It says "ready" once its steps are compiled, then a line for each epoch, and last the digest of its
state. ACTION is "write" or "rename" and a count, such as "write:3": the process kills itself there,
inside a save.
"""

import os
import sys
from pathlib import Path

from tests.systems import SIGKILL
from tests.train.loops import digest, full_batches, full_trainer, quietly


def kill_inside_a_save(action):
    where, count = action.split(":")
    name = {"write": "fsync", "rename": "replace"}[where]
    original, left = getattr(os, name), [int(count)]

    def deadly(*arguments):
        left[0] -= 1
        if left[0] == 0 and where == "write":
            os.kill(os.getpid(), SIGKILL)
        original(*arguments)
        if left[0] == 0:
            os.kill(os.getpid(), SIGKILL)

    setattr(os, name, deadly)


def logged_loop(folder):
    loop = full_trainer(patience=100_000).log_csv(folder / "log.csv")
    return loop.checkpoint(folder, every=2, keep=1, best="validation_loss")


def talking_loop(folder):
    """The script's own loop. Its checkpoints list the handler, so their bytes depend on it."""
    return logged_loop(folder).on("epoch_completed", lambda _: print(flush=True))


if __name__ == "__main__":
    import filelock  # noqa: F401 - Imported before "ready", so that kills land in the run proper.

    quietly(full_trainer(), full_batches())
    if len(sys.argv) > 3:
        kill_inside_a_save(sys.argv[3])
    print("ready", flush=True)
    loop = talking_loop(Path(sys.argv[1]))
    print(digest(quietly(loop, full_batches(), epochs=int(sys.argv[2]), resume=True)))
