"""Keeping slow work off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def to_thread_unless(
    is_quick: bool, function: Callable[..., _Result], *arguments: Any
) -> _Result:
    """A function's result. Unless it `is_quick`, a thread finds it, and other requests go on."""
    return function(*arguments) if is_quick else await asyncio.to_thread(function, *arguments)
