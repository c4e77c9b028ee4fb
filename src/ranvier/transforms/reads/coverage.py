"""Which lines of code a trace has run.

Code can reach far more than it reads: an initializer's matrix, the data set behind a branch that is
not taken. That does no harm while checks are cheap, so lines are noted only if large data is near.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from ranvier.core.exports import is_ours
from ranvier.transforms.reads.bytecode import Line
from ranvier.transforms.reads.places import Reads

_GIVES_WORK_TO_A_THREAD = frozenset(["Thread.start", "ThreadPoolExecutor.submit", "Condition.wait"])


class Coverage:
    """A function for `sys.settrace`, with what it has seen."""

    def __init__(self) -> None:
        # By address, because hashing code at each line would be slow.
        self._code: dict[int, types.CodeType] = {}
        self._lines: set[tuple[int, int | None]] = set()
        #: Those of earlier traces that may have been used, whose code then did not run again.
        self.reused: set[Reads] = set()
        #: Whether code may have run unseen: in another thread, or under a debugger.
        self.has_gaps = False

    def __call__(self, frame: types.FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if not is_ours(str(frame.f_globals.get("__name__"))):
            self.has_gaps |= code.co_qualname in _GIVES_WORK_TO_A_THREAD
            self._code[id(code)] = code
            self._lines.add((id(code), None))
            return self._note(frame, event, argument)
        if code is Reads.changed.__code__:
            self.reused.add(frame.f_locals["self"])
        return None

    def lines(self) -> set[Line]:
        """Those that ran, outside Ranvier."""
        return {(self._code[address], number) for address, number in self._lines}

    def include(self, inner: "Coverage") -> None:
        """Add what was seen while another took this one's place."""
        self._code |= inner._code
        self._lines |= inner._lines
        self.reused |= inner.reused
        self.has_gaps |= inner.has_gaps

    def _note(self, frame: types.FrameType, event: str, argument: object) -> Any:
        self._lines.add((id(frame.f_code), frame.f_lineno))
        return self._note


@contextlib.contextmanager
def covering() -> Iterator[Coverage]:
    """The `Coverage` of this block. A debugger is never displaced."""
    coverage, outer = Coverage(), sys.gettrace()
    if outer is None or isinstance(outer, Coverage):
        sys.settrace(coverage)
    try:
        yield coverage
    finally:
        now = sys.gettrace()
        coverage.has_gaps |= now is not coverage
        if now is coverage:
            sys.settrace(outer)
        if isinstance(outer, Coverage):
            outer.include(coverage)
