"""Uvicorn, set up so that stalled clients are dropped and a signal drains it."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from ranvier.core.errors import ArgumentError
from ranvier.serving import limits
from ranvier.system import processes, sockets


class _Connection(H11Protocol):
    """Uvicorn waits for ever for a request's headers, and for a client to read its answer."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._drains, self._opened = 0, self.loop.time()
        self._watch(None)
        if len(self.connections) > _most_connections():
            # Refusing the newcomer would let stalled clients keep everyone else out.
            own = [each for each in self.connections if isinstance(each, _Connection)]
            spare = [each for each in own if each._is_waited_for()]
            min(spare, key=lambda each: each._opened).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _is_waited_for(self) -> bool:
        """Whether the next move is the client's, on a connection that is still open."""
        is_unread = self.transport.get_write_buffer_size() > 0
        return is_unread or (
            not self.transport.is_closing()
            and (self._is_between_requests() or self.cycle.more_body)
        )

    def _watch(self, before: object) -> None:
        """Drop a client that has got nowhere since the last look. A body has its own deadline."""
        unsent, is_between = self.transport.get_write_buffer_size(), self._is_between_requests()
        now = (self.cycle, is_between, unsent, self._drains)
        if now == before and (is_between or unsent):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(limits.PATIENCE_SECONDS, self._watch, now)


def _most_connections() -> int:
    """With no file descriptor left, a server could accept nobody."""
    files = sockets.most_open()
    return min(limits.CONNECTIONS, files * 7 // 8) if files else limits.CONNECTIONS


def bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet, so a wrong address is found before a model is loaded."""
    if not 0 <= port <= 65535:
        raise ArgumentError(f"A port is from 0 to 65535, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's delay only for sockets that name their protocol.
    made = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        sockets.reserve_port(made)
        made.bind((host, port))
    except (OSError, TypeError) as error:
        made.close()
        raise ArgumentError(
            f"Cannot listen on {host!r}, port {port}: {error}. Give another --host or --port."
        ) from None
    return made


def listen(made: socket.socket) -> None:
    """Start to queue connections. Another server may have taken the port since it was bound."""
    try:
        made.listen()
    except OSError as error:
        raise ArgumentError(f"Cannot listen: {error}. Give another --port.") from None


def server(application: ASGIApp) -> uvicorn.Server:
    """A server that logs no request, since a client may put anything in a URL."""
    config = uvicorn.Config(
        application,
        http=_Connection,
        ws="none",
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=int(limits.PATIENCE_SECONDS),
    )
    return uvicorn.Server(config)


@contextlib.contextmanager
def draining(running: uvicorn.Server) -> Iterator[None]:
    """Have SIGTERM and Ctrl-C end this server, and then the process with the status 0.

    Uvicorn has its own handlers while it runs, and afterwards raises the signal again.
    """
    numbers = processes.STOP_SIGNALS
    before = [signal.signal(n, lambda *_: setattr(running, "should_exit", True)) for n in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
