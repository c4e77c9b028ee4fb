"""The form of an architecture: a model made of `nn`'s layers, and a table of its weights' names."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from ranvier.core.spec import Spec
from ranvier.nn import Layer, Model
from ranvier.pretrained.configuration import Config

#: What a model gives: hidden states, a logit for each label, or logits of the next token.
Task: TypeAlias = Literal["features", "classify", "generate"]


class Stored(NamedTuple):
    """Where a checkpoint keeps the tensors of one layer, or one tensor."""

    #: The name of the module or tensor. Each `{}` takes the next number in the layer's path.
    name: str
    #: The permutation that turns the stored kernel into ours.
    axes: tuple[int, ...] | None = None
    #: `(i, n)` if ours is the i-th of n equal parts of the last axis, after the permutation.
    part: tuple[int, int] = (0, 1)
    #: How many axes of size one the stored tensor has in front.
    leading: int = 0


def linear(name: str) -> Stored:
    """A `torch.nn.Linear`, whose kernel is `(out, in)`."""
    return Stored(name, (1, 0))


def convolution(name: str) -> Stored:
    """A `torch.nn.Conv2d`, whose kernel is `(out, in, height, width)`."""
    return Stored(name, (2, 3, 1, 0))


class Vision(NamedTuple):
    """What there is to know of a model that takes images, as `(batch, height, width, channels)`."""

    #: The kind of image processor, where the repository names none.
    processor: str
    #: Makes one vector of an image's hidden states.
    pool: Layer


@dataclasses.dataclass(frozen=True)
class Network:
    """An architecture, built for one configuration and task."""

    #: Layers under `head` are those that `load(labels=...)` makes afresh.
    model: Model
    #: An input, which settles the shapes of the weights.
    example: Spec
    #: By the path of a layer or tensor, with `{}` for each segment that is a number. A plain name
    #: is stored as it is here. Entries that the model lacks do no harm.
    names: Mapping[str, Stored | str]
    #: What the names of the body start with, such as "bert.". A checkpoint may leave it out.
    prefix: str
    #: The most tokens that the model takes. None if it takes no text.
    context: int | None = None
    #: The layer or block that gives the hidden states, if `embed` can find them under a head.
    hidden: str | None = None
    #: Globs for stored tensors that the model has no use for, but that `save` writes back.
    spare: tuple[str, ...] = ()
    #: Globs for stored tensors that say nothing new, such as causal masks. They are dropped.
    redundant: tuple[str, ...] = ()
    #: Stored tensors that are dropped if they equal the one that they are tied to, by name.
    copies: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: Layers that start afresh if a checkpoint that gets a new head lacks them.
    optional: tuple[str, ...] = ()
    #: None if the model takes no images.
    vision: Vision | None = None


class Architecture(NamedTuple):
    """One `model_type` of transformers."""

    build: Callable[[Config, Task], Network]
    #: The task of each class that `architectures` may name. The first class is the default, and
    #: the first that classifies is the one that `labels=` makes.
    classes: Mapping[str, Task]


def labels_of(config: Config) -> tuple[str, ...]:
    """The names of a classifier's outputs, in order."""
    if config.get("id2label") is None:
        return tuple(f"LABEL_{index}" for index in range(config.size("num_labels", 2)))
    names = config.section("id2label").options
    if not names or set(names) != set(map(str, range(len(names)))):
        raise config.malformed("id2label", "a name for each number from 0 up")
    return tuple(str(names[str(index)]) for index in range(len(names)))
