"""Times, sizes and counts written for people."""

from collections.abc import Mapping

_TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_BYTE_UNITS = {"B": 1.0, "kB": 1e3, "MB": 1e6, "GB": 1e9}
_COUNT_UNITS = {"": 1.0, "K": 1e3, "M": 1e6, "G": 1e9}


def format_time(seconds: float, unit: str = "auto") -> str:
    """`seconds` in "ns", "us", "ms" or "s", or in the one that fits."""
    return _format(seconds, _TIME_UNITS if unit == "auto" else {unit: _TIME_UNITS[unit]})


def format_bytes(size: float) -> str:
    """A number of bytes in the decimal unit that fits."""
    return f"{size:.0f} B" if size < 1000 else _format(size, _BYTE_UNITS)


def format_count(count: float) -> str:
    """A number in thousands, millions or billions."""
    return _format(count, _COUNT_UNITS)


def time_unit(seconds: float) -> str:
    """The unit in which `seconds` reads best."""
    return _fitting(seconds, _TIME_UNITS)


def _fitting(value: float, units: Mapping[str, float]) -> str:
    reached = [unit for unit, size in units.items() if size <= value]
    return reached[-1] if reached else next(iter(units))


def _format(value: float, units: Mapping[str, float]) -> str:
    unit = _fitting(value, units)
    scaled = value / units[unit]
    # Two decimals would round a small figure in a large unit to nothing.
    digits = f"{scaled:.2g}" if 0 < scaled < 0.1 else f"{scaled:.2f}"
    return f"{digits} {unit}".rstrip()
