"""What scikit-learn's callers pass as `X`, `y` and `sample_weight`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array

from ranvier.core import intake
from ranvier.core.errors import ArgumentError, DTypeError, Error, ShapeError
from ranvier.train.step.objective import check_sample_weights

_MOST_SPARSE_CELLS = 2**27


@contextlib.contextmanager
def as_our_errors() -> Iterator[None]:
    """Keep the words of scikit-learn's complaints, which its users know, in an `rv.Error`."""
    try:
        yield
    except Error:
        raise
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    except TypeError as error:
        raise DTypeError(str(error)) from None


def as_table(x: Any) -> Any:
    """`x` itself if its columns have names, and otherwise as a matrix of any dtype."""
    first = x[0] if type(x) is list and x else None
    is_frame = intake.is_lazy(x) or intake.columns_of(x) is not None
    if hasattr(x, "toarray"):
        if np.prod(x.shape, dtype=float) > _MOST_SPARSE_CELLS:
            raise ArgumentError(
                f"X is sparse, of shape {x.shape}, and would be made dense, which is done for at "
                f"most {_MOST_SPARSE_CELLS:,} cells. Pass the raw categories and text, which are "
                "embedded, or reduce the columns first, as with TruncatedSVD."
            )
        x = x.toarray()
    elif isinstance(x if first is None else first, Mapping) or is_frame:
        return x
    elif isinstance(first, list | tuple):
        x = np.array(x, object)  # Or one string would make text of every number and None.
    with as_our_errors():
        matrix = check_array(x, dtype=None, ensure_all_finite=False, input_name="X")
    return x if isinstance(x, np.ma.MaskedArray) else matrix


def sample_weights_of(sample_weight: Any, rows: int) -> NDArray[np.float64]:
    """A weight for each of `rows`."""
    if sample_weight is None:
        return np.ones(rows)
    weights = intake.read(sample_weight, "sample_weight").astype(np.float64)
    if weights.shape not in ((), (rows,)):
        raise ShapeError(f"X has {rows:,} rows, but sample_weight has the shape {weights.shape}.")
    check_sample_weights(weights)
    return np.broadcast_to(weights, rows)
