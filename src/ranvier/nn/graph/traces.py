"""The work that equal models share: traces of inference, and surveys of their weights."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ranvier.core.cache import BoundedCache
from ranvier.core.dtypes import DType
from ranvier.nn.graph.execution import Survey, survey
from ranvier.nn.graph.feeding import specs_of
from ranvier.nn.graph.plan import Plan
from ranvier.nn.graph.prediction.predictor import Predictor
from ranvier.transforms.reads import Reads, watching

_shared: BoundedCache[Hashable, Traces] = BoundedCache(32)


def traces_for(plan: Plan, is_known: bool, cache_key: Hashable | None) -> Traces:
    """The traces of an equal model if there was one lately, else new ones."""
    if cache_key is None:
        return Traces(plan, is_known)
    return _shared.get(cache_key) or _shared.put(cache_key, Traces(plan, is_known))


class Traces:
    """What has been traced for one plan."""

    def __init__(self, plan: Plan, is_known: bool) -> None:
        self._plan = plan
        self._surveys: BoundedCache[Hashable, tuple[Survey, Reads]] = BoundedCache(8)
        self.predictor = Predictor(plan, is_known)

    def survey(self, example: Any, dtype: DType) -> Survey:
        """What the model needs and gives for inputs like `example`."""
        specs = specs_of(self._plan, example)
        key = (dtype, *sorted(specs.items()))
        found = self._surveys.get(key)
        if found is None or found[1].changed():
            with watching(self._plan) as reads:
                found = survey(self._plan, specs, dtype, debug=False), reads
            self._surveys.put(key, found)
        return found[0]
