"""Imports that wait for their first use: whole subpackages, backends and slow libraries.

A child that is forked while another thread imports a module inherits that module's lock, held for
ever. So a fork waits for these imports to end.
"""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from types import ModuleType

from ranvier.system import processes

# Another library's hook may have taken, for the fork, a lock that the import needs.
_LONGEST_WAIT = 30.0

_changed = threading.Condition()
_importers: list[int] = []


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Hold back other threads' forks while this block imports something."""
    with _changed:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _importers.remove(threading.get_ident())
            _changed.notify_all()


def load(name: str) -> ModuleType:
    """Import the module `name`."""
    with importing():
        return importlib.import_module(name)


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()}, _LONGEST_WAIT)


def _after_fork_in_parent() -> None:
    _changed.release()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _importers[:] = [thread for thread in _importers if thread == threading.get_ident()]


processes.at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
