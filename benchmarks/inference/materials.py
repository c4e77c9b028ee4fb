"""What the contenders share: the models, the texts, and a folder of files that are made once."""

import ast
import importlib
import os
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from ranvier.backends.native.target import current_target

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"

#: Every contender gets as many as Ranvier takes.
THREADS = current_target().threads
#: The most tokens of a text that MiniLM reads.
MOST_TOKENS = 256

_TEXTS, _LEAST_TOKENS = 300, 7
_MODULES = ("argparse", "calendar", "difflib", "inspect", "ipaddress", "mailbox", "tarfile")
_FOLDER = Path.home() / ".cache" / "ranvier-benchmarks"


def peer(module: str) -> ModuleType:
    """A peer's module. If it is missing, the process ends with a line that says so."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SystemExit(f"{error}. Install the peers with: pip install -e '.[bench]'") from None


def prepared(name: str, write: Callable[[Path], object]) -> Path:
    """The file of this name, which `write` makes unless an earlier run has."""
    path = _FOLDER / name
    if not path.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        write(unfinished := path.with_stem(f"{path.stem}-{os.getpid()}"))
        unfinished.replace(path)
    return path


def tokenizer_of(model: str) -> Tokenizer:
    """One that neither pads nor cuts."""
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def corpus() -> list[str]:
    """300 docstrings from the standard library, of 7 tokens or more."""
    texts = []
    for module in _MODULES:
        source = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_bytes()
        kinds = (ast.ClassDef, ast.FunctionDef)
        nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds))
        texts += filter(None, map(ast.get_docstring, nodes))
    tokenizer = tokenizer_of(MINILM)
    texts = [text for text in dict.fromkeys(texts) if len(tokenizer.encode(text)) >= _LEAST_TOKENS]
    return [texts[i] for i in np.random.default_rng(0).permutation(len(texts))[:_TEXTS]]


def prose(model: str, rows: int, steps: int) -> np.ndarray:
    """The ids of `rows` consecutive stretches of Python's language reference."""
    text = " ".join(topics["execmodel"].split() + topics["objects"].split())
    return np.reshape(tokenizer_of(model).encode(text).ids[: rows * steps], (rows, steps))


def weight_bytes(weights: object) -> int:
    """The memory of all tensors in Ranvier's weights."""
    from ranvier import tree

    return sum(leaf.spec.nbytes for leaf in tree.leaves(weights))
