"""What every route does before and after its own work."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from starlette.types import Receive, Scope, Send

from ranvier.serving import limits
from ranvier.serving.models.opening import Offer
from ranvier.serving.web.access import require_access
from ranvier.serving.web.exchange import ClientLeft, Exchange, Room
from ranvier.serving.web.metrics import Metrics
from ranvier.serving.web.refusals import Refusal

#: Stands for every path that no route has.
NO_ROUTE = "other"
# What nginx logs for a client that left.
_LEFT = 499

_Request = TypeVar("_Request")


@dataclasses.dataclass(frozen=True, repr=False)
class Site:
    """All that the routes of one application share."""

    offer: Offer
    key: str | None
    is_public: bool
    metrics: Metrics
    room: Room = dataclasses.field(default_factory=Room)
    _parsing: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)

    @property
    def name(self) -> str:
        return self.offer.names[0]

    def require_name(self, name: str) -> None:
        """Refuse another model's name. It is only ever compared."""
        if name not in self.offer.names:
            message = f"This server has only the model {self.name!r}."
            raise Refusal(404, message, "model", "model_not_found")

    async def read(self, exchange: Exchange, parse: Callable[[bytes], _Request]) -> _Request:
        """The request. JSON grows manyfold as it is parsed, so large bodies take turns."""
        body = await exchange.body()
        if len(body) <= limits.SMALL_BYTES:
            return parse(body)
        async with self._parsing:
            return await asyncio.to_thread(parse, body)


Handler: TypeAlias = Callable[[Site, Exchange], Awaitable[None]]


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """The ASGI application of one `route`, which is its name in the metrics."""

    site: Site
    route: str
    handler: Handler
    needs_key: bool = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        site, started = self.site, time.perf_counter()
        exchange, status = Exchange(scope, receive, send, site.room), _LEFT
        try:
            require_access(scope, site.key, site.is_public, self.needs_key)
            await self.handler(site, exchange)
            status = exchange.status or status
        except ClientLeft:
            pass
        except Exception as error:
            refusal = Refusal.of(error)
            status = refusal.status
            # A model's name is part of a path, and may itself be "v1".
            path = scope["path"] if self.route == NO_ROUTE else self.route
            await exchange.refuse(refusal, is_openai="/v1/" in path)
        finally:
            exchange.release()
            site.metrics.note(self.route, status, time.perf_counter() - started)
