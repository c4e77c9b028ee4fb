"""Greedy generation: SmolLM2 beside llama.cpp, and distilgpt2 beside ONNX Runtime.

Each time is for one token, and covers all from the prompt's text to the new text. That must be the
text of transformers in float32. `first_run` starts from an empty cache, with the model loaded.
"""

import hashlib
import json
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.inference import with_llama_cpp, with_onnx_runtime
from benchmarks.inference.materials import (
    DISTILGPT2,
    SMOLLM,
    prepared,
    prose,
    tokenizer_of,
    weight_bytes,
)
from benchmarks.worker import Figures, best_seconds, seconds

# The model is so sure how this goes on that no precision changes a token.
_COUNTING = "1, 2, 3, 4, 5, 6,"
_NEW_TOKENS, _LONG_PROMPT = 64, 256
_SEQUENCES, _SHORT_PROMPT = 8, 16
_PERPLEXITY_ROWS = 4

#: From prompts and a number of tokens, the texts that follow.
Writer = Callable[[list[str], int], list[str]]


def tokens(contender: str, precision: str, budget: float) -> Figures:
    """SmolLM2 writes 64 tokens, with weights in "bfloat16" or "int8"."""
    write = _smollm(contender, precision)
    return _timed(write, SMOLLM, [_COUNTING], _NEW_TOKENS, _NEW_TOKENS, budget)


def prompt(contender: str, budget: float) -> Figures:
    """SmolLM2 reads 256 tokens, in float32."""
    prompts = _prompts(SMOLLM, 1, _LONG_PROMPT)
    return _timed(_smollm(contender, "float32"), SMOLLM, prompts, 1, _LONG_PROMPT, budget)


def batch(contender: str, budget: float) -> Figures:
    """distilgpt2 writes 64 tokens after each of eight prompts, in float32."""
    write = with_onnx_runtime.gpt2_writer() if contender == "onnxruntime" else _ours(DISTILGPT2)
    prompts = _prompts(DISTILGPT2, _SEQUENCES, _SHORT_PROMPT)
    return _timed(write, DISTILGPT2, prompts, _NEW_TOKENS, _SEQUENCES * _NEW_TOKENS, budget)


def quality(budget: float) -> Figures:
    """SmolLM2 in int8: the rise in its perplexity on prose, and its share of float32's memory."""
    from ranvier import nn, pretrained

    ids = prose(SMOLLM, _PERPLEXITY_ROWS, _LONG_PROMPT)

    def surprise(writer: pretrained.Pretrained) -> float:
        logits = (writer.model.predict(writer.weights, row[None])[0] for row in ids)
        loss = partial(nn.losses.categorical_cross_entropy, from_logits=True)
        return np.mean([float(loss(row[1:], x[:-1])) for row, x in zip(ids, logits, strict=True)])

    wide = _widened(pretrained.load(SMOLLM))
    narrow = wide.quantize("int8")
    return {
        "perplexity_ratio": float(np.exp(surprise(narrow) - surprise(wide))),
        "weights_share": weight_bytes(narrow.weights) / weight_bytes(wide.weights),
    }


def _timed(
    write: Writer, model: str, prompts: list[str], new: int, counted: int, budget: float
) -> Figures:
    expected = _reference(model, prompts, new)

    def run() -> None:
        if (texts := write(prompts, new)) != expected:
            raise AssertionError(f"The texts are {texts}, but transformers writes {expected}.")

    return {"first_run_s": seconds(run), "token_s": best_seconds(run, budget) / counted}


def _smollm(contender: str, precision: str) -> Writer:
    return (
        with_llama_cpp.writer(precision) if contender == "llama.cpp" else _ours(SMOLLM, precision)
    )


def _ours(model: str, precision: str = "float32") -> Writer:
    from ranvier import pretrained

    writer = pretrained.load(model)  # SmolLM2's file holds bfloat16.
    if precision != "bfloat16":
        writer = _widened(writer) if precision == "float32" else writer.quantize(precision)
    return writer.generate


def _widened(writer):
    import ranvier as rv

    return writer.replace(weights=rv.tree.map(lambda x: rv.astype(x, rv.float32), writer.weights))


def _prompts(model: str, rows: int, steps: int) -> list[str]:
    return tokenizer_of(model).decode_batch(prose(model, rows, steps).tolist())


def _reference(model: str, prompts: list[str], new: int) -> list[str]:
    def write(path) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        tokenizer = tokenizer_of(model)
        ids = torch.tensor([tokenizer.encode(text).ids for text in prompts])
        options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False}
        made = network.generate(ids, attention_mask=torch.ones_like(ids), **options)
        path.write_text(json.dumps(tokenizer.decode_batch(made[:, ids.shape[1] :].tolist())))

    digest = hashlib.sha256(json.dumps([model, prompts, new]).encode()).hexdigest()[:16]
    return json.loads(prepared(f"texts-{digest}.json", write).read_text())
