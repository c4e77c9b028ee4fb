"""The events of a run."""

import sys

EVENTS = (
    "started",
    "epoch_started",
    "iteration_started",
    "iteration_completed",
    "epoch_completed",
    "epoch_halted",
    "halted",
    "completed",
)
EPOCH_ENDS = ("epoch_completed", "epoch_halted")

# Fires first in every call of `run`, resumed or not. Only built-in handlers can listen to it.
OPENED = "opened"

#: A step or an epoch that no run reaches.
NEVER = sys.maxsize
