"""Modules, functions and control flow. LLVM's optimiser never runs, so this builds SSA directly."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ranvier.backends.native.compiler.ir.memory import Pointer
from ranvier.backends.native.compiler.ir.values import Index, Value, literal, type_name
from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.system import c_library

_ATTRIBUTES = 'nounwind noinline "min-legal-vector-width"="512" "prefer-vector-width"="512"'
if c_library.HAS_STRICT_STACK:
    _ATTRIBUTES += ' noredzone "probe-stack"="inline-asm"'

# An address is always that of a C function. Calls by name keep to Linux's rules on every system,
# under which a kernel has no vector registers to save.
_BY_ADDRESS = "win64cc " if c_library.IS_WIN64 else ""


class Module:
    """A unit of compilation. Equal functions and constants are defined once."""

    def __init__(self, *, masks_are_slow: bool = False, has_fma: bool = True) -> None:
        self.masks_are_slow, self.has_fma = masks_are_slow, has_fma
        self._declarations: dict[str, str] = {}
        self._constants: dict[str, str] = {}
        self._functions: dict[tuple[str, str], str] = {}
        self._definitions: list[str] = []

    def declare(self, result: str, name: str, parameters: Sequence[str]) -> None:
        """Make an intrinsic or an outside function known."""
        if name not in self._declarations:
            self._declarations[name] = f"declare {result} @{name}({', '.join(parameters)})"

    def constant(self, initializer: str) -> str:
        """The name of a global that holds `initializer`."""
        return self._constants.setdefault(initializer, f"@table{len(self._constants)}")

    def define(
        self, function: Function, name: str, *, exported: bool = False, by_address: bool = False
    ) -> str:
        """Add a finished function, and give its name.

        One that is `exported` or `by_address` must be called through a `Pointer`.
        """
        key = rules, text = _BY_ADDRESS if exported or by_address else "", function.text()
        if exported or key not in self._functions:
            name = name if exported else f"{name}{len(self._functions)}"
            self._functions[key] = f"@{name}"
            linkage = "" if exported else "internal "
            self._definitions.append(f"define {linkage}{rules}void @{name}{text}")
        return self._functions[key]

    def __str__(self) -> str:
        constants = [f"{name} = private constant {text}" for text, name in self._constants.items()]
        return "\n".join([*self._declarations.values(), *constants, *self._definitions])


class Variable:
    """A value that changes in a loop or branch, which must be told that it does."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value


class Function:
    """A function being built. It returns nothing: results go through pointers."""

    def __init__(self, module: Module, *, optimize: bool = True) -> None:
        self.module = module
        self._attributes = _ATTRIBUTES if optimize else f"{_ATTRIBUTES} optnone"
        self._parameters: list[str] = []
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._names = 0
        # The pure instructions whose results are available here, which are not emitted again.
        self._known: dict[str, str] = {}

    def pointer_parameter(self, *, read_only: bool = False, unaliased: bool = False) -> Pointer:
        """Add a pointer to the parameters."""
        ref = f"%{self._name('p')}"
        self._parameters.append(f"ptr {'noalias ' if unaliased else ''}{ref}")
        return Pointer(self, ref, read_only)

    def index_parameter(self) -> Value:
        """Add an int64 to the parameters."""
        value = Value(self, f"%{self._name('n')}", dtypes.int64)
        self._parameters.append(str(value))
        return value

    def allocate(self, size: int) -> Pointer:
        """`size` bytes of the stack, aligned to a cache line."""
        ref = f"%{self._name('s')}"
        self._allocations.append(f"  {ref} = alloca [{size} x i8], align 64")
        return Pointer(self, ref)

    def constant(self, value: float, dtype: DType) -> Value:
        """A scalar constant."""
        return Value(self, literal(value, dtype), dtype, is_constant=True)

    def vector(self, values: Sequence[float], dtype: DType) -> Value:
        """A constant with one lane for each of `values`."""
        if len(values) == 1:
            return self.constant(values[0], dtype)
        element = type_name(dtype)
        lanes = ", ".join([f"{element} {literal(value, dtype)}" for value in values])
        return Value(self, f"<{lanes}>", dtype, len(values))

    def index(self, value: Index) -> Value:
        """`value` as an int64 `Value`."""
        return value if isinstance(value, Value) else self.constant(value, dtypes.int64)

    def pure(self, instruction: str) -> str:
        """The result of an instruction that gives the same whenever it runs."""
        ref = self._known.get(instruction)
        if ref is None:
            ref = self._known[instruction] = self.result(instruction)
        return ref

    def result(self, instruction: str) -> str:
        """The result of an instruction that must run here."""
        ref = f"%{self._name('v')}"
        self._lines.append(f"  {ref} = {instruction}")
        return ref

    def effect(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def call(self, callee: str | Pointer, *arguments: Pointer | Index) -> None:
        """Call a function of the module or at an address, and ignore what it returns."""
        typed = [str(x if isinstance(x, Pointer) else self.index(x)) for x in arguments]
        rules, name = ("", callee) if isinstance(callee, str) else (_BY_ADDRESS, callee.ref)
        self.effect(f"call {rules}void {name}({', '.join(typed)})")

    def call_c(self, name: str, *arguments: Pointer | Index) -> None:
        """Call a C function that the process has, and ignore what it returns."""
        self.effect(self._c_call("void", name, arguments))

    def result_of_c(self, dtype: DType, name: str, *arguments: Pointer | Index) -> Value:
        """The integer or address that a C function of the process returns."""
        return Value(self, self.result(self._c_call(type_name(dtype), name, arguments)), dtype)

    @contextlib.contextmanager
    def loop(
        self, stop: Index, *, start: Index = 0, step: int = 1, changing: Sequence[Variable] = ()
    ) -> Iterator[Index]:
        """Run the block for each of `range(start, stop, step)`, which must not be empty."""
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            yield start
            return
        counter = Variable(self.index(start))
        with self.repeat(lambda: counter.value < stop, [counter, *changing]):
            yield counter.value
            counter.value = counter.value + step

    @contextlib.contextmanager
    def repeat(
        self, again: Callable[[], Value], changing: Sequence[Variable] = ()
    ) -> Iterator[None]:
        """Run the block, and then again for as long as `again()` holds."""
        before, initial = self._block, [variable.value for variable in changing]
        head, after = self._name("loop"), self._name("after")
        self._enter(head, f"br label %{head}")
        place = len(self._lines)
        phis = [Value(self, f"%{self._name('v')}", x.dtype, x.lanes) for x in initial]
        for variable, phi in zip(changing, phis, strict=True):
            variable.value = phi
        with self._scope():
            yield
            condition = again()
        self._lines[place:place] = [
            f"  {phi.ref} = {self._phi(first, before, variable.value)}"
            for phi, first, variable in zip(phis, initial, changing, strict=True)
        ]
        self._enter(after, f"br {condition}, label %{head}, label %{after}")

    @contextlib.contextmanager
    def when(self, condition: Value, changing: Sequence[Variable] = ()) -> Iterator[None]:
        """Run the block if the scalar `condition` holds."""
        before, initial = self._block, [variable.value for variable in changing]
        body, after = self._name("then"), self._name("after")
        self._enter(body, f"br {condition}, label %{body}, label %{after}")
        with self._scope():
            yield
        phis = [self._phi(x, before, v.value) for x, v in zip(initial, changing, strict=True)]
        self._enter(after, f"br label %{after}")
        for variable, first, phi in zip(changing, initial, phis, strict=True):
            variable.value = Value(self, self.result(phi), first.dtype, first.lanes)

    def return_if(self, condition: Value) -> None:
        """Leave the function if `condition` holds."""
        after = self._name("after")
        self._enter(after, f"br {condition}, label %exit, label %{after}")

    def text(self) -> str:
        """The definition, from the parameters on."""
        head = f"({', '.join(self._parameters)}) {self._attributes} {{\nentry:"
        tail = "  br label %exit\nexit:\n  ret void\n}"
        return "\n".join([head, *self._allocations, *self._lines, tail])

    def _c_call(self, result: str, name: str, arguments: Sequence[Pointer | Index]) -> str:
        typed = [str(x if isinstance(x, Pointer) else self.index(x)) for x in arguments]
        assert len(typed) <= 4, "on Windows the linker passes on no more"
        self.module.declare(result, name, [argument.split()[0] for argument in typed])
        return f"call {result} @{name}({', '.join(typed)})"

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def _enter(self, block: str, terminator: str) -> None:
        self._lines += [f"  {terminator}", f"{block}:"]
        self._block = block

    def _phi(self, first: Value, first_block: str, last: Value) -> str:
        assert first.type == last.type, f"a variable changed from {first.type} to {last.type}"
        return f"phi {first.type} [{first.ref}, %{first_block}], [{last.ref}, %{self._block}]"

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        known = len(self._known)
        yield
        while len(self._known) > known:
            self._known.popitem()
