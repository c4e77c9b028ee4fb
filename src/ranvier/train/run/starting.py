"""Where a run starts: from a checkpoint, from a state it was given, or afresh."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ranvier.core import tree
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.data.matching import Matcher
from ranvier.train.carry import with_wide_buffers
from ranvier.train.checkpoints import identity
from ranvier.train.feeds.base import Feed
from ranvier.train.handlers.validation import Validation
from ranvier.train.placement import Placement
from ranvier.train.recipe import Options, Recipe
from ranvier.train.run import column_names as naming
from ranvier.train.state import State, detached

if TYPE_CHECKING:
    from ranvier.train.checkpoints.files import Checkpoint
    from ranvier.train.checkpoints.folder import Folder


class Origin(NamedTuple):
    """What a run goes on from, if anything, and so what its data must be matched to."""

    saved: Checkpoint | None
    state: State | None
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
        state = state.replace(carry=with_wide_buffers(state.carry))
        saved = None if saved is None else saved._replace(state=state)
    weights = options.weights if state is None else state.weights
    matcher = naming.matcher_for(recipe.definition.task, weights, saved.state if saved else None)
    return Origin(saved, state, matcher)


def find_start(
    recipe: Recipe, options: Options, feed: Feed, folder: Folder | None, origin: Origin
) -> tuple[State, Placement, Recipe]:
    """The first state of a run, where it lives, and the recipe with its validation data matched.

    This also tells `folder` what run it is for.
    """
    task, (saved, state, matcher) = recipe.definition.task, origin
    held = tree.leaves(options.weights) if state is None else state._leaves
    tensors = [leaf for leaf in held if isinstance(leaf, Tensor)]
    placement = recipe.strategy.placement([*tensors, *feed.tensors()])

    def next_batch(epoch: int, iteration: int, position: int) -> Tree:
        feed.go_to(epoch, iteration, position, placement)
        return matcher.labelled(feed.example()) if feed.ready(iteration) else None

    if state is None:
        batch = next_batch(0, 0, 0)
        state = State(with_wide_buffers(task.start(batch, options.weights)))
        state = naming.named(state, task, batch, matcher, options.batches)
    elif saved is None:
        is_over = options.epochs is not None and state.epoch >= options.epochs
        position = state.step - state._source_start
        batch = None if is_over else next_batch(state.epoch, state.iteration, position)
        state = state.replace(carry=task.adopt(state.carry, batch))._evolve(halted=False)
        state = naming.named(state, task, batch, matcher, options.batches)

    kept = naming.matcher_for(task, state.weights)
    handlers = [
        h.matched(matcher.joined(kept)) if isinstance(h, Validation) else h for h in recipe.handlers
    ]
    recipe = recipe._replace(handlers=tuple(handlers))
    if folder is not None:
        folder.begin(recipe, options, saved or state, feed.types)

    running = state._running._replace(tensors=placement.resident(state._running.tensors))
    placed = detached(state)._evolve(
        _leaves=placement.resident(state._leaves), _running=running, _bookmark=feed.bookmark
    )
    recipe.strategy.meet(lambda: _facts(recipe, options, placed))
    return placed, placement, recipe


def _facts(recipe: Recipe, options: Options, state: State) -> dict[str, object]:
    """What the processes of one run must agree on."""
    return {
        "loop or data": identity.declared(recipe, options),
        "metrics": [watch.name for watch in recipe.definition.watches],
        "epochs or iterations": (options.epochs, options.iterations),
        "starting state": (state.step, state.epoch, list(state._leaves)),
    }
