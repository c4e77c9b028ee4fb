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
from ranvier.nn.graph.feeding import encoders_of, names_for, sole_input, wanted_columns
from ranvier.nn.graph.plan import Plan
from ranvier.nn.names import NO_NAMES
from ranvier.train import carry as carries
from ranvier.train.feeds.base import Source
from ranvier.train.record import StateRecord
from ranvier.train.step.task import Task

# The keys of `state.memory` for names that no weights keep, and that a resume could not find anew.
_COLUMNS = "columns of the data"
_CLASSES = "classes of the data"


def matcher_for(
    task: Task, weights: Any, origin: StateRecord | None = None, is_resumed: bool = False
) -> Matcher:
    """What the data of a run must be matched to, if it starts from `weights` or `origin`."""
    names = weights.names if isinstance(weights, Weights) else NO_NAMES
    memory = {} if origin is None else origin.memory
    columns: dict[Path, Columns] = dict(memory.get(_COLUMNS, {}) if is_resumed else {})
    if task.model is None:  # What a custom step gives its model is not known.
        return Matcher(columns, memory.get(_CLASSES, {}), dict(names.inputs).values(), learns=True)
    plan = task.model.plan
    columns |= _by_input_path(plan, wanted_columns(plan, names))
    columns |= {_target_path(output): wanted for output, wanted in names.targets}
    classes = {_target_path(output): wanted for output, wanted in names.classes}
    encoders = _by_input_path(plan, encoders_of(plan))
    return Matcher(columns, classes, encoders=encoders, learns=task.learns, for_model=True)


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
        task.check_classes(classes)
        inputs = dict(names_for(task.model.plan, x).inputs)
        if not (isinstance(source, data.Batches) and source.is_mapped):
            # A batch of examples that are frames has more axes than a frame, and so has no names.
            given = x if isinstance(x, dict) else {sole_input(task.model.plan): x}
            for name in task.model.plan.inputs.keys() & given.keys():
                own = matcher.columns.get((0, name) if isinstance(x, dict) else (0,))
                if own and getattr(given[name], "shape", ())[-1:] == (len(own),):
                    inputs.setdefault(name, own)
        names = weights.names.filled(inputs=inputs, targets=columns, classes=classes)
        if names:
            weights = dataclasses.replace(weights, names=names)
            state = state.with_carry(carries.with_weights(carry, weights))
    is_lazy = not isinstance(source, data.Batches | list | tuple)
    if is_lazy or (isinstance(source, data.Batches) and source.has_dataset):
        kept = matcher_for(task, state.weights).columns
        if others := {path: own for path, own in matcher.columns.items() if path not in kept}:
            state = state.remembering(_COLUMNS, others)
        if task.model is None and matcher.classes:
            state = state.remembering(_CLASSES, dict(matcher.classes))
    return state


def _by_input_path(plan: Plan, by_input: dict[str, Any]) -> dict[Path, Any]:
    paths: dict[Path, Any] = {(0, name): value for name, value in by_input.items()}
    sole = sole_input(plan)
    return paths | {(0,): by_input[sole]} if sole in by_input else paths


def _target_path(output: str) -> Path:
    return (1, output) if output else (1,)
