"""all-MiniLM-L6-v2: batches of fixed shapes, and a corpus of texts of unequal length.

Every contender's vectors are checked against those of ONNX Runtime in float32. In int8,
`cosine_gap` is 1 less their mean cosine, and `weights_share` is of float32's memory.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.inference import with_onnx_runtime as ort
from benchmarks.inference.materials import MINILM, corpus, prose, weight_bytes
from benchmarks.worker import Figures, best_seconds, seconds

SHAPES = ((1, 16), (8, 32), (32, 64))
# The peer's time is that of its best form of the model, and its best number of texts in a batch.
_PEER_FORMS = {"float32": ("fused", "float32"), "int8": ("int8",)}
_PEER_BATCHES = (1, 8, 32)
_CHECKED_TEXTS = 32


def shapes(contender: str, budget: float) -> Figures:
    """The hidden states of batches of ids."""
    reference = partial(ort.hidden_states, ort.minilm("float32"))
    if contender == "onnxruntime":
        ways = [partial(ort.hidden_states, ort.minilm(form)) for form in _PEER_FORMS["float32"]]
    else:
        ways = [_hidden_states()]
    figures = {}
    for rows, steps in SHAPES:
        ids = prose(MINILM, rows, steps)
        np.testing.assert_allclose(reference(ids), ways[0](ids), atol=1e-4)
        figures[f"{rows}x{steps}_s"] = min(best_seconds(partial(way, ids), budget) for way in ways)
    return figures


def whole_corpus(contender: str, precision: str, budget: float) -> Figures:
    """From all the texts to their vectors, in one call."""
    texts, figures = corpus(), {}
    if contender == "onnxruntime":
        sessions = map(ort.minilm, _PEER_FORMS[precision])
        ways = [partial(ort.Embedder(each, n), texts) for each in sessions for n in _PEER_BATCHES]
        share = ort.minilm_file(precision).stat().st_size / ort.minilm_file().stat().st_size
    else:
        from ranvier import pretrained

        wide = pretrained.load(MINILM)
        encoder = wide if precision == "float32" else wide.quantize(precision)
        ways = [partial(encoder.embed, texts)]
        share = weight_bytes(encoder.weights) / weight_bytes(wide.weights)
    vectors = ways[0]()
    if precision == "float32":
        _check(texts, vectors)
    else:
        cosines = np.sum(vectors * ort.Embedder(ort.minilm("float32"), 1)(texts), axis=1)
        figures = {"cosine_gap": 1 - float(cosines.mean()), "weights_share": share}
    return {"corpus_s": min(best_seconds(way, budget) for way in ways)} | figures


def one_by_one(contender: str, budget: float) -> Figures:
    """One text a call. `first_run` starts from an empty cache, and `run` is the same again."""
    texts, vectors = corpus(), []
    if contender == "onnxruntime":
        embed = ort.Embedder(ort.minilm("fused"), 1)
    else:
        from ranvier import compile_stats, pretrained

        embed = pretrained.load(MINILM).embed

    def run() -> None:
        vectors[:] = [embed([text])[0] for text in texts]

    figures = {"first_run_s": seconds(run), "run_s": best_seconds(run, budget)}
    _check(texts, np.array(vectors))
    return figures | ({} if contender == "onnxruntime" else {"compiles": compile_stats().compiles})


def _hidden_states() -> Callable[[np.ndarray], np.ndarray]:
    from ranvier import pretrained

    encoder = pretrained.load(MINILM)
    return partial(encoder.model.predict, encoder.weights)


def _check(texts: list[str], vectors: np.ndarray) -> None:
    expected = ort.Embedder(ort.minilm("float32"), 1)(texts[:_CHECKED_TEXTS])
    np.testing.assert_allclose(vectors[:_CHECKED_TEXTS], expected, atol=1e-5)
