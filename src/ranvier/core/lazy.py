"""Importing a package's parts on first use, so that a program starts sooner."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def on_first_use(
    namespace: dict[str, Any],
    modules: Mapping[str, Iterable[str]],
    advice: Callable[[str], str] | None = None,
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package whose globals are `namespace`.

    `modules` has the deferred names that each submodule, or module named in full, holds. A
    submodule's own name stands for itself. `advice` gives words to add to the error for an
    unknown name.
    """
    package = namespace["__name__"]
    sources = {name: module for module, names in modules.items() for name in names}

    def find(name: str) -> Any:
        if name not in sources:
            hint = advice(name) if advice else ""
            raise AttributeError(f"module {package!r} has no attribute {name!r}{hint}")
        source = sources[name]
        module = importlib.import_module(source if "." in source else f"{package}.{source}")
        if source == name:
            # It may be half imported, if it asked for itself. Python binds it once it is whole.
            return module
        return namespace.setdefault(name, getattr(module, name))

    def names() -> list[str]:
        return sorted({*namespace["__all__"], *[n for n in namespace if n.startswith("__")]})

    return find, names
