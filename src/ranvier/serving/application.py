"""A model as an ASGI application."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import TYPE_CHECKING

from ranvier.core import lazy
from ranvier.core.errors import ArgumentError, MissingExtraError

if TYPE_CHECKING:
    from ranvier.serving.models.opening import Loaded
    from ranvier.serving.models.signature import Shapes
    from ranvier.storage.errors import StrPath


def app(
    model: StrPath | Loaded,
    *,
    name: str | None = None,
    quantize: str | None = None,
    context: int | None = None,
    shapes: Shapes | None = None,
    public: bool = False,
) -> Callable[..., Awaitable[None]]:
    """The ASGI application of `ranvier serve` (extra `serve`), with its shapes already compiled.

    `model` is a name on the Hub, a folder, a file of `nn.save`, an ONNX file, a `Pretrained`, or
    `(model, weights)`. Requests call it `name`, and `quantize` may be "int8". `context` is the
    most tokens or steps in a sequence. `shapes` declares those of inputs as `nn.Input` does.

    If `RANVIER_API_KEY` is set, requests must bear it, and otherwise only loopback is answered.
    There, foreign `Host` and `Origin` headers are refused unless it is `public`, which needs a key.

    >>> model = nn.Input("x") >> nn.Dense(2)
    >>> application = rv.serving.app((model, model.init(np.zeros((1, 3)))), name="small")
    """
    routes = web("routes")
    key = api_key(public)
    offer = lazy.load("ranvier.serving.models.opening").offer
    made: Callable[..., Awaitable[None]] = routes.application(
        offer(model, name, quantize, context, shapes), key, public
    )
    return made


def api_key(is_needed: bool) -> str | None:
    """The key in the environment. A file of secrets often leaves a newline after it."""
    key = os.environ.get("RANVIER_API_KEY", "").strip() or None
    if key is None and is_needed:
        raise ArgumentError(
            "Serving on an address other than loopback needs a key. Set RANVIER_API_KEY to a long "
            "random string, which clients then send as 'Authorization: Bearer KEY'."
        )
    return key


def web(name: str) -> ModuleType:
    """A module that needs the libraries of the `serve` extra."""
    try:
        return lazy.load(f"ranvier.serving.web.{name}")
    except ImportError as error:
        raise MissingExtraError.of("Serving over HTTP", "serve") from error
