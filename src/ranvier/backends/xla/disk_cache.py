"""JAX's persistent compile cache, switched on for Ranvier's graphs and for nothing else."""

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

from ranvier.core.cache import cache_folder

_Compiled = TypeVar("_Compiled")

_FOLDER_SETTING = "jax_compilation_cache_dir"
_HIT_EVENT = "/jax/compilation_cache/cache_hits"

_lock = threading.Lock()


def folder() -> str:
    """Where compiled code is kept: in the user's own JAX cache if they have set one up."""
    return jax.config.values[_FOLDER_SETTING] or str(cache_folder() / "xla")


def through(compile_: Callable[[], _Compiled]) -> tuple[_Compiled, bool]:
    """What `compile_` gives with the cache switched on, and whether it was found there."""
    events: list[tuple[str, int]] = []

    def listen(event: str, **_: str | int) -> None:
        events.append((event, threading.get_ident()))

    with _lock, warnings.catch_warnings():
        # A damaged entry or an unwritable folder costs a compile, and is no concern of the user's.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
        ours = {_FOLDER_SETTING: folder(), "jax_persistent_cache_min_compile_time_secs": 0}
        theirs = {name: jax.config.values[name] for name in ours}
        jax.monitoring.register_event_listener(listen)
        try:
            _configure(theirs if theirs[_FOLDER_SETTING] else ours)
            return compile_(), (_HIT_EVENT, threading.get_ident()) in events
        finally:
            _configure(theirs)
            jax.monitoring.unregister_event_listener(listen)


def _configure(settings: Mapping[str, object]) -> None:
    # JAX has no public way to set these for one block, and reads them again only after a reset.
    for name, value in settings.items():
        jax.config.update(name, value)  # type: ignore[no-untyped-call]
    compilation_cache.reset_cache()
