"""JAX's persistent compile cache, switched on for Ranvier's graphs and for nothing else."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

from ranvier.core.cache import cache_folder, trim
from ranvier.core.graph import Graph

_Compiled = TypeVar("_Compiled")

_FOLDER_SETTING = "jax_compilation_cache_dir"
_HIT_EVENT = "/jax/compilation_cache/cache_hits"
_UNREADABLE = "Error reading persistent compilation"

_lock = threading.RLock()


def folder() -> str:
    """Where compiled code is kept: in the user's own JAX cache if they have set one up."""
    return jax.config.values[_FOLDER_SETTING] or cache_folder("xla")


def name_for(graph: Graph) -> str:
    """What to call the function that computes `graph`. JAX puts that in the name of its file."""
    return f"ranvier_{graph.fingerprint[:16]}"


def through(graph: Graph, compile_: Callable[[], _Compiled]) -> tuple[_Compiled, bool]:
    """What `compile_` makes of `graph` with the cache on, and whether it was found there."""
    events: list[tuple[str, int]] = []

    def listen(event: str, **_: str | int) -> None:
        events.append((event, threading.get_ident()))

    with _lock:
        jax.monitoring.register_event_listener(listen)
        try:
            if jax.config.values[_FOLDER_SETTING]:
                with _settings({}):
                    compiled = compile_()
            else:
                compiled = _in_own_folder(graph, compile_)
        finally:
            jax.monitoring.unregister_event_listener(listen)
    return compiled, (_HIT_EVENT, threading.get_ident()) in events


def _in_own_folder(graph: Graph, compile_: Callable[[], _Compiled]) -> _Compiled:
    """A damaged file or an unwritable folder costs a compile, and is no concern of the user's."""
    with contextlib.suppress(OSError):
        Path(folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        if graph.fingerprint < "04":  # One graph in 64.
            trim("xla")
    ours = {_FOLDER_SETTING: folder(), "jax_persistent_cache_min_compile_time_secs": 0}
    with _settings(ours), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error writing persistent compilation")
        warnings.filterwarnings("error", _UNREADABLE)
        try:
            return compile_()
        except UserWarning:
            # A process killed while it wrote leaves half a file, which JAX would never replace.
            with contextlib.suppress(OSError):
                for path in Path(folder()).glob(f"*{name_for(graph)}-*"):
                    path.unlink()
            warnings.filterwarnings("ignore", _UNREADABLE)
            return compile_()


def switched_off() -> contextlib.AbstractContextManager[None]:
    """Keep what compiles in this block away from the cache, the user's own included."""
    return _settings({"jax_enable_compilation_cache": False})


@contextlib.contextmanager
def _settings(ours: Mapping[str, object]) -> Iterator[None]:
    # JAX has no public way to set these for one block, and reads them again only after a reset.
    def configure(settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)  # type: ignore[no-untyped-call]
        compilation_cache.reset_cache()

    with _lock:
        theirs = {name: jax.config.values[name] for name in ours}
        configure(ours)
        try:
            yield
        finally:
            configure(theirs)
