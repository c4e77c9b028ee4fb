"""Between the names that weights keep, by input and output, and the places in a run's batches."""

import dataclasses
from typing import Any

from ranvier import data
from ranvier.core import intake
from ranvier.core.columns import Columns, require_distinct
from ranvier.core.structure import Path
from ranvier.core.tree import Tree
from ranvier.data.matching import Matcher
from ranvier.nn import Weights
from ranvier.nn.graph.feeding import names_for, sole_input, wanted_columns
from ranvier.nn.names import NO_NAMES
from ranvier.train import carry as carries
from ranvier.train.feeds.base import Source
from ranvier.train.record import StateRecord
from ranvier.train.step.task import Task

# The key of `state.memory` for columns that no weights keep, and that a resume could not find anew.
_COLUMNS = "columns of the data"


def matcher_for(task: Task, weights: Any, resumed: StateRecord | None = None) -> Matcher:
    """What the data of a run must be matched to, if it starts from `weights`."""
    names = weights.names if isinstance(weights, Weights) else NO_NAMES
    columns: dict[Path, Columns] = {} if resumed is None else dict(resumed.memory.get(_COLUMNS, {}))
    if task.model is None:  # What a custom step gives its model is not known.
        return Matcher(columns, {}, orders=dict(names.inputs).values())
    plan = task.model.plan
    for name, wanted in wanted_columns(plan, names).items():
        columns[0, name] = wanted
        if name == sole_input(plan):
            columns[0,] = wanted
    columns |= {_target_path(output): wanted for output, wanted in names.targets}
    return Matcher(columns, {_target_path(output): wanted for output, wanted in names.classes})


def named(
    state: StateRecord, task: Task, batch: Tree, matcher: Matcher, source: Source
) -> StateRecord:
    """`state` with the names of `batch`, the first of `source`, where it has none."""
    carry = state.carry
    if task.model is not None and task.learns and batch is not None:
        weights, (x, y, *_) = carry["weights"], batch
        targets = y if isinstance(y, dict) else {"": y}
        columns = {output: own for output in targets if (own := intake.columns_of(targets[output]))}
        for own in columns.values():
            require_distinct(own, own, "the targets")
        classes = {o: own for o in targets if (own := matcher.classes.get(_target_path(o)))}
        inputs = dict(names_for(task.model.plan, x).inputs)
        if isinstance(source, data.Batches) and not source.is_mapped:
            # A batch of examples that are frames has more axes than a frame, and so has no names.
            for name in task.model.plan.inputs:
                path = (0, name) if isinstance(x, dict) else (0,)
                if path in matcher.columns and (
                    len(path) > 1 or name == sole_input(task.model.plan)
                ):
                    inputs.setdefault(name, matcher.columns[path])
        names = weights.names.filled(inputs=inputs, targets=columns, classes=classes)
        if names:
            weights = dataclasses.replace(weights, names=names)
            state = state.with_carry(carries.with_weights(carry, weights))
    if not isinstance(source, data.Batches | list | tuple):
        kept = matcher_for(task, state.weights).columns
        if others := {path: own for path, own in matcher.columns.items() if path not in kept}:
            state = state.remembering(_COLUMNS, others)
    return state


def _target_path(output: str) -> Path:
    return (1, output) if output else (1,)
