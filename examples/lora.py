"""Fine-tune a pretrained encoder with LoRA, to tell what a line of documentation is about.

The model is all-MiniLM-L6-v2, under the Apache 2.0 licence; the first run downloads its 90 MB. The
lines open the docstrings of five modules of Python's library, written by Python's contributors and
under the PSF licence. Each one's label is the subject of the module that it is in.
"""

import ast
import functools
import importlib.util
from pathlib import Path

import cyclopts
import numpy as np

from ranvier import data, nn, optim, pretrained, train

MODULES = {
    "archives": "tarfile",
    "logs": "logging",
    "mail": "mailbox",
    "networks": "ipaddress",
    "numbers": "_pydecimal",
}


def labelled_lines() -> dict[str, int]:
    """The first line of each function's docstring, with the number of its module."""
    lines = {}
    for label, module in enumerate(MODULES.values()):
        source = Path(importlib.util.find_spec(module).origin).read_bytes()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                lines.setdefault(text.splitlines()[0], label)
    return lines


def main(epochs: int = 4, rank: int = 8, folder: Path = Path("runs/lora")) -> None:
    """Train adapters and a new head on four lines in five, and measure on the others.

    Parameters
    ----------
    epochs
        Passes over the training lines.
    rank
        The rank of each adapter.
    folder
        Where the checkpoints go. A run that was stopped goes on from them.
    """
    base = pretrained.load("sentence-transformers/all-MiniLM-L6-v2", labels=list(MODULES))
    model, weights = nn.lora(base.model, base.weights, rank)
    weights = weights.unfreeze("pooler", "head")
    print(weights)

    lines = labelled_lines()
    examples = list(zip(base.tokenize(list(lines)), lines.values(), strict=True))
    held_out, training = examples[::5], [each for n, each in enumerate(examples) if n % 5]
    batches = data.batches(tuple(map(list, zip(*training, strict=True))), 16, shuffle=True)
    loss = functools.partial(nn.losses.categorical_cross_entropy, from_logits=True)
    loop = train.trainer(model, loss, optim.adamw(2e-3)).checkpoint(folder, keep=1)
    state = loop.run(batches, weights, epochs=epochs, resume=True)
    for path in sorted(folder.glob("*.safetensors")):
        print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB")

    # Folded into the kernels, the adapters cost nothing, and the model is a plain BERT again.
    model, weights = nn.merge_lora(model, state.weights)
    ids, labels = map(list, zip(*held_out, strict=True))
    chosen = model.predict(weights, ids).argmax(axis=-1)
    print(f"Held-out lines: {len(labels)}")
    print(f"Share of the commonest subject: {100 * np.bincount(labels).max() / len(labels):.1f}%")
    print(f"Held-out accuracy: {100 * np.mean(chosen == labels):.1f}%")
    line = "Send a letter to everyone in the inbox."
    (scores,) = model.predict(weights, base.tokenize([line]))
    print(f"{line} -> {list(MODULES)[scores.argmax()]}")


if __name__ == "__main__":
    cyclopts.run(main)
