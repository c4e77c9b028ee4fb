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
# The region that it is running has the tickets from `FIRST` to `END`.
LINE = 16
ACQUIRE, RELEASE, OWNER = range(3)
FIRST, END, TASK, TABLE, SCRATCH, SCRATCH_SIZE = range(LINE, LINE + 6)
DONE = 2 * LINE

# Each thread's words, from `THREADS + thread * THREAD_WORDS`. `TEAM_DONE` has one for each level.
THREADS = 3 * LINE
THREAD_WORDS = 3 * LINE
NEXT_TICKET, ASLEEP, LOCK, TEAM_DONE = 0, LINE, LINE + 1, 2 * LINE

# This many threads count their finished chunks in one word, and so do this many such teams.
TEAM = 8


def team_sizes(threads: int) -> list[int]:
    """The threads in a team at each level of the tree that counts finished chunks."""
    return [TEAM**level for level in range(1, LINE) if TEAM**level < threads]


def host_key(equation: Equation) -> str:
    """The name by which compiled code, even from disk, asks Python to compute `equation`."""
    operands = ", ".join([str(var.spec) for var in equation.inputs])
    return f"{equation.primitive.name}({operands}; {params_key(equation.params)})"
