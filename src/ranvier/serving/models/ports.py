"""The named arrays of requests and answers, and how a model describes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

#: By name. Strings are in arrays of objects.
Arrays: TypeAlias = dict[str, NDArray[Any]]

TEXT = np.dtype(object)


class Port(NamedTuple):
    """An input or an output. A size of -1 is any."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def labelled(choices: NDArray[Any], classes: Sequence[str]) -> Arrays:
    """The outputs that name a classifier's `choices`, and each of its scores."""
    names = np.array(classes, TEXT)
    return {"label": names[choices], "classes": names}
