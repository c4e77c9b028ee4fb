"""From a name or a folder to a `Pretrained`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence

from ranvier.core.errors import ArgumentError
from ranvier.pretrained.architectures import BY_MODEL_TYPE
from ranvier.pretrained.checkpoint import QUANTIZED, read_weights
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.loaded import Pretrained
from ranvier.pretrained.network import Architecture, Task, labels_of
from ranvier.pretrained.repository import WEIGHTS, Repository
from ranvier.pretrained.source import Source


def load(
    name_or_folder: str | os.PathLike[str],
    revision: str | None = None,
    labels: Sequence[str] | None = None,
) -> Pretrained:
    """A model in the format of transformers, by its name on the Hugging Face Hub or from a folder.

    `revision` is a branch, a tag or a commit. `labels`, a list of names, puts a fresh
    classification head on the model. Downloads are cached, and nothing in them is executed. An
    architecture or option that Ranvier cannot reproduce is an error that names it.
    """
    names = None if labels is None else _checked(labels)
    repository = Repository(name_or_folder, revision)
    files = repository.files
    config = files.config("config.json")
    architecture = config.choice("model_type", None, BY_MODEL_TYPE)
    # These change any architecture: by the repository's own code, other weights or other options.
    config.require(auto_map={}, pruned_heads={}, add_cross_attention=False)
    if config.get("quantization_config") != QUANTIZED:
        config.require(quantization_config={})
    config.require(transformers_weights=WEIGHTS, configuration_files=[], per_layer_config={})
    config.require(attention_chunk_size=None, is_encoder_decoder=False)
    config.require(is_causal="generate" in architecture.classes.values())
    if names is not None:
        config = _with_labels(config, architecture, names)
    task = _task(config, architecture)
    network = architecture.build(config, task)
    weights, spare = read_weights(
        network, repository.tensors(), files.origin, new_head=names is not None
    )
    if task == "classify" and len(set(classes := labels_of(config))) == len(classes):
        # So that a loop numbers the classes of a folder as the head does.
        weights = dataclasses.replace(weights, names=weights.names.filled(classes={"": classes}))
    return Pretrained(network.model, weights, Source(files, config, task, network, spare))


def _checked(labels: Iterable[str]) -> list[str]:
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str | set | frozenset)
    names = list(labels) if is_list else []
    if not names or not all(isinstance(x, str) for x in names) or len(set(names)) < len(names):
        raise ArgumentError(
            f"labels is a list of different names, such as ['bad', 'good'], but is {labels!r}."
        )
    return list(map(str, names))


def _with_labels(config: Config, architecture: Architecture, labels: list[str]) -> Config:
    classifiers = [name for name, task in architecture.classes.items() if task == "classify"]
    if not classifiers:
        raise config.unsupported("model_type", "It has no classification head for labels=.")
    return config.changed(
        architectures=classifiers[:1],
        id2label={str(index): label for index, label in enumerate(labels)},
        label2id={label: index for index, label in enumerate(labels)},
        num_labels=None,
        problem_type=None,
    )


def _task(config: Config, architecture: Architecture) -> Task:
    match config.get("architectures") or list(architecture.classes):
        case [str(name), *_] if name in architecture.classes:
            return architecture.classes[name]
    advice = f"It supports {', '.join(architecture.classes)}."
    if "classify" in architecture.classes.values():
        advice += " With labels=, it puts a new head on the body of any other."
    raise config.unsupported("architectures", advice)
