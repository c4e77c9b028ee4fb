"""What a function's code reads, found in its bytecode without running it.

A chain stands for all of the value that it ends at, so cutting one short is always safe. That is
what happens at any instruction that this file does not know.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

#: One step of a chain:
#:
#:     attribute, name               x.name
#:     item, expression              x[expression]
#:     call, expression              x(expression, ...), where x is some `.get`
#:
#: Or the only use of its end:
#:
#:     has, expression               expression in x
#:     identity, None                x is y
#:     length, None                  len(x)
#:     variable, name                name = x
#:     argument, (callee, which)     callee(x), by position or keyword
Link: TypeAlias = tuple[
    Literal["attribute", "item", "call", "has", "identity", "length", "variable", "argument"], Any
]

#: The number of a line in some code, or None for its entry.
Line: TypeAlias = tuple[types.CodeType, int | None]

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_IGNORED = ("EXTENDED_ARG", "NOP", "PRECALL")
_ONE_RESULT = ("BINARY_", "UNARY_", "BUILD_", "COMPARE_OP")
_BY_STRING = frozenset(["getattr", "hasattr", "attrgetter"])
_WHOLESALE = frozenset(["vars", "asdict", "astuple"])


class Chain(NamedTuple):
    """An expression such as `config.rates["decay"]`."""

    #: "variable" is an argument, a local or a closure cell, and "unknown" any other expression.
    #: A "string" may name an attribute of anything, even one that does not exist yet.
    start: Literal["global", "variable", "import", "string", "unknown"]
    name: str
    line: Line
    links: tuple[Link, ...] = ()

    def then(self, link: Link) -> Chain:
        """This chain, one link longer."""
        return self._replace(links=(*self.links, link))


class Constant(NamedTuple):
    """A value that is written in the code."""

    value: Any


class Built(NamedTuple):
    """A slice or a tuple, as in `x[:n, 0]`."""

    kind: type
    parts: tuple[Expression, ...]


#: None is one that is not known.
Expression: TypeAlias = Chain | Constant | Built | None

# What lies beside a callable on the stack, unless it has a hidden first argument.
_NULL = Constant(object())


@functools.lru_cache(1024)
def chains_in(code: types.CodeType) -> tuple[Chain, ...]:
    """All that `code` reads, with the functions and comprehensions that are defined in it."""
    variables = frozenset([*code.co_varnames, *code.co_cellvars, *code.co_freevars])
    return tuple(_chains(code, variables))


@functools.lru_cache(1024)
def assigned_in(code: types.CodeType, with_locals: bool) -> frozenset[str]:
    """The names of the variables and attributes that `code` and its inner functions assign."""
    names: set[str] = set()
    for step in dis.get_instructions(code):
        is_store = step.opname.startswith("STORE_") and step.arg is not None
        if is_store and (with_locals or "FAST" not in step.opname):
            names.update(names_of(step))
    return frozenset(names.union(*(assigned_in(inner, with_locals) for inner in _inner(code))))


@functools.lru_cache(1024)
def global_names(code: types.CodeType) -> frozenset[str]:
    """The globals that `code` and its inner functions read. `co_names` has attributes too."""
    steps = dis.get_instructions(code)
    own = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    return own.union(*map(global_names, _inner(code)))


def _chains(code: types.CodeType, variables: frozenset[str]) -> Iterator[Chain]:
    """`variables` are those that `code` shares with the outermost function."""
    yield from _Reader(code, variables).chains
    names = [text for text in code.co_consts if isinstance(text, str) and text.isidentifier()]
    line, attributes = (code, None), list[str]()
    if "globals" in code.co_names:
        yield from (Chain("global", name, line) for name in names)
    if "locals" in code.co_names:
        yield from (Chain("variable", name, line) for name in sorted(variables))
    if _BY_STRING.intersection(code.co_names):
        attributes += names or ["__dict__"]
    if _WHOLESALE.intersection(code.co_names):
        attributes.append("__dict__")
    yield from (Chain("string", "", line, (("attribute", name),)) for name in attributes)
    for inner in _inner(code):
        yield from _chains(inner, variables.intersection(inner.co_freevars))


class _Reader:
    """Runs through one code object, with expressions in place of the values on top of its stack."""

    def __init__(self, code: types.CodeType, variables: frozenset[str]) -> None:
        self.chains: list[Chain] = []
        self._code, self._variables = code, variables
        self._stack: list[Expression] = []
        self._keywords: tuple[str, ...] = ()
        for step in dis.get_instructions(code):
            self._line = code, step.positions.lineno if step.positions else None
            if step.is_jump_target:
                self._forget()
            if step.opname not in _IGNORED and not (self._load(step) or self._use(step)):
                self._other(step)
        self._forget()

    def _load(self, step: dis.Instruction) -> bool:
        """Take `step` if it starts or extends an expression."""
        operation, stack = step.opname, self._stack
        if operation in _CONSTANT:
            stack.append(Constant(step.argval))
        elif operation == "PUSH_NULL":
            stack.append(_NULL)
        elif operation in _GLOBAL:
            chain, null = Chain("global", step.argval, self._line), [_NULL] * (_growth(step) - 1)
            stack += [chain, *null] if sys.version_info >= (3, 13) else [*null, chain]
        elif operation == "LOAD_DEREF":
            stack.append(self._variable(step.argval))
        elif operation.startswith("LOAD_FAST"):
            # From Python 3.13, this also hands a cell to an inner function, and does not read it.
            cells = (*self._code.co_cellvars, *self._code.co_freevars)
            stack += [self._variable("" if name in cells else name) for name in names_of(step)]
        elif operation in _ATTRIBUTE:
            (owner,) = self._pop(1)
            chain = owner if isinstance(owner, Chain) else Chain("unknown", "", self._line)
            stack += [chain.then(("attribute", step.argval)), *[_NULL] * _growth(step)]
        elif operation in ("BUILD_SLICE", "BUILD_TUPLE"):
            self._build(slice if operation == "BUILD_SLICE" else tuple, 1 - _growth(step))
        elif operation in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]":
            if operation == "BINARY_SLICE":
                self._build(slice, 2)
            owner, key = self._pop(2)
            self._end(key)
            stack.append(owner.then(("item", key)) if isinstance(owner, Chain) else None)
        else:
            return False
        return True

    def _use(self, step: dis.Instruction) -> bool:
        """Take `step` if it may need less than all of a value."""
        operation = step.opname
        if operation == "KW_NAMES":
            self._keywords = self._code.co_consts[step.arg or 0]
        elif operation == "CALL":
            self._call(step.argval)
        elif operation == "CALL_KW" and self._stack and isinstance(self._stack[-1], Constant):
            self._keywords = self._stack[-1].value
            self._stack.pop()
            self._call(step.argval)
        elif operation == "STORE_FAST" and step.argval in self._variables:
            self._end(self._pop(1)[0], ("variable", step.argval))
        elif operation == "CONTAINS_OP":
            key, container = self._pop(2)
            self._end(key)
            self._end(container, ("has", key))
            self._stack.append(None)
        elif operation == "IS_OP" or operation.endswith(("_IF_NONE", "_IF_NOT_NONE")):
            for operand in self._pop(2 if operation == "IS_OP" else 1):
                self._end(operand, ("identity", None))
            self._forget()
        else:
            return False
        return True

    def _other(self, step: dis.Instruction) -> None:
        operation = step.opname
        if operation.startswith(_ONE_RESULT):
            for operand in self._pop(1 - _growth(step)):
                self._end(operand)
            self._stack.append(None)
            return
        self._forget()
        if operation == "IMPORT_NAME":
            self._end(Chain("import", step.argval, self._line))
        elif operation in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            self._end(Chain("unknown", "", self._line).then(("attribute", step.argval)))
        elif "LOAD_FAST" in operation or ("LOAD" in operation and "DEREF" in operation):
            self._stack.append(self._variable(names_of(step)[-1]))

    def _call(self, count: int) -> None:
        first, second, *arguments = self._pop(count + 2)
        callee = first if second is _NULL else second if first is _NULL else None
        places = [*range(count - len(self._keywords)), *self._keywords]
        is_get = isinstance(callee, Chain) and callee.links[-1:] == (("attribute", "get"),)
        for part in (first, second):
            self._end(part, ("call", arguments[0]) if is_get and 0 in places else None)
        for place, argument in zip(places, arguments, strict=True):
            self._end(argument, ("argument", (callee, place)))
        self._keywords = ()
        self._stack.append(None)

    def _build(self, kind: type, count: int) -> None:
        parts = self._pop(count)
        for part in parts:
            self._end(part)
        self._stack.append(Built(kind, tuple(parts)))

    def _variable(self, name: str) -> Chain:
        return Chain("variable" if name in self._variables else "unknown", name, self._line)

    def _pop(self, count: int) -> list[Expression]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _end(self, expression: Expression, use: Link | None = None) -> None:
        if isinstance(expression, Chain):
            self.chains.append(expression.then(use) if use else expression)

    def _forget(self) -> None:
        for expression in self._pop(len(self._stack)):
            self._end(expression)


def _growth(step: dis.Instruction) -> int:
    return dis.stack_effect(step.opcode, step.arg)


def names_of(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may name two variables."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _inner(code: types.CodeType) -> list[types.CodeType]:
    return [value for value in code.co_consts if isinstance(value, types.CodeType)]
