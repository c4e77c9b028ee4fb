"""Writing a folder in the format of transformers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ranvier import nn
from ranvier.core.errors import ArgumentError
from ranvier.nn.weights import quantized_paths
from ranvier.pretrained.checkpoint import QUANTIZED, stored_arrays
from ranvier.pretrained.repository import DESCRIPTIONS, WEIGHTS
from ranvier.pretrained.source import Source
from ranvier.storage import write_atomically
from ranvier.storage.arrays import canonical
from ranvier.storage.errors import StrPath, accessing, quoted
from ranvier.storage.safetensors_files import serialize


def save(folder: StrPath, source: Source, model: nn.Model, weights: nn.Weights) -> None:
    """Write the weights, and the files that describe the model."""
    if model.plan.adapters:
        model, weights = nn.merge_lora(model, weights)
    if model.mixed_precision(None) != source.network.model:
        raise ArgumentError(
            "The layers of this model were changed, so its config.json would not describe it. "
            "Write it with nn.save(path, model, weights)."
        )
    arrays = stored_arrays(source.network, weights, source.spare)
    checkpoints: dict[str, Mapping[str, Any]] = {WEIGHTS: arrays, **source.files.tensors}
    # transformers casts every tensor to the dtype that the configuration names.
    kinds = {array.dtype.name for array in arrays.values() if array.dtype.kind not in "biu"}
    config = source.config.changed(
        dtype=kinds.pop() if len(kinds) == 1 else "float32",
        torch_dtype=None,
        quantization_config=QUANTIZED if quantized_paths(weights) else None,
    )
    contents = {name: x for name, x in source.files.contents.items() if name != "config.json"}
    # Last, so that a new folder is no model until it is whole.
    contents["config.json"] = json.dumps(config.options, indent=2, sort_keys=True).encode() + b"\n"
    with accessing(folder, "make the folder"):
        root = Path(folder).expanduser()
        _require_no_other_model(root, set(contents))
        for name in (*checkpoints, *contents):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, tensors in checkpoints.items():
        ordered = {key: canonical(np.asarray(tensor)) for key, tensor in tensors.items()}
        write_atomically(root / name, *serialize(root / name, {"format": "pt"}, ordered))
    for name, content in contents.items():
        write_atomically(root / name, content)


def _require_no_other_model(root: Path, written: set[str]) -> None:
    """A file that is left over, such as another tokenizer, would be read as part of this model."""
    found = {path.relative_to(root).as_posix() for x in DESCRIPTIONS for path in root.glob(x)}
    if foreign := sorted(found - written):
        raise ArgumentError(
            f"{quoted(root)} holds {', '.join(map(quoted, foreign))} of another model. Save to "
            "another folder, or remove that model first."
        )
    if (root / "config.json").is_symlink():
        raise ArgumentError(
            f"The files in {quoted(root)} are links, as in the Hub's cache, and saving would "
            "change what they lead to. Save to another folder."
        )
