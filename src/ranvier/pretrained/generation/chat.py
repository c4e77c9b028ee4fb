"""A repository's chat template, rendered by the program in `sandbox.py`."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ranvier.core.errors import ArgumentError, DTypeError, FormatError, printable
from ranvier.pretrained.repository import Files
from ranvier.storage.errors import quoted
from ranvier.system import confined

# A real template takes a few milliseconds, and adds a few words to each message.
_MOST_SECONDS = 5.0
_MOST_GROWTH = 64
_MOST_BYTES = 1 << 30

# A thread takes one for each chat, so none is shared. A forked child must not use its parent's.
_idle: dict[int, list[subprocess.Popen[bytes]]] = {}


def render(files: Files, messages: Sequence[Any]) -> str:
    """The text of a chat, up to where the assistant's next message starts."""
    template, plain = _template(files), [_plain(message) for message in messages]
    variables: dict[str, Any] = {**_special_tokens(files), "messages": plain}
    variables |= {"tools": None, "documents": None, "add_generation_prompt": True}
    longest = _MOST_GROWTH * (len(template) + len(json.dumps(variables)))
    request = json.dumps([template, variables, _MOST_SECONDS, longest]).encode()
    started, answer = time.monotonic(), _ask(request)
    if answer is None and time.monotonic() - started < _MOST_SECONDS:
        answer = "failed", f"the process that renders it, of {quoted(sys.executable)}, stopped"
    outcome, text = answer or ("failed", f"it did not end within {_MOST_SECONDS:g} seconds")
    if outcome == "refused":
        raise ArgumentError(f"The chat template refuses these messages: {printable(text)}")
    if outcome == "failed":
        raise FormatError(
            f"The chat template failed on these messages: {printable(text)}. Check them, or give "
            "the prompt as a string."
        )
    return text


def _ask(request: bytes) -> tuple[str, str] | None:
    """A sandbox's answer, or None if it ended without one."""
    sandbox, line = _take_sandbox(), b""
    assert sandbox.stdin and sandbox.stdout
    try:
        with contextlib.suppress(OSError):  # It has ended, and broken the pipe.
            sandbox.stdin.write(request + b"\n")
            sandbox.stdin.flush()
            line = sandbox.stdout.readline()
    finally:
        if is_whole := line.endswith(b"\n"):
            _idle[os.getpid()].append(sandbox)
        else:  # After Ctrl-C too, or its answer would be taken for the next chat's.
            _end(sandbox)
    return tuple(json.loads(line)) if is_whole else None


def _take_sandbox() -> subprocess.Popen[bytes]:
    idle = _idle.setdefault(os.getpid(), [])
    with contextlib.suppress(IndexError):
        while (sandbox := idle.pop()).poll() is not None:
            _end(sandbox)
        return sandbox
    return confined.start(Path(__file__).with_name("sandbox.py"), _MOST_BYTES)


def _end(sandbox: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), sandbox:
        sandbox.kill()


@atexit.register
def _end_the_idle() -> None:
    for sandbox in _idle.pop(os.getpid(), ()):
        _end(sandbox)


def _template(files: Files) -> str:
    if "chat_template.jinja" in files:
        return files.text("chat_template.jinja")
    given = files.config("tokenizer_config.json").get("chat_template")
    for each in given if isinstance(given, list) else [given]:
        match each:
            case str(template) | {"name": "default", "template": str(template)}:
                return template
    raise ArgumentError(
        f"{quoted(files.origin)} has no chat template, so it takes no messages. Give the prompt as "
        "a string, or load a model that was tuned to chat."
    )


def _special_tokens(files: Files) -> dict[str, str]:
    """Such as `bos_token`, by name."""
    found = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, token in files.config(file).options.items():
            match token:
                case str(text) | {"content": str(text)} if name.endswith("_token"):
                    found[name] = text
    return found


def _plain(message: Any) -> Any:
    """The message as JSON's types, since a template could call the methods of any other."""
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        given = {name: value for name, value in message.items() if value is not None}
        if "content" in given or "tool_calls" in given:
            try:
                return json.loads(json.dumps(given))
            except (TypeError, ValueError) as error:
                raise DTypeError(f"A chat message holds only what JSON can: {error}.") from None
    raise DTypeError(
        f'A chat message is a dict like {{"role": "user", "content": "Hi"}}, not {message!r:.80}.'
    )
