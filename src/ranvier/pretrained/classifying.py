"""From a classifier's logits to a score for each label."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from ranvier import nn
from ranvier.core.errors import ShapeError, UnsupportedError
from ranvier.pretrained.network import labels_of
from ranvier.pretrained.source import Source
from ranvier.storage.errors import quoted


def scorer(source: Source, model: nn.Model) -> nn.Model:
    """The model that gives probabilities, or for a regression the values themselves."""
    if source.task != "classify":
        raise UnsupportedError(
            f"{quoted(source.files.origin)} has no classification head. Load it with labels=[...] "
            "and fine-tune the head that this adds."
        )
    has_rivals = len(labels_of(source.config)) > 1
    activations = {
        "single_label_classification": "softmax" if has_rivals else "sigmoid",
        "multi_label_classification": "sigmoid",
        "regression": "linear",
    }
    chosen = source.config.choice("problem_type", "single_label_classification", activations)
    return model >> nn.Activation(chosen)


def ranked(source: Source, scores: NDArray[Any]) -> list[dict[str, float]]:
    """For each row, a dict from label to score, the highest first."""
    labels = labels_of(source.config)
    if scores.shape[1:] != (len(labels),):
        raise ShapeError(
            f"There are {len(labels)} labels, but the model gives shape {scores.shape}. For "
            "another head, load the model with labels=[...]."
        )
    results = []
    for row in scores.tolist():
        by_label = dict.fromkeys(labels, 0.0)
        for label, score in zip(labels, row, strict=True):
            by_label[label] += score  # ImageNet has two classes that are called "crane".
        results.append(dict(sorted(by_label.items(), key=lambda item: -item[1])))
    return results
