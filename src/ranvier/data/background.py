"""Reading ahead in a thread."""

import contextvars
import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

import numpy as np

from ranvier.core import intake, stack, tree

_Item = TypeVar("_Item")
_END = object()


def read_ahead(items: Iterable[_Item], depth: int) -> Generator[_Item, None, None]:
    """Yield copies of `items`, while a thread keeps up to `depth` of the next ones ready.

    An error arrives in its turn, after the items before it. The thread starts with the first item
    asked for, and ends once this generator is closed or dropped.
    """
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
    closed = threading.Event()

    def produce() -> None:
        try:
            iterator = iter(items)
            while permits.get() and not closed.is_set():
                item = next(iterator, _END)
                ready.put((tree.map(_copied, item), None))
                if item is _END:
                    return
        except BaseException as error:
            ready.put((None, error))

    for _ in range(depth):
        permits.put(True)
    # The copied context carries `use_backend` into the thread. A daemon, because a source that
    # blocks for ever must not keep the process alive.
    context = contextvars.copy_context()
    stack.start(threading.Thread(target=context.run, args=[produce], name="prefetch", daemon=True))
    try:
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            permits.put(True)
            yield item
    finally:
        closed.set()
        permits.put(False)


def _copied(leaf: Any) -> Any:
    """A source may refill an array or a frame for its next item before this one has been used."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if intake.is_frame(leaf):
        return intake.snapshot(leaf)
    is_pytorchs = hasattr(leaf, "__dlpack__") and hasattr(leaf, "clone")
    return leaf.clone() if is_pytorchs else leaf
