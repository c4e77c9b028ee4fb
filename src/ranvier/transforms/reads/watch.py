"""Noting what a function reads around its trace, so that a stale trace is never used."""

import collections
import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence

from ranvier.transforms.reads.bytecode import assigned_in
from ranvier.transforms.reads.coverage import Coverage, covering
from ranvier.transforms.reads.findings import Findings
from ranvier.transforms.reads.places import ABSENT, Place, Reads
from ranvier.transforms.reads.search import Search

_SLOW_BYTES = 1 << 24


@contextlib.contextmanager
def watching(*roots: object) -> Iterator[Reads]:
    """The `Reads` of the code in `roots`, which this block traces. It is filled in at the end.

    What the block itself changes, such as a count of calls, is left out, or each trace would
    outdate the others. A value that it only sets up, in place of None, is watched.
    """
    reads, before = Reads(), Search(roots, skips_bulk=True).found
    if not (before.code or before.skipped):
        yield reads
        return
    noted = before.places()
    with covering() if before.skipped else contextlib.nullcontext() as coverage:
        yield reads
    written = _written(noted, before)
    assigned = frozenset(name for code in before.code for name in assigned_in(code, False))
    after = _places(functools.partial(Search, roots, assigned), coverage)
    places = [place for where, place in after.items() if where not in written]
    # An attribute that is made anew for each reader would always differ.
    reads.places = [place for place in places if not place.has_changed()]
    _warn_if_slow(reads.places)


def reachable(*roots: object) -> tuple[list[types.CodeType], list[object]]:
    """The user's code in `roots`, and the values that they hold or that the code can read."""
    found = Search(roots).found
    return found.code, list(found.met.values())


def _written(noted: dict[Hashable, Place], before: Findings) -> set[Hashable]:
    return {
        place.where
        for place in (*noted.values(), *before.lengths)
        if place.seen is not None and place.seen is not ABSENT and place.has_changed()
    }


def _places(search: Callable[..., Search], coverage: Coverage | None) -> dict[Hashable, Place]:
    """All that the lines which ran can read, and whatever is cheap to watch for the others."""
    if coverage is None or coverage.has_gaps:
        found = search().found
        return found.places() if found.code else {}
    cheap = search(skips_bulk=True).found
    read = search(lines=coverage.lines()).found
    if not (cheap.code or read.code):
        return {}
    reused = {place.where: place for reads in coverage.reused for place in reads.places}
    return reused | cheap.places() | read.places()


def _warn_if_slow(places: Sequence[Place]) -> None:
    costs = collections.Counter[str]()
    for place in places:
        costs[place.name] += place.cost
    if costs.total() > _SLOW_BYTES:
        warnings.warn(
            f"Traced code reads {costs.most_common(1)[0][0]}, so each call checks all of it for a "
            f"change. The checks take as long as comparing {costs.total() >> 20:,} MiB. Take what "
            "the code needs from it outside the function, make it a tensor there with rv.asarray, "
            "or pass it as an argument.",
            RuntimeWarning,
            stacklevel=1,
        )
