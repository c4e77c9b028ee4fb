"""Print the table of docs/accuracy.md: the worst error of each compiled elementary function.

python -m scripts.measure_accuracy [name ...]
"""

import sys

import numpy as np

import ranvier as rv
from tests.backends.native.compiler.elementary.accuracy import RANGES, arguments, errors

QUICK = ("exp", "sigmoid", "tanh", "log", "log1p", "erf")


def batches(name, dtype):
    count, seeds = (10_000, 200) if dtype == np.float32 else (1000, 10)
    for seed in range(seeds):
        yield arguments(name, dtype, count, seed)
    if dtype == np.float32 and name in QUICK:
        # Their worst cases are too rare to sample, so try every number of an ordinary size.
        low, high = np.array([2**-10, 128], np.float32).view(np.uint32)
        for start in range(low, high, 2**14):
            sizes = np.arange(start, start + 2**14, dtype=np.uint32).view(np.float32)
            yield [np.concatenate([sizes, -sizes])]


def worst(name, dtype):
    function = rv.jit(getattr(rv, name), backend="native")
    return max(errors(name, np.asarray(function(*xs)), *xs).max() for xs in batches(name, dtype))


def main():
    print("| Function | float32 | float64 |\n|---|---|---|")
    for name in sys.argv[1:] or RANGES:
        narrow, wide = worst(name, np.float32), worst(name, np.float64)
        print(f"| `{name}` | {narrow:.2f} | {wide:.2f} |", flush=True)


if __name__ == "__main__":
    main()
