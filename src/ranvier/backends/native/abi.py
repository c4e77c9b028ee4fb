"""Where Python and generated code find each other's data, counted in 8-byte words."""

from ranvier.core.graph import Equation, params_key

ALIGNMENT = 64  # In bytes, of the arena, each buffer in it, and large results.

# The table of addresses that a program takes. The arguments and then the results come last.
ARENA, POOL, SHARE, HOST, COUNTERS, TENSORS = range(6)

# The arena's first words. Once `STATUS` is not 0 the program stops, with the type, the value and
# the traceback of an exception at `ERROR`. A program with state says in `WRITTEN` whether it has
# begun to overwrite it.
STATUS, WRITTEN, NEXT_POLL, *ERROR = range(6)

# The thread pool. Words that different threads write lie `LINE` apart, to share no cache line.
LINE = 16
ACQUIRE, RELEASE, OWNER = range(3)
EPOCH, TASK, TABLE, SCRATCH, SCRATCH_SIZE = range(LINE, LINE + 5)
DONE = 2 * LINE

# Each thread's words, from `THREADS + thread * THREAD_WORDS`.
THREADS = 3 * LINE
THREAD_WORDS = 2 * LINE
CHUNKS, ASLEEP, LOCK = 0, LINE, LINE + 1


def host_key(equation: Equation) -> str:
    """The name by which compiled code, even from disk, asks Python to compute `equation`."""
    operands = ", ".join([str(var.spec) for var in equation.inputs])
    return f"{equation.primitive.name}({operands}; {params_key(equation.params)})"
