"""What a run is made of, so that a resume can tell whether it is the same run.

Later releases read these settings, so their names and values are part of the file format. They are
made of public names and arguments alone. The exception is users' code, which may read anything and
so is known by the graph that it traces to. Only the Ranvier that made that graph holds a run to it.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ranvier import data, storage
from ranvier.core import installation, tracing, tree
from ranvier.core.errors import ArgumentError, printable
from ranvier.core.spec import Spec
from ranvier.optim import remainders
from ranvier.storage.errors import quoted
from ranvier.train.checkpoints.files import Checkpoint
from ranvier.train.checkpoints.own_handlers import OwnHandlers
from ranvier.train.feeds.base import BatchTypes, Source
from ranvier.train.feeds.iterables import flatten_batch
from ranvier.train.options import TRAINING, Options
from ranvier.train.record import StateRecord
from ranvier.train.step.model_text import as_text, digest_of
from ranvier.train.step.traced import StepDefinition

EARLY_STOPPING = "early stopping"

# The types that users' code was traced for. The next batch may have other shapes, or not exist.
_BATCH = "batch"
_CARRY = "carry that init makes"
_TRACE = "trace"
_WEIGHTS = "choice of starting weights"
_OWN_CODE = "your own step, loss, model layer or optimizer schedule, or a value that it uses"
_TRACING_PACKAGES = ("core", "transforms", "ops", "nn", "optim", "train")
_LONGEST_SHOWN = 600


class RunInputs(NamedTuple):
    """All that a run is given which has a say in its result, but for the user's handlers."""

    definition: StepDefinition
    options: Options
    #: The state given to `from_state`.
    origin: StateRecord | None
    #: The batches of each validation pass, by its name.
    validation: dict[str, Source]
    #: The settings of the built-in handlers.
    handlers: dict[str, str]


def of_new_run(inputs: RunInputs, state: StateRecord, types: BatchTypes | None) -> dict[str, Any]:
    """The settings of a run that starts from `state`, on a batch of these types."""
    settings = {_WEIGHTS: "not given"} | declared(inputs) | _of_start(inputs)
    if types is not None and inputs.definition.task.cache_key is None:
        texts = (" ".join([spec.dtype.name, *map(str, spec.shape)]) for spec in types.batch)
        settings[_BATCH] = types.structure.unflatten(texts)
        settings[_CARRY] = _carry_types(inputs, types)
        settings[_TRACE] = _trace(inputs.definition, state, types)
    return settings


def of_resumed_run(
    inputs: RunInputs, own: OwnHandlers | None, saved: Checkpoint, folder: Path
) -> dict[str, Any]:
    """The settings of a run that goes on from `saved`. It is an error if they are another run's."""
    recorded, settings = saved.settings, declared(inputs)
    settings |= {name: v for name, v in _of_start(inputs).items() if name in recorded}
    types = None
    if _BATCH in recorded:
        with storage.interpreting(folder):
            types = _batch_types(recorded[_BATCH])
        if recorded.get("kind of loop") == settings["kind of loop"]:
            made = _carry_types(inputs, types)
            settings[_CARRY] = _as_saved(made, recorded.get(_CARRY, {}))
    causes = [
        f"the {name} differs{_contrast(recorded[name], value)}"
        for name, value in settings.items()
        if name in recorded and recorded[name] != value
        if name != EARLY_STOPPING or saved.state.halted or not _waits_longer(recorded[name], value)
    ]
    # Only if all else agrees: another model or optimizer might not even trace with this carry.
    if not causes and types is not None:
        with storage.interpreting(folder):
            digest, library = recorded[_TRACE]["digest"], recorded[_TRACE]["library"]
        now = settings[_TRACE] = _trace(inputs.definition, saved.state, types)
        if now["digest"] != digest and now["library"] == library:
            causes.append(f"the traced step ({_OWN_CODE}) differs")
        elif now["digest"] != digest:
            message = (
                f"The checkpoint in {quoted(folder)} is from another release of Ranvier, so a "
                f"change in {_OWN_CODE}, would go unnoticed. Going on from it."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=tracing.user_level())
    if own is not None:
        with storage.interpreting(folder):
            causes += own.take_up(recorded, saved.state)
    if causes:
        if own is not None:
            own.undo()
        raise ArgumentError(
            f"Cannot resume from {quoted(folder)}, which is the folder of a different run:\n"
            + "".join(f"  {printable(cause)}\n" for cause in causes)
            + "To go on regardless, use loop.from_state(train.load_state(folder)) without "
            "resume=True. To start afresh, use another folder or overwrite=True."
        )
    return recorded | settings


def declared(inputs: RunInputs) -> dict[str, Any]:
    """The settings that the loop and its data declare, as text."""
    given = inputs.definition.task.settings(inputs.options.weights) | inputs.handlers
    given["number of iterations"] = inputs.options.iterations
    given |= _of_data(inputs.options.batches, TRAINING)
    for name, batches in inputs.validation.items():
        given |= _of_data(batches, f"{name} data")
    return {name: _as_setting(value) for name, value in given.items()}


def _waits_longer(then: object, now: str) -> bool:
    """Whether early stopping only has more patience, so that it would not have halted either."""
    old, new = (re.split(r"(?<=patience=)(\d+)", str(text)) for text in (then, now))
    pairs = zip(old[1::2], new[1::2], strict=True)
    return old[::2] == new[::2] and all(int(before) <= int(after) for before, after in pairs)


def _of_start(inputs: RunInputs) -> dict[str, str]:
    """What the run is told to start from. A resume may leave that out, or give a later state."""
    if (origin := inputs.origin) is not None:
        name = f"state given to from_state, at step {origin.step} of epoch {origin.epoch + 1},"
        return {name: digest_of(tree.leaves(origin.carry))}
    weights = inputs.options.weights
    return {} if weights is None else {_WEIGHTS: digest_of(tree.leaves(weights))}


def _as_setting(value: Any) -> str | dict[str, str]:
    if isinstance(value, dict):
        return value
    return value if isinstance(value, str) else as_text(value)


def _of_data(source: Source, prefix: str) -> dict[str, Any]:
    """The settings of a source of batches. What a lazy one gives is in its ledger."""
    if isinstance(source, data.Batches):
        facts: Mapping[str, Any] = {"kind": "data.batches", **source.identity()}
    elif isinstance(source, list | tuple):
        contents = digest_of(tensor for batch in source for tensor in flatten_batch(batch)[0])
        facts = {"kind": "list", "length": len(source), "contents": contents}
    else:
        facts = {"kind": "iterable"}
    return {f"{prefix}'s {name}": value for name, value in facts.items()}


def _carry_types(inputs: RunInputs, types: BatchTypes) -> dict[str, str]:
    return inputs.definition.task.carry_types(types.structure.unflatten(types.batch))


def _as_saved(types: dict[str, str], saved: dict[str, str]) -> dict[str, str]:
    """`types`, but for a checkpoint's half-precision buffers and its lack of remainders.

    `init` makes the first float32, and adds the second.
    """
    if not any(f"{remainders.ENTRY}/" in path for path in saved):
        types = {path: own for path, own in types.items() if f"{remainders.ENTRY}/" not in path}
    return types | {
        path: old
        for path, old in saved.items()
        if "buffers/" in path and re.sub(r"^b?float16", "float32", old) == types.get(path)
    }


def _trace(definition: StepDefinition, state: StateRecord, types: BatchTypes) -> dict[str, str]:
    specs = tuple(leaf.spec for leaf in state.leaves)
    digest = definition.traced(False, state.structure, specs, types).digest()
    return {"digest": digest, "library": _library()}


def _batch_types(batch: Any) -> BatchTypes:
    types, structure = tree.flatten(batch)
    specs = [Spec(tuple(map(int, sizes)), dtype) for dtype, *sizes in map(str.split, types)]
    return BatchTypes(structure, tuple(specs))


def _library() -> str:
    """A hash of the code that shapes a trace."""
    return installation.code_digest(*_TRACING_PACKAGES)


def _contrast(then: object, now: object) -> str:
    if isinstance(then, dict) and isinstance(now, dict):
        part = next(name for name in now | then if then.get(name) != now.get(name))
        return f" at {part}{_contrast(then.get(part, 'absent'), now.get(part, 'absent'))}"
    is_digest = isinstance(now, str) and now.isalnum() and len(now) >= 32
    if is_digest or max(len(str(then)), len(str(now))) > _LONGEST_SHOWN:
        return ""
    return f": it was {then}, and is now {now}"
