"""Finding backends by name, and choosing the device on which an operation runs.

A device is a string, such as "native" or "xla:cpu:0". A tensor's *placement* is its device, or
None for host data that nobody has placed. Placed tensors decide where an operation runs; with
none, it runs on the default device. If that is not the host, the results' placement is `_Implied`.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator

from ranvier.core import lazy, tracing
from ranvier.core.backend import Backend
from ranvier.core.errors import ArgumentError, BackendError, DTypeError, Error, unknown_name
from ranvier.core.tensor import Tensor
from ranvier.system import processes

_ENTRY_POINT_GROUP = "ranvier.backends"

_BUILT_IN = {
    "numpy": "ranvier.backends.numpy:NumpyBackend",
    "native": "ranvier.backends.native:NativeBackend",
    "xla": "ranvier.backends.xla:XlaBackend",
}

_backends: dict[str, Backend] = {}  # By backend name, and by each device name seen.
_start_lock = threading.RLock()
_process_device: str | None = None
_context_device = contextvars.ContextVar[str | None]("ranvier_device", default=None)


class _Implied(str):
    """The placement of a tensor that is on a device only because that was the default.

    So are the constants and the host data that an operation converts on its way, which is why such
    a tensor follows any that was placed, for as long as its device is the default.
    """


def set_backend(name: str) -> None:
    """Make the backend or device `name` the default for the whole process.

    Until this is called, the default is `RANVIER_BACKEND`, or else "native".

    >>> rv.set_backend("native")
    """
    global _process_device
    _process_device = resolve(name)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Make the backend or device `name` the default in this block, for this thread or task only.

    >>> with rv.use_backend("numpy"):
    ...     rv.ones(2).device
    'numpy'
    """
    token = _context_device.set(resolve(name))
    try:
        yield
    finally:
        _context_device.reset(token)


def default_device() -> str:
    """The full name of the device that runs operations on unplaced tensors."""
    return _context_device.get() or _process_device or _device_from_environment()


@functools.cache
def _device_from_environment() -> str:
    try:
        return resolve(os.environ.get("RANVIER_BACKEND") or "native")
    except ArgumentError as error:
        raise ArgumentError(f"RANVIER_BACKEND is set wrongly. {error}") from None


@functools.cache
def implied_placement(device: str) -> str | None:
    """The placement of what is made on `device` when nobody has asked for a device."""
    return None if backend_of(device).on_host else _Implied(device)


def backend_names() -> list[str]:
    """The names of the built-in backends, and of those that other packages provide."""
    return list(dict.fromkeys([*_BUILT_IN, *_entry_points()]))


def resolve(device: object) -> str:
    """The full name of a device: "xla" may give "xla:cpu:0". Starts its backend if need be."""
    if not isinstance(device, str):
        raise DTypeError(f"A device is a name such as 'native' or 'xla:cpu:0', not {device!r}.")
    backend = backend_of(device)
    found = backend.resolve(device)
    if found is None:
        raise unknown_name("device", device, backend.devices())
    return sys.intern(str(found))  # Placements are compared on every call.


def backend_of(device: str) -> Backend:
    """The backend that owns `device`. It is started on first use, once, from any thread."""
    if (backend := _backends.get(device)) is not None:
        return backend
    name = device.partition(":")[0]
    with _start_lock:
        if name not in _backends:
            target = _BUILT_IN.get(name) or _entry_points().get(name)
            if target is None:
                raise unknown_name("backend", name, backend_names())
            register(name, target)
        return _backends.setdefault(device, _backends[name])


def register(name: str, target: str) -> None:
    """Start the backend at `target`, which is "module:object", under `name`."""
    module, _, attribute = target.partition(":")
    try:
        found = functools.reduce(getattr, attribute.split("."), lazy.load(module))
        backend: object = found() if callable(found) else found
    except Error:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise BackendError(f"Cannot load a backend from {target}. {cause}") from error
    if not isinstance(backend, Backend):
        raise BackendError(f"{target} is {backend!r}. A backend must subclass rv.Backend.")
    backend.name = name
    if {device.partition(":")[0] for device in backend.devices()} != {name}:
        raise BackendError(
            f"{target} has the devices {backend.devices()}. It needs at least one, and each must "
            f"be its self.name, here {name!r}, alone or followed by a colon."
        )
    _backends[name] = backend


def _entry_points() -> dict[str, str]:
    with lazy.importing():
        from importlib import metadata  # Slow to import, and built-in backends do not need it.

    return {point.name: point.value for point in metadata.entry_points(group=_ENTRY_POINT_GROUP)}


def common_placement(tensors: Iterable[Tensor]) -> str | None:
    """Where an operation on `tensors` runs, or None for the default. Host data goes anywhere."""
    chosen = None
    for tensor in tensors:
        placement = tensor._placement
        if placement is not None and placement is not chosen:
            chosen = placement if chosen is None else _prevailing(chosen, placement)
    return chosen


def _prevailing(first: str, second: str) -> str:
    if first == second:
        return second if type(first) is _Implied else first
    for one, other in ((first, second), (second, first)):
        if type(one) is _Implied and one == default_device():
            return other
    if backend_of(second).on_host:
        return first
    if backend_of(first).on_host:
        return second
    raise BackendError(
        f"One operation got tensors on two devices, {first} and {second}. "
        f"Move them together first, with t.to_device({first!r})."
    )


def device_of(tensor: Tensor) -> str:
    """The name of the device that holds the data of `tensor`."""
    if tensor._placement is not None:
        return str(tensor._placement)
    default = default_device()
    return default if tensor._buffer is None or backend_of(default).on_host else "native"


def place(tensor: Tensor, device: str) -> Tensor:
    """`tensor` on `device`. Inside a trace it is unchanged, since a graph runs on one device."""
    if type(device) is not _Implied:
        device = resolve(device)
    now = tensor._placement
    if isinstance(tensor, tracing.Tracer) or (now == device and _prevailing(now, device) is now):
        return tensor
    return Tensor(tensor.spec, backend_of(device).buffer_on(tensor, device), device)


def wait(tensors: Iterable[Tensor]) -> None:
    """Block until `tensors` have been computed."""
    for tensor in tensors:
        if tensor._placement is not None:
            backend_of(tensor._placement).wait(tensor._buffer)


def _reset_lock() -> None:
    global _start_lock
    _start_lock = threading.RLock()


processes.at_fork(after_in_child=_reset_lock)
