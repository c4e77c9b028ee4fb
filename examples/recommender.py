"""Recommend names to Python's modules: those that call `.acquire` may want `.release`.

The data is the source of the Python that runs this, by the Python Software Foundation and its
contributors. Each module is a customer, and each name that it calls after a dot a purchase.
"""

import re
import sysconfig
from collections import Counter
from pathlib import Path

import cyclopts
import numpy as np

import ranvier as rv
from ranvier import data, nn, optim, train

NEGATIVES = 15  # Random names that each real pair must beat.


class Affinity(nn.Layer):
    """How well each module suits each of its candidate names. Three tables are looked up."""

    modules: int
    names: int
    width: int

    def apply(self, scope, module, candidates):
        small = nn.initializers.normal(0.05)
        taste = scope.param("taste", (self.modules, self.width), small)[module]
        traits = scope.param("traits", (self.names, self.width), small)[candidates]
        appeal = scope.param("appeal", (self.names,), "zeros")[candidates]
        return rv.einsum("bw,bcw->bc", taste, traits) + appeal


def read_purchases():
    """The modules, the names that at least three of them use, and the (module, name) pairs."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
    used = {
        path.relative_to(root).as_posix(): set(re.findall(rb"\.([a-z_]\w+)\(", path.read_bytes()))
        for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")])
        if path.parent.name not in skipped
    }
    counts = Counter(name for names in used.values() for name in names)
    ids = {name: i for i, name in enumerate(sorted(n for n in counts if counts[n] >= 3))}
    pairs = sorted((i, ids[n]) for i, names in enumerate(used.values()) for n in names & ids.keys())
    return list(used), [name.decode() for name in ids], np.array(pairs)


def main(epochs: int = 10, module: str = "queue.py") -> None:
    """Train on nine tenths of the pairs, and see how many of the rest are in a module's top ten.

    Parameters
    ----------
    epochs
        Passes over the pairs.
    module
        The file of the standard library whose recommendations are printed.
    """
    modules, names, pairs = read_purchases()
    rng = np.random.default_rng(0)
    held_out, known = np.split(rng.permutation(pairs), [len(pairs) // 10])

    @rv.jit
    def with_negatives(batch, key):
        others = rv.random.randint(key, (len(batch), NEGATIVES), 0, len(names))
        candidates = rv.concat([batch[:, 1:], others], axis=1)
        return {"module": batch[:, 0], "candidates": candidates}, np.zeros(len(batch), int)

    inputs = nn.Input("module"), nn.Input("candidates")
    model = Affinity(len(modules), len(names), 32, name="affinity")(*inputs) >> nn.Activation(
        "softmax"
    )
    # Each step moves only the rows that its batch used, and their moments.
    loop = train.trainer(
        model, "categorical_cross_entropy", optim.lazy(optim.adamw(0.01, weight_decay=0.5))
    )
    state = loop.run(data.batches(known, 32, shuffle=True).map(with_negatives), epochs=epochs)

    tables = state.weights.params["affinity"]
    popularity = rv.segment_sum(rv.ones(len(known)), known[:, 1], len(names))
    for label, scores in {
        "popularity": rv.broadcast_to(popularity, (len(modules), len(names))),
        "the model": tables["taste"] @ tables["traits"].T + tables["appeal"],
    }.items():
        best = rv.top_k(scores.at[known[:, 0], known[:, 1]].set(-rv.inf), 10).indices
        hits = rv.any(best[held_out[:, 0]] == held_out[:, 1:], axis=1)
        print(f"Held-out hit rate of {label}: {float(rv.mean(hits)):.3f}")
    print(f"For {module}:", *[names[i] for i in best[modules.index(module)].tolist()])


if __name__ == "__main__":
    cyclopts.run(main)
