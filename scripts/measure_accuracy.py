"""Print the table of docs/accuracy.md: the worst error of each compiled elementary function.

python -m scripts.measure_accuracy [name ...]
"""

import sys

import numpy as np

import ranvier as rv
from tests.backends.native.elementary.accuracy import RANGES, arguments, errors


def worst(name, dtype, count, batches):
    function = rv.jit(getattr(rv, name), backend="native")
    samples = (arguments(name, dtype, count, seed) for seed in range(batches))
    return max(errors(name, np.asarray(function(*xs)), *xs).max() for xs in samples)


def main():
    print("| Function | float32 | float64 |\n|---|---|---|")
    for name in sys.argv[1:] or RANGES:
        narrow, wide = worst(name, np.float32, 10_000, 200), worst(name, np.float64, 1000, 10)
        print(f"| `{name}` | {narrow:.2f} | {wide:.2f} |", flush=True)


if __name__ == "__main__":
    main()
