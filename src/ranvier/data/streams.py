"""Every kind of source that a loop takes, opened an epoch at a time."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from ranvier.core import intake
from ranvier.core.arguments import require_function, whole_number
from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.data.background import read_ahead
from ranvier.data.batching import Batches


def is_one_shot(source: object) -> bool:
    """Whether `source` is an iterator, so that each epoch goes on where the last one stopped."""
    return isinstance(source, Iterator)


def open_epoch(source: Any, epoch: int, start: int = 0) -> Generator[Any, None, None]:
    """The batches of one epoch from number `start` on, as a loop reads them.

    The source is what `batches` gives, an iterable of batches, or a function from the epoch to one.
    The first jumps to `start`, and the others skip ahead. An empty epoch is an error. Closing the
    result leaves a one-shot iterator open.

    >>> list(open_epoch(lambda epoch: [10 * epoch, 10 * epoch + 1], epoch=3, start=1))
    [31]
    """
    if isinstance(source, Batches):
        return source.epoch(epoch, start)
    stream = call_source(source, epoch) if is_function(source) else source
    if isinstance(stream, Batches):
        return stream.epoch(epoch, start)
    _check_iterable(stream)
    return _skipping(stream, epoch, start, from_function=stream is not source)


def prefetch(source: Any, depth: int = 2) -> Any:
    """`source`, with up to `depth` batches read ahead in a thread. Errors arrive in their turn.

    It takes any source that a loop does and gives one of the same kind. Each batch is copied, so
    the source may refill one buffer.

    >>> list(data.prefetch(range(3)))
    [0, 1, 2]
    """
    depth = whole_number("depth", depth, 1)
    if isinstance(source, Batches):
        return source.prefetch(depth)
    if is_function(source):
        return lambda epoch: prefetch(call_source(source, epoch), depth)
    _check_iterable(source)
    return read_ahead(source, depth) if is_one_shot(source) else Prefetched(source, depth)


class Prefetched:
    def __init__(self, source: Iterable[Any], depth: int) -> None:
        self._source = source
        self._depth = depth

    def __iter__(self) -> Iterator[Any]:
        return read_ahead(self._source, self._depth)


def is_function(source: object) -> bool:
    """Whether `source` is a function from the epoch to its batches."""
    return callable(source) and not isinstance(source, Iterable)


def call_source(function: Any, epoch: int) -> Any:
    """The batches that such a function gives for `epoch`."""
    try:
        return function(epoch)
    except TypeError:  # Reading a signature is slow, so it waits for a failure.
        require_function("A callable source", function, "epoch")
        raise


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or intake.is_frame(value)


def _check_iterable(source: object) -> None:
    parts = source if isinstance(source, tuple) else (source,)
    is_dataset = hasattr(source, "__getitem__") and not isinstance(source, Iterable)
    if is_dataset or isinstance(source, Mapping) or any(map(_is_array, parts)):
        raise DTypeError(
            f"Expected batches, but this {type(source).__name__} holds single examples. "
            "Cut it into batches: data.batches((x, y), 32), or data.batches(dataset, 32)."
        )
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise DTypeError(
            f"Expected batches, not a {type(source).__name__}. Pass data.batches(...), an iterable "
            "of batches, or a function from the epoch to one."
        )


def _skipping(
    stream: Iterable[Any], epoch: int, start: int, from_function: bool
) -> Generator[Any, None, None]:
    count = 0
    for count, batch in enumerate(stream, 1):
        if count > start:
            yield batch
    if count < start:
        raise ArgumentError(
            f"Cannot go on from batch {start}: epoch {epoch} of this source has only {count}. "
            "It must give the batches that it gave before the run stopped."
        )
    if count:
        return
    if is_one_shot(stream) and not from_function:
        raise ArgumentError(
            f"Epoch {epoch} is empty: the source is a one-shot iterator, such as a generator, and "
            "it is spent. Pass a list, data.batches(...), or a function from the epoch to a new "
            "iterator."
        )
    raise ArgumentError(
        f"Epoch {epoch} is empty: the source gave no batches. If it reads from an iterator or a "
        "file, it must open that anew for each epoch."
    )
