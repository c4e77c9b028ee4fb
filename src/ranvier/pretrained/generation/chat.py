"""A repository's chat template, rendered as `transformers` renders it."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ranvier.core.errors import ArgumentError, DTypeError, Error, FormatError, printable
from ranvier.pretrained.repository import Files
from ranvier.storage.errors import quoted


def render(files: Files, messages: Sequence[Any]) -> str:
    """The text of a chat, up to where the assistant's next message starts."""
    template, special_tokens = _template(files), _special_tokens(files)
    plain = [_plain(message) for message in messages]
    try:
        return _compiled(template).render(
            special_tokens, messages=plain, tools=None, documents=None, add_generation_prompt=True
        )
    except Error:
        raise
    except Exception as error:  # A template's expressions can raise anything.
        raise FormatError(
            f"The chat template failed on these messages: {printable(str(error))}. Check them, or "
            "give the prompt as a string."
        ) from error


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


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_now)
    return sandbox.from_string(template)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"The chat template refuses these messages: {printable(str(reason))}")


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
