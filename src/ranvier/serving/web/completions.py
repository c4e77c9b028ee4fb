"""OpenAI's `/v1/chat/completions` and `/v1/completions`, whole or as a stream."""

from __future__ import annotations

import abc
import asyncio
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ranvier.pretrained.generation.prompts import Prompt, Tokenized
from ranvier.pretrained.generation.sampling import Sampling
from ranvier.serving import limits
from ranvier.serving.models.checks import require_characters
from ranvier.serving.models.language import Language, News
from ranvier.serving.web.endpoint import Site
from ranvier.serving.web.exchange import Exchange
from ranvier.serving.web.refusals import Refusal
from ranvier.serving.web.schema import Schema, texts_or_ids
from ranvier.serving.writing import Generation

_Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
_Count = Annotated[int, Field(ge=1)]
_NO_PENALTIES: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
}


class _StreamOptions(Schema):
    neutral = {"include_obfuscation": [False]}  # noqa: RUF012
    include_usage: bool = False


class _Request(Schema, abc.ABC):
    """What the two routes have in common."""

    #: The `object` of a whole answer and of an event, and how an `id` starts.
    whole_object: ClassVar[str]
    event_object: ClassVar[str]
    id_prefix: ClassVar[str]

    model: str
    max_tokens: _Count | None = None
    temperature: float = Field(0, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: _Count | None = None
    seed: int = Field(0, ge=-(2**63), lt=2**63)
    n: _Count = Field(1, le=limits.CHOICES)
    stop: Annotated[
        list[_Stop],
        Field(max_length=limits.STOPS, fail_fast=True),
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    ] = Field([])
    stream: bool = False
    stream_options: _StreamOptions | None = None
    #: Names the caller to a provider, and asks for nothing.
    user: str = ""

    @abc.abstractmethod
    def prompts(self) -> Sequence[Prompt | Tokenized]: ...

    @abc.abstractmethod
    def most_tokens(self) -> int | None: ...

    @abc.abstractmethod
    def worded(self, text: str, is_first: bool) -> dict[str, Any]:
        """The fields of a choice that hold its text, or a piece of it."""


class _Part(Schema):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


class _Message(Schema):
    # Clients send back the messages that they were given, with every field.
    neutral = {"tool_calls": [[]], "annotations": [[]]}  # noqa: RUF012
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[_Part], Field(max_length=limits.ITEMS, fail_fast=True), BeforeValidator(_as_parts)
    ]
    name: str | None = None

    def plain(self) -> dict[str, str]:
        """As chat templates know it. "developer" is OpenAI's later name for "system"."""
        role = "system" if self.role == "developer" else self.role
        named = {} if self.name is None else {"name": self.name}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class _Chat(_Request):
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"
    id_prefix = "chatcmpl"
    neutral = _NO_PENALTIES | {
        "logprobs": [False],
        "top_logprobs": [0],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "store": [False],
        "service_tier": ["auto", "default"],
    }
    messages: list[_Message] = Field(min_length=1, max_length=limits.ITEMS, fail_fast=True)
    max_completion_tokens: _Count | None = None

    def prompts(self) -> Sequence[Prompt]:
        messages = [each.plain() for each in self.messages]
        require_characters(sum(len(text) for each in messages for text in each.values()))
        return [messages]

    def most_tokens(self) -> int | None:
        if len(given := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Refusal(400, "max_tokens and max_completion_tokens differ.", "max_tokens")
        return next(iter(given), None)

    def worded(self, text: str, is_first: bool) -> dict[str, Any]:
        if not self.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


class _Continuation(_Request):
    whole_object = "text_completion"
    event_object = "text_completion"
    id_prefix = "cmpl"
    neutral = _NO_PENALTIES | {"best_of": [1], "echo": [False], "suffix": [""]}
    prompt: Any

    def prompts(self) -> Sequence[Prompt | Tokenized]:
        items = texts_or_ids("prompt", self.prompt)
        if len(items) * self.n > limits.CHOICES:
            raise Refusal(400, f"A request asks for at most {limits.CHOICES} texts.", "prompt")
        require_characters(sum(map(len, items)))
        return [each if isinstance(each, str) else Tokenized(each) for each in items]

    def most_tokens(self) -> int:
        return self.max_tokens or 16  # OpenAI's default.

    def worded(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"text": text}


async def chat(site: Site, exchange: Exchange) -> None:
    await _complete(site, exchange, await site.read(exchange, _Chat.parse))


async def continuation(site: Site, exchange: Exchange) -> None:
    await _complete(site, exchange, await site.read(exchange, _Continuation.parse))


async def _complete(site: Site, exchange: Exchange, request: _Request) -> None:
    site.require_name(request.model)
    if not isinstance(model := site.offer.model, Language):
        raise Refusal(400, f"{site.name!r} is no model that writes text.", "model")
    if request.stream_options is not None and not request.stream:
        raise Refusal(400, "stream_options needs stream to be true.", "stream_options")
    samplings = [
        Sampling.checked(request.temperature, request.top_k, request.top_p, request.seed + index)
        for index in range(request.n)
    ]
    arguments = request.prompts(), samplings, request.most_tokens(), request.stop
    async with exchange.while_wanted():
        planned = await asyncio.to_thread(model.plan, *arguments)
        with model.writing(planned) as (generations, news):
            answer = _Answer(site.name, request, generations, news)
            content = await (answer.streamed(exchange) if request.stream else answer.whole())
    await (exchange.end_events() if content is None else exchange.json(content))


class _Answer:
    """Puts the pieces of a request's texts into OpenAI's objects."""

    def __init__(
        self, name: str, request: _Request, texts: list[Generation], news: asyncio.Queue[News]
    ) -> None:
        self._request, self._texts, self._news = request, texts, news
        self._unfinished = len(texts)
        self._head = {
            "id": f"{request.id_prefix}-{uuid.uuid4().hex}",
            "object": request.event_object if request.stream else request.whole_object,
            "created": int(time.time()),
            "model": name,
        }

    async def whole(self) -> dict[str, Any]:
        texts = [""] * len(self._texts)
        while self._unfinished:
            index, piece, _ = await self._next()
            texts[index] += piece
        choices = [self._choice(i, text, is_first=True, ends=True) for i, text in enumerate(texts)]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def streamed(self, exchange: Exchange) -> None:
        options, begun = self._request.stream_options, set[int]()
        has_usage = options is not None and options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})

        async def send(index: int, text: str, *, ends: bool) -> None:
            choice = self._choice(index, text, is_first=index not in begun, ends=ends)
            begun.add(index)
            await exchange.event(head | {"choices": [choice]})

        while self._unfinished:
            index, piece, is_last = await self._next()
            if piece:
                await send(index, piece, ends=False)
            if is_last:  # As in OpenAI's streams, the reason comes by itself, after all the text.
                await send(index, "", ends=True)
        if has_usage:
            await exchange.event(head | {"choices": [], "usage": self._usage()})

    async def _next(self) -> tuple[int, str, bool]:
        index, piece, is_last = await self._news.get()
        if isinstance(piece, Exception):
            raise piece
        self._unfinished -= is_last
        return index, piece, is_last

    def _choice(self, index: int, text: str, *, is_first: bool, ends: bool) -> dict[str, Any]:
        reason = self._texts[index].ending if ends else None
        worded = self._request.worded(text, is_first)
        return {"index": index, **worded, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> dict[str, int]:
        read = sum(len(each.prompt) for each in self._texts[:: self._request.n])
        made = sum(len(each.tokens) for each in self._texts)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
