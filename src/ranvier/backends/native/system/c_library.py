"""The functions of the operating system that generated code calls."""

import time

# `CLOCK(CLOCK_ID, &moment)` writes two int64s, the seconds and nanoseconds of a steady clock.
CLOCK = "clock_gettime"
CLOCK_ID = time.CLOCK_MONOTONIC

# `YIELD()` offers this thread's core to another.
YIELD = "sched_yield"
