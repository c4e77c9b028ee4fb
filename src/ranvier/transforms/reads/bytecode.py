"""What a function's code reads, found in its bytecode without running it."""

import dis
import functools
import types
from typing import Any, Literal, NamedTuple, TypeAlias

#: `.name` or `[constant]`.
Link: TypeAlias = tuple[Literal["attribute", "item"], Any]

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_BY_STRING = frozenset(["getattr", "hasattr", "attrgetter"])
_WHOLESALE = frozenset(["vars", "asdict", "astuple"])


class Chain(NamedTuple):
    """An expression such as `config.rates["decay"]`."""

    #: "variable" is an argument, a local or a closure cell, and "unknown" any other expression.
    #: A "string" may name an attribute of anything, even one that does not exist yet.
    start: Literal["global", "variable", "import", "string", "unknown"]
    name: str
    links: tuple[Link, ...] = ()

    def then(self, link: Link) -> "Chain":
        """This chain, one link longer."""
        return self._replace(links=(*self.links, link))


@functools.lru_cache(1024)
def chains_in(code: types.CodeType) -> tuple[Chain, ...]:
    """All that `code` reads, with the functions and comprehensions that are defined in it."""
    chains = _own_chains(code)
    names = [text for text in code.co_consts if isinstance(text, str) and text.isidentifier()]
    if "globals" in code.co_names:
        chains += [Chain("global", name) for name in names]
    if _BY_STRING.intersection(code.co_names):
        chains += [Chain("string", "").then(("attribute", name)) for name in names or ["__dict__"]]
    if _WHOLESALE.intersection(code.co_names):
        chains.append(Chain("string", "").then(("attribute", "__dict__")))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for chain in chains_in(inner):
                is_local = chain.start == "variable" and chain.name not in inner.co_freevars
                chains.append(chain._replace(start="unknown") if is_local else chain)
    return tuple(dict.fromkeys(chains))


def _own_chains(code: types.CodeType) -> list[Chain]:
    chains: list[Chain] = []
    is_open = False  # Whether the last chain's value is on top of the stack.
    constant: dis.Instruction | None = None  # One that lies on top of that value.
    for step in dis.get_instructions(code):
        is_open = is_open and not step.is_jump_target
        if step.opname == "EXTENDED_ARG":
            continue
        if is_open and constant is None and step.opname in _CONSTANT:
            constant = step
            continue
        if is_open and constant is None and step.opname in _ATTRIBUTE:
            chains[-1] = chains[-1].then(("attribute", step.argval))
        elif is_open and constant is not None and _is_subscript(step):
            chains[-1] = chains[-1].then(("item", constant.argval))
        else:
            started = _started_by(step.opname, step.argval)
            chains += started
            is_open = bool(started)
        constant = None
    return chains


def _started_by(operation: str, argument: Any) -> list[Chain]:
    if operation in _GLOBAL:
        return [Chain("global", argument)]
    if operation == "IMPORT_NAME":
        return [Chain("import", argument)]
    if operation in (*_ATTRIBUTE, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
        return [Chain("unknown", "", (("attribute", argument),))]
    if "LOAD_FAST" in operation or (operation.startswith("LOAD") and operation.endswith("DEREF")):
        # From Python 3.13, one instruction may name two variables.
        names = argument if isinstance(argument, tuple) else [argument]
        return [Chain("variable", name) for name in names]
    return []


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
