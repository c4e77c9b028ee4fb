"""The table of routes."""

from __future__ import annotations

from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from ranvier.serving.models.opening import Offer
from ranvier.serving.web import completions, embeddings, inference
from ranvier.serving.web.endpoint import NO_ROUTE, Endpoint, Handler, Site
from ranvier.serving.web.exchange import Exchange
from ranvier.serving.web.metrics import Metrics
from ranvier.serving.web.refusals import Refusal


def application(offer: Offer, key: str | None, is_public: bool) -> ASGIApp:
    """The routes of one model. A name on the Hub has a slash, so a name is a path."""
    site = Site(offer, key, is_public, Metrics(offer.model))
    table: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/embeddings", embeddings.embeddings),
        ("POST", "/v1/chat/completions", completions.chat),
        ("POST", "/v1/completions", completions.continuation),
        ("POST", "/v2/models/{name:path}/infer", inference.infer),
        ("GET", "/v1/models", _models),
        ("GET", "/v1/models/{name:path}", _model),
        ("GET", "/v2", inference.server_metadata),
        ("GET", "/v2/health/live", inference.health),
        ("GET", "/v2/health/ready", inference.health),
        ("GET", "/v2/models/{name:path}/ready", inference.model_ready),
        ("GET", "/v2/models/{name:path}", inference.model_metadata),
        ("GET", "/metrics", _metrics),
    ]
    routes = []
    for method, path, handler in table:
        route, needs_key = path.replace(":path", ""), handler is not inference.health
        routes.append(Route(path, Endpoint(site, route, _only(method, handler), needs_key)))
    return Router(routes, redirect_slashes=False, default=Endpoint(site, NO_ROUTE, _unknown))


def _only(method: str, handler: Handler) -> Handler:
    """The router's own refusal of a method would be in neither protocol's form."""
    allowed = [method, "HEAD"] if method == "GET" else [method]

    async def checked(site: Site, exchange: Exchange) -> None:
        if exchange.scope["method"] not in allowed:
            refusal = Refusal(405, f"This route takes {method}.")
            refusal.headers["Allow"] = ", ".join(allowed)
            raise refusal
        await handler(site, exchange)

    return checked


async def _models(site: Site, exchange: Exchange) -> None:
    await exchange.json({"object": "list", "data": [_card(site)]})


async def _model(site: Site, exchange: Exchange) -> None:
    site.require_name(exchange.scope["path_params"]["name"])
    await exchange.json(_card(site))


def _card(site: Site) -> dict[str, Any]:
    return {"id": site.name, "object": "model", "created": 0, "owned_by": "ranvier"}


async def _metrics(site: Site, exchange: Exchange) -> None:
    await exchange.answer(200, site.metrics.page(), {"Content-Type": CONTENT_TYPE_LATEST})


async def _unknown(site: Site, exchange: Exchange) -> None:
    raise Refusal(404, "There is no such route. OpenAI's are under /v1, and KServe's under /v2.")
