"""The functions that NumPy lacks, against SciPy and mpmath."""

import numpy as np
import pytest

import ranvier as rv
from tests.backends.native.compiler.elementary.accuracy import arguments, errors


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sigmoid", "erf", "erfc", "erfinv"])
def test_error_over_the_whole_range(name, dtype):
    edges = np.array([0.0, -0.0, 1, -1, 2, np.inf, -np.inf, np.nan], dtype)
    x = np.concatenate([*arguments(name, dtype, 100), edges])
    with rv.use_backend("numpy"):
        results = np.asarray(getattr(rv, name)(x))
    assert errors(name, results, x).max() <= 6
