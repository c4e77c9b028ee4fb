"""Short runs of the five benchmark jobs, and the hash of the weights that each must end with.

`python -m tests.digests` checks them on this machine, with nothing but Ranvier installed. A digest
may change only with a deliberate change to the arithmetic of a layer, loss, optimizer or primitive.
"""

import hashlib
import sys

import numpy as np

import ranvier as rv
from benchmarks.jobs import JOBS
from benchmarks.models import build_trainer

DIGESTS = {
    "small-mlp": "abd7a4eea80fb99c1e64eb02",
    "wide-mlp": "4396fd90085554c0569004e7",
    "cnn": "6bbfde1321c62ba0b945b0d2",
    "lstm": "70652d708097f06e4101a4c9",
    "encoder": "f1fc6ae97e5634eeeda7c2f7",
}


def digest(name):
    """Train for two shuffled steps, and hash the weights and the loss."""
    job = JOBS[name]
    rows = 2 * job.batch
    x = rv.random.normal(rv.random.key(1), (rows, *job.example))
    y = rv.random.randint(rv.random.key(2), (rows,), 0, job.classes)
    batches = rv.data.batches((x, y), job.batch, shuffle=True)
    with rv.use_backend("native"):
        state = build_trainer(job).run(batches, progress=False)
    values = [*rv.tree.leaves(state.weights), state.history[-1]["loss"]]
    return hashlib.sha256(b"".join(np.asarray(v).tobytes() for v in values)).hexdigest()[:24]


if __name__ == "__main__":
    wrong = 0
    for name in sys.argv[1:] or DIGESTS:
        found = digest(name)
        wrong += found != DIGESTS[name]
        print(name, found, "as recorded" if found == DIGESTS[name] else "DIFFERS", flush=True)
    sys.exit(bool(wrong))
