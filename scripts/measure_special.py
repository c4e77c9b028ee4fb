"""Print the table of special functions in docs/accuracy.md: their worst errors when compiled.

python -m scripts.measure_special
"""

import mpmath as mp
import numpy as np

import ranvier as rv

COUNT = 3000
RNG = np.random.default_rng(0)


def around(*centres):
    return np.concatenate([c + RNG.normal(size=COUNT // 4) * sizes(-12, -1)[::4] for c in centres])


def sizes(least, most):
    return 10 ** RNG.uniform(least, most, COUNT)


POSITIVE = np.concatenate([sizes(-30, 30), RNG.uniform(0, 12, COUNT), around(1, 1.46163214497, 2)])
NEGATIVE = -np.concatenate([sizes(-30, 4), RNG.uniform(0, 12, COUNT)])
SHARES = np.concatenate([sizes(-30, 0), RNG.uniform(0, 1, COUNT), around(0.5), 1 - sizes(-7, 0)])

# A name, the exact function, its arguments, and the least size that errors are relative to.
ROWS = [
    ("`lgamma`, above 0", rv.lgamma, mp.loggamma, [POSITIVE], 0),
    ("`lgamma`, below 0", rv.lgamma, lambda x: mp.loggamma(x).real, [NEGATIVE], 1),
    ("`digamma`, above 0", rv.digamma, mp.digamma, [POSITIVE], 0),
    ("`digamma`, below 0", rv.digamma, mp.digamma, [NEGATIVE], 1),
    ("`logit`", rv.logit, lambda x: mp.log(x / (1 - x)), [SHARES], 0),
    ("`xlogy`", rv.xlogy, lambda x, y: x * mp.log(y), [sizes(-9, 9), sizes(-9, 9)], 0),
]


def worst(function, exact, arguments, least, dtype):
    arguments = [x.astype(dtype) for x in arguments]
    results = np.asarray(rv.jit(function, backend="native")(*arguments))
    errors = []
    for result, *point in zip(results, *arguments, strict=True):
        if np.isfinite(result):  # Rounding puts some arguments on poles.
            wanted = exact(*[mp.mpf(float(x)) for x in point])
            unit = float(np.spacing(dtype(max(abs(wanted), least))))
            errors.append(float(abs(float(result) - wanted) / unit))
    return max(errors)


def main():
    mp.mp.prec = 120
    print("| Function | float32 | float64 |\n|---|---|---|")
    for name, *row in ROWS:
        narrow, wide = (worst(*row, dtype) for dtype in (np.float32, np.float64))
        print(f"| {name} | {narrow:.2f} | {wide:.2f} |", flush=True)


if __name__ == "__main__":
    main()
