"""A pretrained model that writes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.pretrained import Pretrained
from ranvier.pretrained.generation.batch import Completion
from ranvier.pretrained.generation.prompts import Prompt, Tokenized, completions
from ranvier.pretrained.generation.sampling import Sampling
from ranvier.serving import limits
from ranvier.serving.models.ports import Port
from ranvier.serving.writing import Generation, Writer


class News(NamedTuple):
    """A piece of the text of one of a request's `choice`s, or its error."""

    choice: int
    piece: str | Exception
    is_last: bool


class Language:
    """Writes texts of at most `context` tokens with their prompts."""

    def __init__(self, loaded: Pretrained, context: int | None) -> None:
        self._source = loaded.source
        own = self._source.network.context or limits.TOKENS
        self._context = min(own, context or limits.TOKENS)
        self._vocabulary = self._source.tokenizer.backend.get_vocab_size()
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        self.worker = Writer(loaded.decoder)
        self.worker.warm(self._context)
        loaded.generate("a", max_tokens=1, temperature=1)  # Sampling is compiled too.

    def plan(
        self,
        prompts: Sequence[Prompt | Tokenized],
        samplings: Sequence[Sampling],
        max_tokens: int | None,
        stop: Sequence[str],
    ) -> list[Completion]:
        """A completion for each prompt and sampling. No `max_tokens` means all that there is."""
        planned = []
        for prompt in prompts:
            ids = prompt.ids if isinstance(prompt, Tokenized) else []
            if not all(0 <= each < self._vocabulary for each in ids):
                raise ArgumentError(
                    f"This model's tokens have ids from 0 to {self._vocabulary - 1}."
                )
            for sampling in samplings:
                [each] = completions(self._source, [prompt], self._context, sampling, stop)
                room = self._context - len(each.prompt)
                if (max_tokens or 1) > room:
                    raise ShapeError(
                        f"A prompt of {len(each.prompt)} tokens and {max_tokens or 1} more do not "
                        f"fit the context of {self._context}. Shorten it, or ask for fewer."
                    )
                each.max_tokens = max_tokens or room
                planned.append(each)
        return planned

    @contextlib.contextmanager
    def writing(
        self, planned: Sequence[Completion]
    ) -> Iterator[tuple[list[Generation], asyncio.Queue[News]]]:
        """Write these for as long as the block lasts. The queue can hold no more than they make."""
        loop, news = asyncio.get_running_loop(), asyncio.Queue[News]()

        def tell(choice: int, piece: str | Exception, is_last: bool) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(news.put_nowait, News(choice, piece, is_last))

        generations = [
            Generation(**vars(each), tell=functools.partial(tell, choice))
            for choice, each in enumerate(planned)
        ]
        self.worker.start(generations)
        try:
            yield generations, news
        finally:
            for each in generations:
                self.worker.abandon(each)
