"""What can go wrong in XLA's runtime, as errors of Ranvier's."""

import os

import jax

from ranvier.core.errors import AllocationError, BackendError, Error

_STARTED_IN = os.getpid()

WAY_BACK = "Start all the processes again, with resume=True to go on from the last checkpoint."


def refuse_after_fork() -> None:
    """Raise in a forked child, where work would wait for ever for threads that it lacks."""
    if os.getpid() != _STARTED_IN:
        raise BackendError(
            "The xla backend cannot run in a process that was forked after it had started. Start "
            'workers with multiprocessing.get_context("spawn"), or keep them to NumPy arrays.'
        )


def translated(error: Exception) -> Error:
    """Ranvier's error for one of XLA's."""
    if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
        return AllocationError(
            f"The device has too little memory. Check the shapes, or use smaller batches. {error}"
        )
    if jax.process_count() > 1:
        return BackendError(
            "A step that several processes share has failed, most likely because one of the others "
            f"has stopped or cannot be reached. {WAY_BACK} XLA reported: {error}"
        )
    return BackendError(f"XLA failed: {error}")
