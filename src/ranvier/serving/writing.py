"""Texts that join and leave one running batch between tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.nn import Decoder, DecoderState
from ranvier.nn.decoder.prefill import PREFILL_STEPS
from ranvier.pretrained.generation.batch import Batch, Completion
from ranvier.serving import limits
from ranvier.serving.worker import Worker

# Running texts pause while prompts are read, so a step follows once this many tokens have been.
_READ_BETWEEN_STEPS = 256


@dataclasses.dataclass(eq=False)
class Generation(Completion):
    """A completion whose faults are its own, and which reports to a listener."""

    #: Is told each piece of text or the error, and whether that is the last. It must not block.
    tell: Callable[[str | Exception, bool], None] = dataclasses.field(kw_only=True)
    error: Exception | None = None
    is_abandoned: bool = False

    def next_token(self, logits: NDArray[Any]) -> str:
        try:
            return super().next_token(logits)
        except Exception as error:
            self.error, self.ending = error, "stop"
            return ""


class Writer(Worker[Generation]):
    """Writes the texts of many requests. It never waits for any of them to be read."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(limits.WAITING_TO_WRITE)
        self._decoder = decoder
        #: How many tokens it has made.
        self.tokens = 0

    def start(self, generations: Sequence[Generation]) -> None:
        """Queue all of these, or raise `BusyError`."""
        self._accept(generations)

    def abandon(self, generation: Generation) -> None:
        """Write no more of this, from the next token on."""
        generation.is_abandoned = True
        self._withdraw(generation)

    def warm(self, context: int) -> None:
        """Compile each length of prompt and number of rows, at each size of cache."""

        def read(length: int, state: DecoderState | None = None) -> DecoderState:
            ids = np.zeros((1, min(length, context - 1)), np.int64)
            return self._decoder.prefill(ids, None if state is None else state.take([0]))[1]

        first = read(1)
        start, roomy = None, first
        while True:
            for length in PREFILL_STEPS:
                read(length, start)
            for bits in range(limits.WRITING.bit_length()):
                self._decoder.step(np.zeros(1 << bits, np.int64), roomy.take([0] * (1 << bits)))
            if not 0 < roomy.capacity < context - 1:
                return
            # A join gives the one token of `first` the next size of cache.
            start = roomy = first.join(read(roomy.capacity + 1)).take([0])

    def _work(self) -> None:
        batch, running = Batch(self._decoder), list[Generation]()
        while True:
            self._admit(batch, running)
            for each in [each for each in running if each.is_abandoned]:
                batch.leave(each)
                running.remove(each)
                self._count("cancelled")
            if not running:
                return
            self._count("batches")
            try:
                pieces = dict(batch.step())
            except Exception as error:  # The state that they shared is gone.
                for each in running:
                    each.error = error
                    self._report(each, "")
                return
            running = [each for each in running if self._report(each, pieces[each])]

    def _admit(self, batch: Batch, running: list[Generation]) -> None:
        read = 0
        while read < _READ_BETWEEN_STEPS and len(running) < limits.WRITING:
            if not (taken := self._take(1)):
                return
            generation, piece = taken[0], ""
            try:
                piece = batch.join(generation)
            except Exception as error:
                generation.error = error
            if self._report(generation, piece):
                running.append(generation)
            read += len(generation.prompt)

    def _report(self, generation: Generation, piece: str) -> bool:
        """Pass on what a token brought, and tell whether more will follow."""
        if generation.error is not None:
            self._count("failed")
            generation.tell(generation.error, True)
            return False
        self.tokens += 1
        if generation.ending:
            self._count("answered")
        if piece or generation.ending:
            generation.tell(piece, bool(generation.ending))
        return not generation.ending
