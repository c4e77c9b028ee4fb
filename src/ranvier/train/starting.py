"""Where a run starts: from a checkpoint, from a state it was given, or afresh."""

from typing import Any

from ranvier.core import tree
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.train import files, identity
from ranvier.train.checkpoints import Folder
from ranvier.train.feeds import Feed
from ranvier.train.placement import Placement
from ranvier.train.recipe import Options, Recipe
from ranvier.train.state import State, detached
from ranvier.train.validation import Validation


def find_start(
    recipe: Recipe, options: Options, feed: Feed, folder: Folder | None
) -> tuple[State, Placement]:
    """The first state of a run and where it lives. This also tells `folder` what run it is for."""
    task, saved = recipe.program.task, None
    if folder is not None and options.resume:
        saved = files.newest_good(folder.path)
    elif folder is not None and not options.overwrite:
        folder.require_unused(recipe.origin)

    state = recipe.origin if saved is None else saved.state
    held = tree.leaves(options.weights) if state is None else state._leaves
    placement = Placement([*(leaf for leaf in held if isinstance(leaf, Tensor)), *feed.tensors()])

    def next_batch(epoch: int, iteration: int, step: int) -> Tree:
        feed.go_to(epoch, iteration, step, placement)
        return feed.example() if feed.ready(iteration) else None

    if state is None:
        state = State(task.start(next_batch(0, 0, 0), options.weights))
    elif saved is None:
        is_over = options.epochs is not None and state.epoch >= options.epochs
        batch = None if is_over else next_batch(state.epoch, state.iteration, state.step)
        state = state.replace(carry=task.adopt(state.carry, batch))._evolve(halted=False)

    if folder is not None and saved is not None:
        folder.settings = _checked_settings(recipe, options, saved, folder)
        folder.set_aside_after(state)
    elif folder is not None:
        folder.settings = _settings(recipe, options)
        if feed.layout is not None:
            folder.settings |= identity.of_step(recipe.program, state, feed.layout)

    running = state._running._replace(tensors=placement.resident(state._running.tensors))
    placed = detached(state)._evolve(_leaves=placement.resident(state._leaves), _running=running)
    return placed, placement


def _settings(recipe: Recipe, options: Options) -> dict[str, Any]:
    settings = recipe.program.task.settings(options.weights)
    settings |= identity.of_data(options.batches, "data")
    for handler in recipe.handlers:
        if isinstance(handler, Validation):
            settings |= identity.of_data(handler.batches, f"{handler.name} data")
    return settings


def _checked_settings(
    recipe: Recipe, options: Options, saved: files.Checkpoint, folder: Folder
) -> dict[str, Any]:
    settings = _settings(recipe, options)
    identity.check(saved.settings, settings, folder.path)
    # Only now: another model or optimizer might not even trace with this carry.
    if layout := identity.recorded_layout(saved.settings, folder.path):
        traced = identity.of_step(recipe.program, saved.state, layout)
        identity.check(saved.settings, traced, folder.path)
    return saved.settings | settings
