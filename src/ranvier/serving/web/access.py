"""Who may ask: the key, and the headers by which a web page could reach a local server."""

from __future__ import annotations

import functools
import hmac
import ipaddress
import os
import re

from starlette.datastructures import Headers
from starlette.types import Scope

from ranvier.serving.web.refusals import Refusal

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only be this machine. Nothing is looked up."""
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def require_access(scope: Scope, key: str | None, is_public: bool, needs_key: bool) -> None:
    """Refuse a request that may not be answered. A probe of health has no `needs_key`."""
    headers = Headers(scope=scope)
    own = (scope.get("server") or [""])[0]
    if _address(own) is not None and not is_loopback(own):
        if key is None:
            raise Refusal(403, "This server has no RANVIER_API_KEY, so it answers only loopback.")
    elif not is_public:
        _require_local(headers, own)
    if key is not None and needs_key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(key))
        if scheme.lower() != "bearer" or not is_right:
            message = "Send the server's key as 'Authorization: Bearer KEY'."
            raise Refusal(401, message, code="invalid_api_key")


def _require_local(headers: Headers, own: str) -> None:
    """A page can post to loopback, and can point its own name there to read the answer."""
    host = headers.get("host", "").lower()
    found = _HOST.fullmatch(host)
    if not found or not (is_loopback(name := found[1] or found[2]) or name == own):
        raise Refusal(403, "This server is local, so the Host must be localhost or 127.0.0.1.")
    if any(
        x.lower() not in (f"http://{host}", f"https://{host}") for x in headers.getlist("origin")
    ):
        raise Refusal(403, "This server is local, and answers no web page of another origin.")


@functools.lru_cache(maxsize=16)
def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
