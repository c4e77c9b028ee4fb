"""`ranvier info`: what is installed, and where it would run."""

from ranvier.bench.system import describe_system
from ranvier.cli import cache
from ranvier.core import devices
from ranvier.core.cache import cache_folder
from ranvier.core.errors import Error, printable


def info() -> None:
    """Show versions, backends, devices, the CPU target, threads and the cache."""
    print(describe_system(("jaxlib", "ml_dtypes")))
    print(f"Cache: {cache_folder()} ({cache.contents()})")
    try:
        print(f"Default device: {devices.default_device()}")
    except Error as error:
        print(f"Default device: none. {error}")
    for name in devices.backend_names():
        print(f"\nBackend {printable(name)}")
        for fact, value in _facts(name).items():
            print(printable(f"  {fact}: {value}"))


def _facts(name: str) -> dict[str, str]:
    try:
        backend = devices.backend_of(name)
        return {"devices": ", ".join(backend.devices()), **backend.describe()}
    except Exception as error:  # This command is how people find out that a backend is broken.
        return {"unavailable": str(error)}
