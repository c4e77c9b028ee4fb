"""A bounded queue, and the one thread that works through it."""

from __future__ import annotations

import abc
import collections
import contextvars
import threading
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ranvier.core import stack
from ranvier.serving.errors import BusyError, ClosedError

# An idle thread ends after this many seconds, so one that is never closed holds nothing alive.
# It is no daemon, so a program that ends first answers what it had accepted.
_LINGER = 0.25

_Job = TypeVar("_Job", bound=Hashable)


class Stats(NamedTuple):
    """How many requests have met each fate so far, and how many `batches` have run."""

    waiting: int
    answered: int
    failed: int
    cancelled: int
    refused: int
    batches: int


class Worker(abc.ABC, Generic[_Job]):
    """Holds at most `max_queue` jobs, for a thread that runs under its maker's `use_backend`."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        #: Guards every field.
        self._changed = threading.Condition()
        #: A set in order of arrival, from which a cancelled job leaves at once.
        self._waiting: collections.OrderedDict[_Job, None] = collections.OrderedDict()
        self._counts = collections.Counter[str]()
        self._context = contextvars.copy_context()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    @property
    def stats(self) -> Stats:
        """The counts of requests and batches, as they are now."""
        with self._changed:
            return Stats(len(self._waiting), *(self._counts[name] for name in Stats._fields[1:]))

    def close(self) -> None:
        """Accept no more requests, and wait until those that were accepted are answered."""
        with self._changed:
            self._is_closed, thread = True, self._thread
            self._changed.notify_all()
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    @abc.abstractmethod
    def _work(self) -> None:
        """Take some waiting jobs, and finish them. It raises nothing."""

    def _accept(self, jobs: Sequence[_Job]) -> None:
        """Queue all of these, or none."""
        with self._changed:
            if self._is_closed:
                raise ClosedError("This serving is closed. Make a new one.")
            if len(self._waiting) + len(jobs) > self._max_queue:
                self._counts["refused"] += len(jobs)
                raise BusyError(f"The queue of {self._max_queue} is full. Try again later.")
            if self._thread is None or not self._thread.is_alive():  # None survives a fork.
                run = self._context.copy().run
                thread = threading.Thread(
                    target=run, args=[self._run], name="ranvier-serving", daemon=False
                )
                stack.start(thread)
                self._thread = thread
            self._waiting.update(dict.fromkeys(jobs))
            self._changed.notify_all()

    def _withdraw(self, job: _Job) -> bool:
        """Drop a job if it still waits, and tell whether it did."""
        with self._changed:
            if was_waiting := job in self._waiting:
                del self._waiting[job]
                self._counts["cancelled"] += 1
            return was_waiting

    def _take(self, most: int) -> list[_Job]:
        with self._changed:
            count = min(most, len(self._waiting))
            return [self._waiting.popitem(last=False)[0] for _ in range(count)]

    def _count(self, fate: str, amount: int = 1) -> None:
        with self._changed:
            self._counts[fate] += amount

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed, _LINGER)
                if not self._waiting:
                    self._thread = None
                    return
            self._work()
