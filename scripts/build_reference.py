"""Write docs/reference/ from the docstrings, and add new public names to tests/public_names.txt.

A name is public if an `__all__` that is reached from `ranvier` lists it. So is a public class's
member, unless it starts with an underscore or its docstring says `:meta private:`. No name is ever
taken off the list here: that would break users' programs, so it is done by hand.

Run it with `python scripts/build_reference.py`.
"""

import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import ranvier as rv
from ranvier.core import exports

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "docs" / "reference"
NAMES = ROOT / "tests" / "public_names.txt"

NOTICE = "<!-- Written by scripts/build_reference.py. Edit the docstrings, and run it again. -->"
INTRODUCTION = """\
These pages hold every public name, with plain attributes described under their class. Anything
else, whatever module it is in, may change in any release. Signatures leave out the annotations,
which your editor shows. The examples assume these imports:

```python
import numpy as np

import ranvier as rv
from ranvier import data, nn, optim, train
```"""

# Users get these from a function, and their constructors are private.
MADE_BY_THE_LIBRARY = (
    rv.Graph,
    rv.Tensor,
    rv.bench.Report,
    rv.bench.Statistics,
    rv.data.Batches,
    rv.data.ImageFolder,
    rv.nn.Model,
    rv.nn.Scope,
    rv.optim.Schedule,
    rv.optim.Transform,
    rv.pretrained.Pretrained,
    rv.train.State,
)
_PROPERTIES = (property, functools.cached_property)


def namespaces(name: str = "rv", module: ModuleType = rv) -> Iterator[tuple[str, ModuleType]]:
    """Each public module, under the name that the manual's imports give it."""
    yield name, module
    for child in sorted(module.__all__):
        value = getattr(module, child)
        if inspect.ismodule(value):
            is_package = module is rv and hasattr(value, "__path__")
            yield from namespaces(child if is_package else f"{name}.{child}", value)


def contents(module: ModuleType) -> dict[str, Any]:
    """A module's public functions, classes and constants, in alphabetical order."""
    names = sorted(module.__all__, key=lambda name: (name.lower(), name))
    values = {name: getattr(module, name) for name in names}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


@functools.cache
def public_classes() -> frozenset[type]:
    values = [value for _, module in namespaces() for value in contents(module).values()]
    return frozenset(filter(inspect.isclass, values))


def members(cls: type) -> dict[str, Any]:
    """A class's public methods and properties, but for those that a public base class has."""
    bases = [base for base in cls.__mro__[1:] if base in public_classes()]
    found: dict[str, Any] = {}
    for owner in cls.__mro__:
        if exports.is_ours(owner.__module__):
            found |= {name: value for name, value in vars(owner).items() if name not in found}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, (*_PROPERTIES, classmethod, staticmethod)) or inspect.isfunction(value)
        if not name.startswith("_") and ":meta private:" not in docstring(value)
        if not any(hasattr(base, name) for base in bases)
    }


def public_names() -> dict[str, Any]:
    """Everything public but the modules, by its dotted name."""
    found = {}
    for prefix, module in namespaces():
        for name, value in contents(module).items():
            found[f"{prefix}.{name}"] = value
            if inspect.isclass(value):
                found |= {f"{prefix}.{name}.{key}": item for key, item in members(value).items()}
    return found


def is_constant(value: Any) -> bool:
    return not (callable(value) or isinstance(value, (*_PROPERTIES, classmethod)))


def docstring(value: Any) -> str:
    """The docstring that someone wrote for this very object, and not one that a dataclass made."""
    text = inspect.cleandoc(value.__doc__ or "")
    is_made_up = inspect.isclass(value) and re.fullmatch(rf"{value.__name__}(\(.*\))?", text)
    return "" if is_made_up else text


class _Shown(str):
    """A default value as a user would write it."""

    def __repr__(self) -> str:
        return str(self)


def _shown(default: Any) -> Any:
    if isinstance(default, np.dtype):
        return _Shown(f"rv.{default.name}")
    if inspect.isfunction(default):
        return _Shown(default.__name__)
    if isinstance(default, rv.nn.initializers.Initializer):
        return _Shown(repr(default))
    return default


def signature(function: Any, skip: int = 0) -> str:
    """The parameters after the first `skip`, without annotations."""
    bare = [
        parameter.replace(annotation=parameter.empty, default=_shown(parameter.default))
        for parameter in list(inspect.signature(function).parameters.values())[skip:]
    ]
    return str(inspect.Signature(bare)).replace("'", '"')


def _prose(value: Any) -> str:
    paragraphs = docstring(value).split("\n\n")
    return "\n\n".join(f"```pycon\n{p}\n```" if p.startswith(">>>") else p for p in paragraphs)


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"## `{name}`"
    if not inspect.isclass(value):
        yield f"`{name}{signature(value)}`"
        yield _prose(value)
        return
    if value not in MADE_BY_THE_LIBRARY and not issubclass(value, Exception):
        yield f"`{name}{signature(value)}`"
    if issubclass(value, rv.nn.Layer) and value.apply is not rv.nn.Layer.apply:
        yield f"Applied as `layer{signature(value.apply, skip=2)}`."
    yield _prose(value)
    for key, member in members(value).items():
        yield f"### `{name}.{key}`"
        if not isinstance(member, _PROPERTIES):
            yield f"`{key}{signature(getattr(value, key), skip=int(inspect.isfunction(member)))}`"
        yield _prose(member)


def _page(prefix: str, module: ModuleType) -> str:
    values = contents(module)
    constants = [name for name, value in values.items() if is_constant(value)]
    entries = {name: value for name, value in values.items() if name not in constants}
    links = [f"[`{name}`](#{prefix.replace('.', '')}{name.lower()})" for name in entries]
    parts = [NOTICE, f"# `{prefix}`", _prose(module), ",\n".join(links)]
    if constants:
        parts.append(f"Dtypes and constants: {', '.join(f'`{name}`' for name in constants)}.")
    for name, value in entries.items():
        parts.extend(_entry(f"{prefix}.{name}", value))
    return "\n\n".join(parts) + "\n"


def _index() -> str:
    rows = ["| Namespace | Holds |", "|---|---|"]
    for prefix, module in namespaces():
        summary = docstring(module).partition("\n")[0]
        rows.append(f"| [`{prefix}`]({prefix}.md) | {summary} |")
    return "\n\n".join([NOTICE, "# API reference", INTRODUCTION, "\n".join(rows)]) + "\n"


def pages() -> dict[str, str]:
    """The text of each file in docs/reference/, by name."""
    return {"README.md": _index()} | {
        f"{prefix}.md": _page(prefix, module) for prefix, module in namespaces()
    }


def main() -> None:
    written = pages()
    PAGES.mkdir(exist_ok=True)
    for path in PAGES.glob("*.md"):
        if path.name not in written:
            path.unlink()
    for name, text in written.items():
        (PAGES / name).write_text(text, encoding="utf-8")
    names = {*NAMES.read_text(encoding="utf-8").split(), *public_names()}
    NAMES.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")


if __name__ == "__main__":
    main()
