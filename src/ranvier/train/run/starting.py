"""Where a run starts: from a checkpoint, from a state it was given, or afresh."""

from typing import Any, NamedTuple

from ranvier import data
from ranvier.core import tree
from ranvier.core.dtypes import is_half
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.data.matching import Matcher
from ranvier.nn import Model
from ranvier.nn.graph.batch_axes import needs_a_look
from ranvier.nn.graph.feeding import by_name
from ranvier.train.carry import with_wide_buffers
from ranvier.train.checkpoints import identity
from ranvier.train.checkpoints.files import Checkpoint
from ranvier.train.checkpoints.folder import Folder
from ranvier.train.feeds.base import Feed
from ranvier.train.handlers.validation import Validation
from ranvier.train.options import Options
from ranvier.train.placement import Placement
from ranvier.train.record import StateRecord
from ranvier.train.run import column_names
from ranvier.train.run.classes import ClassSearch
from ranvier.train.run.recipe import Recipe
from ranvier.train.step.objective import split_batch


class Origin(NamedTuple):
    """What a run goes on from, if anything, and so what its data must be matched to."""

    saved: Checkpoint | None
    state: StateRecord | None
    matcher: Matcher


def find_origin(recipe: Recipe, options: Options, folder: Folder | None) -> Origin:
    """All of a run's start that is known before its data is read."""
    saved = None
    recipe.strategy.meet()  # Another process may still be saving the last run's checkpoint.
    if folder is not None and options.resume:
        saved = folder.newest()
    elif folder is not None and not options.overwrite:
        folder.require_unused(recipe.origin)
    state = recipe.origin if saved is None else saved.state
    if state is not None:
        state = _with_wide_buffers(state)
        saved = None if saved is None else saved._replace(state=state)
    weights = options.weights if state is None else state.weights
    matcher = column_names.matcher_for(recipe.definition.task, weights, state, saved is not None)
    return Origin(saved, state, matcher)


def find_start(
    recipe: Recipe, options: Options, feed: Feed, folder: Folder | None, origin: Origin
) -> tuple[StateRecord, Placement, Recipe]:
    """The first state of a run, where it lives, and the recipe with its validation data matched.

    This also tells `folder` what run it is for.
    """
    task, (saved, state, matcher) = recipe.definition.task, origin
    held = tree.leaves(options.weights) if state is None else state.leaves
    tensors = [leaf for leaf in held if isinstance(leaf, Tensor)]
    placement = recipe.strategy.placement([*tensors, *feed.tensors()])

    def next_batch(epoch: int, iteration: int, position: int) -> Tree:
        feed.go_to(epoch, iteration, position, placement)
        return matcher.labelled(feed.example()) if feed.ready(iteration) else None

    def with_all_classes(batch: Tree, weights: Any, place: tuple[int, int, int]) -> Tree:
        """`batch`, read again if there are more classes to number its labels by."""
        search = ClassSearch(task, weights, batch, matcher, options)
        if search.is_done:
            return batch
        feed.close()
        search.run(place[0], placement)
        return next_batch(*place)

    if state is None:
        batch = next_batch(0, 0, 0)
        if task.model is None:  # Its `init` may read the labels. A model's needs only the inputs.
            batch = with_all_classes(batch, None, (0, 0, 0))
        state = _with_wide_buffers(StateRecord.first(task.start(batch, options.weights)))
        if task.model is not None:
            batch = with_all_classes(batch, state.weights, (0, 0, 0))
            _require_examples(task.model, state.weights, batch, options.batches)
        state = column_names.named(state, task, batch, matcher, options.batches)
    elif saved is None:
        is_over = options.epochs is not None and state.epoch >= options.epochs
        place = state.epoch, state.iteration, state.source_position
        batch = None if is_over else next_batch(*place)
        state = state.with_carry(task.adopt(state.carry, batch))._replace(halted=False)
        batch = with_all_classes(batch, state.weights, place)
        state = column_names.named(state, task, batch, matcher, options.batches)

    kept = column_names.matcher_for(task, state.weights)
    handlers = [
        h.matched(matcher.joined(kept)) if isinstance(h, Validation) else h for h in recipe.handlers
    ]
    recipe = recipe._replace(handlers=tuple(handlers))
    if folder is not None:
        folder.begin(recipe.inputs(options), recipe.own_handlers(), saved or state, feed.types)

    placed = state.detached()._replace(
        leaves=placement.resident(state.leaves), bookmark=feed.bookmark
    )
    recipe.strategy.meet(lambda: _facts(recipe, options, placed))
    return placed, placement, recipe


def _require_examples(model: Model, weights: Any, batch: Tree, source: object) -> None:
    """Refuse a first batch of the user's own making with one attention mask for all its examples.

    The steps take every input for rows of examples, so that no later padding can stop the run.
    """
    is_cut = isinstance(source, data.Batches) and not source.is_mapped
    if batch is not None and not is_cut and len(model.plan.inputs) > 1:
        x = split_batch(batch)[0]
        if needs_a_look(model.plan, by_name(model.plan, x, weights.names)):
            model.predict(weights, x)


def _with_wide_buffers(state: StateRecord) -> StateRecord:
    has_halves = any(is_half(leaf.dtype) for leaf in state.leaves)
    return state.with_carry(with_wide_buffers(state.carry)) if has_halves else state


def _facts(recipe: Recipe, options: Options, state: StateRecord) -> dict[str, object]:
    """What the processes of one run must agree on."""
    return {
        "loop or data": identity.declared(recipe.inputs(options)),
        "metrics": [watch.name for watch in recipe.definition.watches],
        "epochs or iterations": (options.epochs, options.iterations),
        "starting state": (state.step, state.epoch, list(state.leaves)),
    }
