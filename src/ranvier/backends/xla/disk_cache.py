"""JAX's persistent compile cache, switched on for Ranvier's graphs and for nothing else."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from ranvier.core.cache import cache_folder

_HIT_EVENT = "/jax/compilation_cache/cache_hits"


class _Counts(threading.local):
    hits = 0


counts = _Counts()


def folder() -> str:
    """Where compiled code is kept: in the user's own JAX cache if they have set one up."""
    return jax.config.values["jax_compilation_cache_dir"] or str(cache_folder() / "xla")


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Let what compiles in this block use the cache. Callers take turns, under core's lock."""
    if jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    ours = {"jax_compilation_cache_dir": folder(), "jax_persistent_cache_min_compile_time_secs": 0}
    theirs = {name: jax.config.values[name] for name in ours}
    _configure(ours)
    try:
        # A damaged entry or an unwritable folder costs a compile, and is no concern of the user's.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
            yield
    finally:
        _configure(theirs)


def _configure(settings: dict[str, object]) -> None:
    # JAX has no public way to set these for one block, and reads them again only after a reset.
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def _count_hit(event: str, **_: str | int) -> None:
    counts.hits += event == _HIT_EVENT


jax.monitoring.register_event_listener(_count_hit)
