"""Holding back Ctrl-C and SIGTERM until the loop is between two steps."""

import _thread
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ranvier.system import processes

# A program that has put its own handler on a signal keeps it.
_DEFAULT_HANDLERS: dict[int, Any] = {
    number: signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    for number in processes.STOP_SIGNALS
}

# How long a compiled call may run on after a signal, before its steps are abandoned.
_SECONDS_OF_GRACE = 0.6

Interrupt = KeyboardInterrupt | SystemExit


class Interrupts:
    """A block in which a first signal is only noted, and a second raises at once.

    The first raises too if it finds the loop in a compiled call that does not end soon.
    """

    def __init__(self) -> None:
        self.pending: Interrupt | None = None
        #: Whether the loop is in a call that a signal may cut short, since it is on the host.
        self.is_in_call = False
        self._is_insisting = False
        self._timer: threading.Timer | None = None
        self._taken: list[tuple[int, Callable[[], object]]] = []
        self._process = os.getpid()

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, default in _DEFAULT_HANDLERS.items():
                if signal.getsignal(number) is default:
                    self._taken.append((number, processes.restorer(number)))
                    signal.signal(number, self._receive)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.is_in_call = False
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        while self._taken:
            number, restore = self._taken.pop()
            if signal.getsignal(number) == self._receive:
                signal.signal(number, _DEFAULT_HANDLERS[number])
                restore()
        # A signal to the whole process group also kills a loader's workers, and the loader fails.
        if error is None or isinstance(error, Exception):
            self.check_last(has_failed=error is not None)

    def defer(self, interrupt: Interrupt) -> None:
        """Note `interrupt` for the next `check`. If one is waiting already, raise it now."""
        if self.pending is not None:
            raise interrupt
        self.pending = interrupt

    def check(self) -> None:
        """Raise the interrupt that is waiting, if there is one."""
        if self.pending is not None:
            raise self.pending

    def check_last(self, has_failed: bool) -> None:
        """`check`, when no other will follow."""
        self.check()

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A worker that was forked during the run has no loop to wait for, and must stop now.
            signal.signal(number, _DEFAULT_HANDLERS[number])
            signal.raise_signal(number)
        if self._is_insisting:
            self._is_insisting = False
            if not self.is_in_call:
                return
        self.defer(interrupt_for(number))
        if self.is_in_call:
            self._timer = threading.Timer(_SECONDS_OF_GRACE, self._insist, [number])
            self._timer.start()

    def _insist(self, number: int) -> None:
        """Repeat a signal, so that it stops a call that is long or endless."""
        if self.is_in_call:
            self._is_insisting = True
            _thread.interrupt_main(signal.Signals(number))


def interrupt_for(number: int) -> Interrupt:
    """The exception with which a signal ends a run."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
