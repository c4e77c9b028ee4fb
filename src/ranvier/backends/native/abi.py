"""Where Python and generated code find each other's data, counted in 8-byte words."""

ALIGNMENT = 64  # In bytes, of the arena, each buffer in it, and large results.

# The table of addresses that a program takes. The arguments and then the results come last.
ARENA, POOL, SHARE, HOST, COUNTERS, TENSORS = range(6)

# The thread pool. Words that different threads write lie `LINE` apart, to share no cache line.
LINE = 16
ACQUIRE, RELEASE, OWNER = range(3)
EPOCH, TASK, TABLE, SCRATCH, SCRATCH_SIZE = range(LINE, LINE + 5)
DONE = 2 * LINE

# Each thread's words, from `THREADS + thread * THREAD_WORDS`.
THREADS = 3 * LINE
THREAD_WORDS = 2 * LINE
CHUNKS, ASLEEP, LOCK = 0, LINE, LINE + 1
