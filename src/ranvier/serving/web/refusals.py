"""From an error to a status, and to a body in the form of the route's protocol."""

from __future__ import annotations

import logging
import traceback
from typing import Any

from ranvier.core.errors import Error
from ranvier.serving.errors import BusyError

_log = logging.getLogger("ranvier.serving")
_LONGEST_MESSAGE = 1000
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    # The rest of the body would otherwise be read to its end.
    408: {"Connection": "close"},
}


class Refusal(Exception):
    """An answer that is an error. `param` and `code` are those of OpenAI's errors."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message = status, message[:_LONGEST_MESSAGE]
        self.param, self.code = param and param[:_LONGEST_MESSAGE], code
        self.headers = dict(_HEADERS.get(status, {}))

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        """What a client is told of an error."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, BusyError):
            return cls(429, str(error))
        is_of_input = isinstance(error, ValueError | TypeError | IndexError | NotImplementedError)
        if is_of_input and isinstance(error, Error):
            return cls(400, str(error))
        # Its message may quote a prompt, so the log has only where it came from.
        frames = "".join(traceback.format_tb(error.__traceback__))
        _log.error("A request failed with %s:\n%s", type(error).__name__, frames)
        return cls(500, f"The server failed with {type(error).__name__}. Its log says where.")

    def body(self, is_openai: bool) -> dict[str, Any]:
        if not is_openai:
            return {"error": self.message}
        kind = _TYPES.get(self.status, "invalid_request_error")
        details = {"type": "server_error" if self.status >= 500 else kind}
        return {
            "error": {"message": self.message, "param": self.param, "code": self.code} | details
        }
