"""The program that renders chat templates, as `transformers` does, in a process of its own.

Jinja2's sandbox keeps a template from Python's objects, but not from looping for ever or from
asking for all memory in one expression. A process can be limited in both. It imports nothing of
Ranvier, so that it starts quickly. Each line of its input is a request in JSON, and gets one line.
"""

import datetime
import faulthandler
import functools
import json
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

_LONGEST_COMPLAINT = 500


class _RefusalError(Exception):
    """What a template raises on purpose."""


def _serve() -> None:
    for line in sys.stdin:
        template, variables, seconds, longest = json.loads(line)
        # Its thread needs no GIL, so it also ends one long operation, such as a power.
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer = _answer(template, variables, longest)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


def _answer(template: str, variables: dict[str, Any], longest: int) -> tuple[str, str]:
    """The outcome, and the text or else the reason."""
    try:
        text = _compiled(template).render(variables)
    except _RefusalError as error:
        return "refused", str(error)[:_LONGEST_COMPLAINT]
    except MemoryError:
        return "failed", "it needs too much memory"
    except Exception as error:  # A template's expressions can raise anything.
        return "failed", str(error)[:_LONGEST_COMPLAINT]
    if len(text) > longest:
        return "failed", f"it wrote {len(text):,} characters, far more than they hold"
    return "text", text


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
    raise _RefusalError(str(reason))


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


if __name__ == "__main__":
    _serve()
