"""One request and its answer, within limits of size and time."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import numpy as np
import pydantic_core
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from ranvier.serving import limits
from ranvier.serving.offloading import to_thread_unless
from ranvier.serving.web.refusals import Refusal

# A float in JSON, with its comma.
_BYTES_IN_A_VALUE = 24


class ClientLeft(Exception):
    """The connection closed before the answer was whole."""


class Room:
    """The memory that large bodies share. Small ones need none, so they always get through."""

    def __init__(self) -> None:
        self.free = limits.BYTES_IN_ALL


class Exchange:
    """What a route reads its request from, and writes its answer to."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, room: Room) -> None:
        self.scope, self._receive, self._send, self._room = scope, receive, send, room
        self._held = 0
        #: That of the answer, once it has started.
        self.status: int | None = None
        self._is_stream = False

    async def body(self) -> bytes:
        """All of the request's body."""
        headers = Headers(scope=self.scope)
        if headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "A request's body must be JSON that is not compressed.")
        if "inference-header-content-length" in headers:
            raise Refusal(400, "Tensors must be in JSON. Set binary_data=False in the client.")
        stated = headers.get("content-length", "")
        _require_size(int(stated) if stated.isdecimal() else 0)
        body = bytearray()
        try:
            async with asyncio.timeout(limits.PATIENCE_SECONDS):
                while (message := await self._receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    _require_size(len(body))
                    self._hold(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise Refusal(408, f"The body took over {limits.PATIENCE_SECONDS:g} seconds.") from None
        raise ClientLeft

    @contextlib.asynccontextmanager
    async def while_wanted(self) -> AsyncIterator[None]:
        """Cancel the block if the client leaves. The body must have been read."""

        async def watch(deadline: asyncio.Timeout) -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch(deadline))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientLeft from None
            raise

    async def json(self, content: Any, values: int = 0) -> None:
        """Answer with JSON, in which there are arrays of so many `values`."""
        self._hold(values * _BYTES_IN_A_VALUE)
        await self.answer(
            200, await to_thread_unless(values < limits.SMALL_BYTES // 8, _dumped, content)
        )

    async def answer(
        self, status: int, body: bytes, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send a whole answer, a little at a time so that no second copy waits for the client."""
        own = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        await self._start(status, own | dict(headers or {}))
        for start in range(0, len(body), limits.SMALL_BYTES):
            end = start + limits.SMALL_BYTES
            await self._write(body[start:end], end < len(body))

    async def event(self, content: Any) -> None:
        """Send one server-sent event."""
        if not self._is_stream:
            self._is_stream = True
            # The last header keeps nginx from gathering the events.
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            await self._start(200, {"Content-Type": "text/event-stream; charset=utf-8", **headers})
        await self._write(b"data: %s\n\n" % _dumped(content), True)

    async def end_events(self) -> None:
        await self._write(b"data: [DONE]\n\n", False)

    async def refuse(self, refusal: Refusal, is_openai: bool) -> None:
        """Answer with an error, which is the last event if events have begun."""
        content = refusal.body(is_openai)
        if self._is_stream:
            await self.event(content)
            await self.end_events()
        elif self.status is None:
            await self.answer(refusal.status, _dumped(content), refusal.headers)

    def release(self) -> None:
        """Give back the room that this took."""
        self._room.free += self._held
        self._held = 0

    def _hold(self, size: int) -> None:
        if (more := size - self._held) > 0 and size > limits.SMALL_BYTES:
            if more > self._room.free:
                raise Refusal(429, "The server holds too many large bodies. Try again later.")
            self._room.free -= more
            self._held = size

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, part: bytes, has_more: bool) -> None:
        await self._send({"type": "http.response.body", "body": part, "more_body": has_more})


def _require_size(size: int) -> None:
    if size > limits.BYTES:
        raise Refusal(413, f"A request's body has at most {limits.BYTES:,} bytes.")


def _dumped(content: Any) -> bytes:
    """JSON has no NaN or infinity. Every float32 is written as the float64 that equals it."""
    return pydantic_core.to_json(content, inf_nan_mode="null", fallback=np.ndarray.tolist)
