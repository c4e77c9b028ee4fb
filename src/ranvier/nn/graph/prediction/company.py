"""Noticing that a row's prediction depends on its company, for code that batches strangers."""

import contextlib
import contextvars
from collections.abc import Generator

#: While someone watches, `predict` adds to this list whether its model keeps rows apart.
VERDICTS = contextvars.ContextVar[list[bool] | None]("verdicts", default=None)


@contextlib.contextmanager
def watching() -> Generator[list[bool], None, None]:
    """Gives a list that gains a verdict for each `predict` in the block."""
    verdicts: list[bool] = []
    token = VERDICTS.set(verdicts)
    try:
        yield verdicts
    finally:
        VERDICTS.reset(token)
