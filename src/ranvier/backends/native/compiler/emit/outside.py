"""Calls out of generated code: to the operating system, and to Python through its C interface.

Python is not called through ctypes, which would drop an exception that a signal's handler raises
as the function starts. Here any exception goes to the arena's header, and stops the program.
"""

import contextlib
from collections.abc import Iterator

from ranvier.backends.native import abi
from ranvier.backends.native.compiler.ir import Function, Index, Pointer, Value, Variable
from ranvier.core.dtypes import int32, int64
from ranvier.system import c_library


def now(function: Function) -> Value:
    """The nanoseconds of a steady clock."""
    moment = function.allocate(16)
    rest = moment.at(1, int64)
    if c_library.CLOCK_ID is not None:
        function.call_c("clock_gettime", function.constant(c_library.CLOCK_ID, int32), moment)
        return moment.load(int64) * 10**9 + rest.load(int64)
    function.call_c("QueryPerformanceCounter", moment)
    function.call_c("QueryPerformanceFrequency", rest)
    ticks, rate = moment.load(int64), rest.load(int64)
    return ticks // rate * 10**9 + ticks % rate * 10**9 // rate


def yield_core(function: Function) -> None:
    """Let another thread run on this core."""
    function.call_c(c_library.YIELD)


def call_python(function: Function, arena: Pointer, callee: Pointer, number: Index) -> None:
    """Call the Python object `callee` with one integer."""
    with _holding_the_gil(function):
        argument = function.result_of_c(int64, "PyLong_FromLongLong", number)
        result = Variable(argument)
        with function.when(argument != 0, [result]):
            result.value = function.result_of_c(int64, "PyObject_CallOneArg", callee, argument)
        _keep_error_if(result.value == 0, arena)
        for reference in (argument, result.value):
            function.call_c("Py_DecRef", reference)  # It ignores a null pointer.


def handle_signals(function: Function, arena: Pointer) -> None:
    """Have Python run the handlers of the signals that have come, if this is its main thread."""
    is_alive = function.result_of_c(int32, "Py_IsInitialized") != 0  # A daemon thread outlives it.
    with function.when(is_alive), _holding_the_gil(function):
        _keep_error_if(function.result_of_c(int32, "PyErr_CheckSignals") != 0, arena)


def return_if_stopped(function: Function, arena: Pointer) -> None:
    """Leave `function` if Python has raised an exception."""
    function.return_if(is_stopped(arena))


def is_stopped(arena: Pointer) -> Value:
    """Whether Python has raised an exception."""
    return arena.at(abi.STATUS, int64).load_atomic() != 0


@contextlib.contextmanager
def _holding_the_gil(function: Function) -> Iterator[None]:
    before = function.result_of_c(int32, "PyGILState_Ensure")
    yield
    function.call_c("PyGILState_Release", before)


def _keep_error_if(has_failed: Value, arena: Pointer) -> None:
    function = arena.function
    with function.when(has_failed):
        function.call_c("PyErr_Fetch", *[arena.at(word, int64) for word in abi.ERROR])
        arena.at(abi.STATUS, int64).exchange(1)
