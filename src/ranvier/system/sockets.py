"""What a server must know of the system's sockets."""

import os
import socket
import sys


def reserve_port(server: socket.socket) -> None:
    """Let `server` bind the port of one that has just ended, but share none with one that runs."""
    if sys.platform == "win32":  # There SO_REUSEADDR takes a port from whoever is listening on it.
        server.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
    else:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def most_open() -> int | None:
    """How many sockets and files this process may have open, if there is a limit."""
    if sys.platform == "win32":
        return None
    most = os.sysconf("SC_OPEN_MAX")
    return most if most > 0 else None
