"""Rotary positions as a configuration gives them, stretched for a longer context or not.

Powers and logarithms are `Decimal`'s, since the last bit of the C library's depends on the machine.
"""

import math
from collections.abc import Callable
from decimal import Context, Decimal
from typing import NamedTuple

from ranvier.pretrained.configuration import Config

_EXACT = Context(prec=30)


class Rope(NamedTuple):
    """Options of `nn.MultiHeadAttention`."""

    base: float
    stretch: float | tuple[float, ...] | None = None
    scale: float | None = None


def read(config: Config, head_width: int, context: int) -> Rope:
    """The rotary positions of a model whose heads are `head_width` wide."""
    options = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for each in (config, options):
        each.require(partial_rotary_factor=1.0)
    options.require(full_attention=None, sliding_attention=None)
    base = _positive(options, "rope_theta", config.number("rope_theta", 10000.0))
    name = "original_max_position_embeddings"
    trained = config.size(name, options.size(name, context))
    kind = options.choice("rope_type" if options.get("rope_type") else "type", "default", _KINDS)
    return kind(options, base, head_width, trained)


def _plain(options: Config, base: float, width: int, trained: int) -> Rope:
    return Rope(base)


def _linear(options: Config, base: float, width: int, trained: int) -> Rope:
    return Rope(base, _positive(options, "factor"))


def _llama3(options: Config, base: float, width: int, trained: int) -> Rope:
    """Pairs that turned only a few times in the `trained` context are slowed."""
    low, high = options.number("low_freq_factor"), options.number("high_freq_factor")
    if high <= low:
        raise options.malformed("high_freq_factor", "above low_freq_factor")
    speeds = (_EXACT.power(Decimal(base), Decimal(-2 * i / width)) for i in range(width // 2))
    turns = (trained * float(speed) / math.tau for speed in speeds)
    slowed = [(high - each) / (high - low) for each in turns]
    return Rope(base, _blend(slowed, _positive(options, "factor")))


def _yarn(options: Config, base: float, width: int, trained: int) -> Rope:
    """As `_llama3`, but by the number of the pair, and with sharper attention."""
    options.require(mscale=None, mscale_all_dim=None)
    if base == 1:
        raise options.malformed("rope_theta", "above 1")

    def pair_that_turns(name: str, default: float) -> float:
        times = _positive(options, name, default)
        return width * _log(trained / (times * math.tau)) / (2 * _log(base))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if options.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    slowed = [(i - first) / (last - first or 0.001) for i in range(width // 2)]
    factor = _positive(options, "factor")
    gain = _positive(options, "attention_factor", 1 + 0.1 * _log(max(factor, 1)))
    return Rope(base, _blend(slowed, factor), gain * gain / math.sqrt(width))


_KINDS: dict[str, Callable[[Config, float, int, int], Rope]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}


def _blend(slowed: list[float], factor: float) -> tuple[float, ...]:
    """The stretch of each pair, from none at 0 and below to `factor` at 1 and above."""
    shares = (min(max(each, 0), 1) for each in slowed)
    return tuple(1 / (1 - share + share / factor) for share in shares)


def _positive(options: Config, name: str, default: float | None = None) -> float:
    if not (value := options.number(name, default)):
        raise options.malformed(name, "above 0")
    return value


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))
