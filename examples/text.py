"""Tell which part of Python's standard library a sentence describes.

The sentences are those of the library's docstrings, written by Python's contributors and under the
PSF licence. Each one's label is the package that it is in. They go in as lists of ids of unequal
length: nothing here pads them or makes a mask.
"""

import ast
import collections
import re
import sysconfig
from pathlib import Path

import cyclopts
import numpy as np

from ranvier import data, nn, optim, train

PACKAGES = ("asyncio", "email", "importlib", "logging", "multiprocessing", "unittest", "xml")
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def words_of(sentence: str) -> tuple[str, ...]:
    """The sentence's words, in lower case."""
    return tuple(re.findall(r"[a-z]+", sentence.lower()))


def docstrings() -> list[tuple[str, int]]:
    """Each distinct docstring, with the number of its package."""
    found = {}
    for label, package in enumerate(PACKAGES):
        folder = Path(sysconfig.get_path("stdlib"), package)
        for path in sorted({*folder.rglob("*.py")} - {*folder.glob("test/**/*.py")}):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, DOCUMENTED) and (text := ast.get_docstring(node)):
                    found.setdefault(text, label)
    return list(found.items())


def main(epochs: int = 8) -> None:
    """Train on the sentences of four docstrings in five, and measure on those of the others.

    Parameters
    ----------
    epochs
        Passes over the training sentences.
    """
    training, held_out = {}, {}
    for number, (text, label) in enumerate(docstrings()):
        for words in map(words_of, re.split(r"\.\s", text)):
            if len(words) >= 4 and words not in training and words not in held_out:
                (training if number % 5 else held_out)[words] = label

    counts = collections.Counter(word for words in training for word in words)
    common = [word for word, count in counts.items() if count > 1]
    ids = {word: number for number, word in enumerate(common, start=1)}  # 0 is any other word.

    def encoded(sentences):
        return [[ids.get(word, 0) for word in words] for words in sentences]

    model = (
        nn.Input("ids")
        >> nn.Embedding(len(ids) + 1, 64)
        >> nn.Dropout(0.5)
        >> nn.Conv(64, 3, padding="same", activation="relu")
        >> nn.GlobalMaxPool()
        >> nn.Dropout(0.5)
        >> nn.Dense(len(PACKAGES), activation="softmax")
    )
    loop = train.trainer(model, "categorical_cross_entropy", optim.adam(3e-3)).metric("accuracy")
    batches = data.batches((encoded(training), [*training.values()]), 32, shuffle=True)
    weights = loop.run(batches, epochs=epochs).weights

    labels = np.array([*held_out.values()])
    chosen = model.predict(weights, encoded(held_out)).argmax(axis=-1)
    print(f"Held-out sentences: {len(labels)}")
    print(f"Share of the commonest package: {100 * np.bincount(labels).max() / len(labels):.1f}%")
    print(f"Held-out accuracy: {100 * np.mean(chosen == labels):.1f}%")
    sentence = "Cancel the task and wait for the event loop to stop."
    (scores,) = model.predict(weights, encoded([words_of(sentence)]))
    print(f"{sentence} -> {PACKAGES[scores.argmax()]}")


if __name__ == "__main__":
    cyclopts.run(main)
