"""What a function's bytecode says of it: its digest, and the names that it reads."""

import dis
import functools
import hashlib
import itertools
import types
from typing import NamedTuple

from ranvier.transforms.reads import names_of

#: The methods by which code keeps a log. A list that it only adds to is not described.
ADDING = ("append", "extend", "add")
_SHOWING = ("print", "debug", "info", "warning", "write", "writerow", "add_scalar", "set_postfix")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")

Chain = tuple[str, ...]


class Code(NamedTuple):
    """A function with those that it defines."""

    digest: str
    #: The variables and attributes that it reads, other than to show them or to add to them.
    names: frozenset[str]
    strings: frozenset[str]
    #: Each variable that it reads with the attributes that follow, as in `np.random.rand`.
    chains: frozenset[Chain]
    #: The same for what it imports itself, from the package on, as in `numpy.random.rand`.
    imported: frozenset[Chain]
    #: The members of its constant tuples, among which are the keywords of its calls.
    keywords: frozenset[object]


@functools.lru_cache(256)
def read_code(code: types.CodeType) -> Code:
    """What `code` says. Nothing is run."""
    steps = list(dis.get_instructions(code))
    names, strings, spelt = set[str](), set[str](), []
    shown = _only_shown(steps)
    chains = _chains([step for step in steps if step.offset not in shown])
    imported = set[Chain]()
    keywords = frozenset[object]().union(*(c for c in code.co_consts if isinstance(c, tuple)))
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        value = step.argval
        if isinstance(value, types.CodeType):
            inner = read_code(value)
            value, names, strings = inner.digest, names | inner.names, strings | inner.strings
            chains, imported = chains | inner.chains, imported | inner.imported
            keywords |= inner.keywords
        elif step.opname == "LOAD_CONST":
            strings |= {value} if isinstance(value, str) else set()
            value = sorted(map(ascii, value)) if isinstance(value, frozenset) else value
        elif step.opname.startswith("LOAD_") and isinstance(value, str | tuple):
            is_added_to = following.argval in ADDING and following.opname != "LOAD_CONST"
            if not is_added_to and step.offset not in shown:
                names.update(names_of(step))
        elif step.opname == "KW_NAMES":  # Python 3.11 leaves this one's constant out.
            value = code.co_consts[step.arg or 0]
        spelt.append((step.opname, step.argrepr if step.opname == "COMPARE_OP" else value))
    imports = _imports(steps)
    imported |= {(*imports[root], *rest) for root, *rest in chains if root in imports}
    digest = hashed(ascii(spelt))
    return Code(
        digest,
        frozenset(names),
        frozenset(strings),
        frozenset(chains),
        frozenset(imported),
        keywords,
    )


def _chains(steps: list[dis.Instruction]) -> set[Chain]:
    chains: list[Chain] = [()]
    for step in steps:
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1] += (step.argval,) if chains[-1] else ()
        elif any(load in step.opname for load in _VARIABLE_LOADS):
            chains.append(names_of(step)[-1:])
        elif step.opname != "EXTENDED_ARG":
            chains.append(())
    return set(filter(None, chains))


def _imports(steps: list[dis.Instruction]) -> dict[str, Chain]:
    """What each variable that an `import` statement assigns stands for."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    imports: dict[str, Chain] = {}
    module, is_from = Chain(), False
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            module, is_from = tuple(step.argval.split(".")), before.argval is not None
            source = module[:1]
        elif step.opname == "IMPORT_FROM":  # `import a.b as c` has these too.
            source = (*module, step.argval) if is_from else module
        else:
            continue
        if after.opname.startswith("STORE_"):
            imports[names_of(after)[0]] = source
    return imports


def _only_shown(steps: list[dis.Instruction]) -> set[int]:
    """The offsets of the arguments of statements such as `print(...)` and `logger.info(...)`."""

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    shown: set[int] = set()
    for end, (call, following) in enumerate(itertools.pairwise(steps)):
        if call.opname.startswith("CALL") and following.opname == "POP_TOP":
            # What is called starts where the call does, and its arguments come after it.
            loads = (n for n in reversed(range(end)) if _loads_a_name(steps[n]))
            callee = next((n for n in loads if start(steps[n]) == start(call)), end)
            if steps[callee].argval in _SHOWING:
                shown.update(step.offset for step in steps[callee + 1 : end])
    return shown


def _loads_a_name(step: dis.Instruction) -> bool:
    """Not a constant: from Python 3.13 on, a call's keywords are one, with the call's position."""
    return step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"


def hashed(text: str) -> str:
    """What stands for a text that is long, or may be a secret."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]
