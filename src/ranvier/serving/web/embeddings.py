"""OpenAI's `/v1/embeddings`."""

from __future__ import annotations

import base64
from typing import Any, Literal

from ranvier.serving.models.texts import Texts
from ranvier.serving.web.endpoint import Site
from ranvier.serving.web.exchange import Exchange
from ranvier.serving.web.refusals import Refusal
from ranvier.serving.web.schema import Schema, texts_or_ids


class _Request(Schema):
    model: str
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    #: Names the caller to a provider, and asks for nothing.
    user: str = ""
    #: Ranvier's own: cut long texts as `embed` does, where OpenAI refuses them.
    truncate: bool = False


async def embeddings(site: Site, exchange: Exchange) -> None:
    request, model = await site.read(exchange, _Request.parse), site.offer.model
    site.require_name(request.model)
    if not isinstance(model, Texts) or model.head.labels:
        raise Refusal(400, f"{site.name!r} is no model that embeds texts.", "model")
    if request.dimensions not in (None, model.width):
        message = f"This model's embeddings have {model.width} dimensions, and cannot be shortened."
        raise Refusal(400, message, "dimensions", "unsupported_parameter")
    items = texts_or_ids("input", request.input)
    async with exchange.while_wanted():
        if isinstance(items[0], str):
            rows, tokens = await model.read(items, request.truncate)
        elif request.truncate:
            raise Refusal(400, "Only texts can be truncated, and not token ids.", "truncate")
        else:
            rows, tokens = await model.read_ids(items)
    is_packed = request.encoding_format == "base64"
    vectors = [base64.b64encode(row).decode() for row in rows.astype("<f4")] if is_packed else rows
    content = {
        "object": "list",
        "model": site.name,
        "data": [
            {"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    # Base64 is a quarter as long as digits are.
    await exchange.json(content, rows.size // 4 if is_packed else rows.size)
