"""Gathering the examples of many callers into batches."""

from __future__ import annotations

import asyncio
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from concurrent.futures import Future
from typing import Any, Self

from ranvier.core.arguments import finite, require_function, whole_number
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.nn.graph.prediction import company
from ranvier.serving.worker import Worker


@dataclasses.dataclass(eq=False)
class _Request:
    example: Any
    arrival: float = dataclasses.field(default_factory=time.perf_counter)
    future: Future[Any] = dataclasses.field(default_factory=Future)


class Serving(Worker[_Request]):
    """Gathers examples from threads and asyncio into batches for `fn`.

    `fn` maps a list of at most `batch_size` examples to as many results, and never runs twice at
    once. A batch starts when it is full, or `batch_timeout` seconds after its first example came.
    While `max_queue` examples wait, another raises `BusyError`. If `fn` raises, it is called again
    on each half of the batch, so that only the examples that fail alone get an error. If it calls
    `predict` on a model whose rows mix, it gets one example at a time from then on.

    >>> model = nn.Input("x") >> nn.Dense(2)
    >>> weights = model.init(np.zeros((1, 3)))
    >>> with rv.serving.Serving(lambda rows: model.predict(weights, np.stack(rows))) as serving:
    ...     serving(np.ones(3)).shape
    (2,)
    """

    def __init__(
        self,
        fn: Callable[[list[Any]], Iterable[Any]],
        batch_size: int = 32,
        batch_timeout: float = 0.002,
        max_queue: int = 1024,
    ) -> None:
        require_function("fn", fn, "examples")
        super().__init__(whole_number("max_queue", max_queue, least=1))
        self._fn = fn
        self._batch_size = min(whole_number("batch_size", batch_size, least=1), self._max_queue)
        self._timeout = finite("batch_timeout", batch_timeout, 0, threading.TIMEOUT_MAX)

    def __call__(self, example: Any) -> Any:
        """The result for one example, once its batch has run."""
        if threading.current_thread() is self._thread:
            raise ArgumentError("fn called its own Serving, which would wait for ever. Use submit.")
        future = self.submit(example)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, nobody wants it.

    def submit(self, example: Any) -> Future[Any]:
        """Queue one example. Its future can be cancelled until its batch starts."""
        request = _Request(example)
        self._accept([request])
        # The future must not keep the example alive, so it finds its request by a weak link.
        link = weakref.ref(request)

        def ended(future: Future[Any]) -> None:
            if future.cancelled() and (own := link()) is not None and self._withdraw(own):
                future.set_running_or_notify_cancel()  # This wakes `futures.wait`.

        request.future.add_done_callback(ended)
        return request.future

    async def call(self, example: Any) -> Any:
        """The result for one example, without blocking the loop. Cancelling it frees its place."""
        return await asyncio.wrap_future(self.submit(example))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _work(self) -> None:
        with self._changed:
            taken = self._take(self._gather() if self._waiting else 0)
        batch = [each for each in taken if each.future.set_running_or_notify_cancel()]
        self._count("cancelled", len(taken) - len(batch))
        if batch:
            self._answer(batch)

    def _gather(self) -> int:
        """Wait for company, and tell how many of the first requests make the batch."""
        self._changed.wait_for(
            lambda: len(self._waiting) >= self._batch_size or self._is_closed,
            next(iter(self._waiting)).arrival + self._timeout - time.perf_counter(),
        )
        return self._batch_size

    def _answer(self, batch: list[_Request]) -> None:
        if len(batch) > self._batch_size:
            for request in batch:
                self._answer([request])
            return
        self._count("batches")
        try:
            results = self._results([each.example for each in batch])
        except BaseException as error:  # Even SystemExit: a thread that died would answer nobody.
            if len(batch) == 1:
                self._count("failed")
                batch[0].future.set_exception(_deliverable(error))
                return
        else:
            self._count("answered", len(batch))
            for request, result in zip(batch, results, strict=True):
                request.future.set_result(result)
            return
        # Outside the handler, or one caller's error would have a stranger's as its context.
        self._answer(batch[: len(batch) // 2])
        self._answer(batch[len(batch) // 2 :])

    def _results(self, examples: list[Any]) -> list[Any]:
        if len(examples) == 1:
            return _listed(self._fn(examples), 1)
        with company.watching() as verdicts:
            results = _listed(self._fn(examples), len(examples))
        if not all(verdicts):
            self._batch_size = 1
            raise ShapeError("These results depend on each other, so each is worked out again.")
        return results


def _listed(results: Any, count: int) -> list[Any]:
    is_other = isinstance(results, str | bytes | Mapping | Set) or hasattr(results, "columns")
    if is_other or not isinstance(results, Iterable):
        raise DTypeError(
            f"fn must give a list or an array of results, not a {type(results).__name__}."
        )
    if len(listed := list(results)) != count:
        raise ShapeError(
            f"fn must give a result for each example, but gave {len(listed)} for {count}."
        )
    return listed


def _deliverable(error: BaseException) -> BaseException:
    """asyncio's futures cannot hold a `StopIteration`, and would never end."""
    if not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError("fn raised StopIteration.")
    wrapped.__cause__ = error
    return wrapped
