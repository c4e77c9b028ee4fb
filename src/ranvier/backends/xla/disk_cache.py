"""JAX's persistent compile cache, switched on for Ranvier's graphs and for nothing else."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

from ranvier.core.cache import cache_folder

_Compiled = TypeVar("_Compiled")

_FOLDER_SETTING = "jax_compilation_cache_dir"
_HIT_EVENT = "/jax/compilation_cache/cache_hits"

_lock = threading.RLock()


def folder() -> str:
    """Where compiled code is kept: in the user's own JAX cache if they have set one up."""
    return jax.config.values[_FOLDER_SETTING] or str(cache_folder() / "xla")


def through(compile_: Callable[[], _Compiled]) -> tuple[_Compiled, bool]:
    """What `compile_` gives with the cache switched on, and whether it was found there."""
    events: list[tuple[str, int]] = []

    def listen(event: str, **_: str | int) -> None:
        events.append((event, threading.get_ident()))

    ours = {_FOLDER_SETTING: folder(), "jax_persistent_cache_min_compile_time_secs": 0}
    with _settings({} if jax.config.values[_FOLDER_SETTING] else ours), warnings.catch_warnings():
        # A damaged entry or an unwritable folder costs a compile, and is no concern of the user's.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
        jax.monitoring.register_event_listener(listen)
        try:
            return compile_(), (_HIT_EVENT, threading.get_ident()) in events
        finally:
            jax.monitoring.unregister_event_listener(listen)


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
