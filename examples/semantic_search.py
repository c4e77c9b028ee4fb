"""Find functions of Python's standard library by what they do, with a pretrained encoder.

The texts are the first paragraphs of the library's docstrings, written by Python's contributors and
under the PSF licence. The model, all-MiniLM-L6-v2 of Sentence Transformers, is under the Apache 2.0
licence, and is downloaded on first use (91 MB).
"""

import importlib
import inspect

import cyclopts
import numpy as np

from ranvier import pretrained

MODULES = ("heapq", "itertools", "math", "os", "random", "shutil", "statistics", "textwrap")


def summaries(modules: tuple[str, ...]) -> dict[str, str]:
    """The first paragraph of the docstring of each public function and class, by name."""
    return {
        f"{module}.{name}": " ".join(text.split("\n\n")[0].split())
        for module in modules
        for name, value in inspect.getmembers(importlib.import_module(module), callable)
        if not name.startswith("_") and (text := inspect.getdoc(value))
    }


def main(
    query: str = "erase a folder with everything in it",
    modules: tuple[str, ...] = MODULES,
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    count: int = 5,
) -> None:
    """Print the functions whose descriptions are nearest in meaning to a query.

    Parameters
    ----------
    query
        What the function should do.
    modules
        The modules to search.
    model
        An encoder's name on the Hugging Face Hub, or its folder.
    count
        How many to print.
    """
    encoder, texts = pretrained.load(model), summaries(modules)
    vectors, wanted = encoder.embed(texts.values()), encoder.embed(query)
    cosines = vectors @ wanted / (np.linalg.norm(vectors, axis=1) * np.linalg.norm(wanted))
    for cosine, name in sorted(zip(cosines, texts, strict=True), reverse=True)[:count]:
        print(f"{cosine:.2f}  {name}: {texts[name][:70]}")


if __name__ == "__main__":
    cyclopts.run(main)
