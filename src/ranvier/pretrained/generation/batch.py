"""The loop of generation: texts join and leave a batch between tokens."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Set
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ranvier import nn
from ranvier.pretrained.generation.sampling import Sampling, choose
from ranvier.pretrained.generation.transcript import Transcript

# More rows gain little speed, and each has a cache.
_MOST_ROWS = 16


@dataclasses.dataclass(eq=False)
class Completion:
    """One text that is being written. Nothing in it depends on the others of its batch."""

    prompt: list[int]
    max_tokens: int
    end_tokens: Set[int]
    repetition_penalty: float
    sampling: Sampling
    transcript: Transcript
    tokens: list[int] = dataclasses.field(default_factory=list)
    #: Why it is over: an end token or a stop string, or `max_tokens`.
    ending: Literal["stop", "length"] | None = None

    def next_token(self, logits: NDArray[Any]) -> str:
        """Choose a token by these logits, and give the text that it settles."""
        token = choose(self._penalised(logits), self.sampling, len(self.tokens))
        self.tokens.append(token)
        is_end = token in self.end_tokens
        piece = "" if is_end else self.transcript.add(token)
        if is_end or self.transcript.is_stopped or len(self.tokens) == self.max_tokens:
            piece += self.transcript.finish()
            self.ending = "stop" if is_end or self.transcript.is_stopped else "length"
        return piece

    def _penalised(self, logits: NDArray[Any]) -> NDArray[Any]:
        if self.repetition_penalty == 1:
            return logits
        seen, penalty, logits = self.prompt + self.tokens, self.repetition_penalty, logits.copy()
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        return logits


class Batch:
    """The completions that share a decoder's steps."""

    def __init__(self, decoder: nn.Decoder) -> None:
        self._decoder = decoder
        self._members: list[Completion] = []
        #: States that the next step will join, each with the completion of each of its rows.
        self._parts: list[tuple[nn.DecoderState, list[Completion]]] = []

    def __len__(self) -> int:
        return len(self._members)

    def join(self, completion: Completion) -> str:
        """Read its prompt, and give the piece of its first token. It stays unless that ends it."""
        return self.join_all([completion])[0][1]

    def join_all(self, completions: Iterable[Completion]) -> list[tuple[Completion, str]]:
        """`join` each. No prompt is padded to another's, and their last tokens share one step."""
        new = Batch(self._decoder)
        for each in completions:
            new._members.append(each)
            new._parts.append((self._decoder.before_last(np.array([each.prompt])), [each]))
        pieces = new.step()
        self._members += new._members
        self._parts += new._parts
        return pieces

    def leave(self, completion: Completion) -> None:
        """Write no more of this member."""
        self._members.remove(completion)
        if not self._members:
            self._parts = []

    def step(self) -> list[tuple[Completion, str]]:
        """Give each member a token, and give its piece of text. Those that end leave."""
        state, rows = self._gathered()
        latest = np.array([(row.tokens or row.prompt)[-1] for row in rows])
        logits, state = self._decoder.step(latest, state)
        self._parts = [(state, rows)]
        pieces = [(each, each.next_token(logits[rows.index(each)])) for each in self._members]
        for completion, _ in pieces:
            if completion.ending:
                self.leave(completion)
        return pieces

    def _gathered(self) -> tuple[nn.DecoderState, list[Completion]]:
        """One state with a row for each member, and the completion of each row.

        Each number of rows compiles, so it is a power of two that shrinks only by a factor of four.
        Spare rows repeat a member's, and so never pass the end of the context.
        """
        (state, rows), *joining = self._parts
        count, size = len(self._members), len(rows)
        if not count <= size < 4 * count:
            size = 1 << (count - 1).bit_length()
        if not joining and size == len(rows) and set(rows) == set(self._members):
            return state, rows
        places = {each: (part, i) for part, own in self._parts for i, each in enumerate(own)}
        wanted = self._members + self._members[:1] * (size - count)
        return self._decoder.gathered([places[each] for each in wanted]), wanted


def write(
    decoder: nn.Decoder, completions: Iterable[Completion]
) -> Iterator[tuple[Completion, str]]:
    """The piece of each token of all these. One that waits joins when another has ended."""
    batch, waiting = Batch(decoder), collections.deque(completions)
    while waiting or batch:
        if count := min(len(waiting), _MOST_ROWS - len(batch)):
            yield from batch.join_all([waiting.popleft() for _ in range(count)])
        else:
            yield from batch.step()
