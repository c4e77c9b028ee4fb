"""Turning tokens into text as they come."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """Gives each part of a text once no later token can change it.

    It holds back the first bytes of a character, and what may be the start of one of the `stops`.
    The text ends before the first stop. `before` has the tokens that it goes on from.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], before: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        # A token's text can depend on the one before it, as a leading space does.
        self._read, self._unread = list(before), list[int]()
        self._held = ""
        self.is_stopped = False

    def add(self, token: int) -> str:
        """The text that this token settles, which may be empty."""
        self._unread.append(token)
        text = self._unread_text()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._read, self._unread = self._unread, []
        text = self._before_stop(self._held + text)
        end = len(text) if self.is_stopped else self._start_of_possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def finish(self) -> str:
        """What was held back, when no token follows."""
        return self._before_stop(self._held + self._unread_text())

    def _unread_text(self) -> str:
        return self._decode(self._read + self._unread)[len(self._decode(self._read)) :]

    def _before_stop(self, text: str) -> str:
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        self.is_stopped |= bool(starts)
        return text[: min(starts, default=None)]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        return next(starts, len(text))
