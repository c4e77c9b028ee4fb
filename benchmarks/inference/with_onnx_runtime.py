"""ONNX Runtime, with all its graph optimisations: MiniLM as published, and distilgpt2 exported."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.inference.materials import (
    DISTILGPT2,
    MINILM,
    MOST_TOKENS,
    THREADS,
    peer,
    prepared,
    tokenizer_of,
)


def minilm_file(form: str = "float32") -> Path:
    """The published "float32" file, that with its attention "fused", or that in "int8"."""
    wide = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    def fuse(path: Path) -> None:
        optimizer = peer("onnxruntime.transformers.optimizer")
        optimizer.optimize_model(str(wide), "bert", opt_level=0).save_model_to_file(str(path))

    def quantize(path: Path) -> None:
        # With one scale for each weight, the vectors' mean cosine would be 0.96.
        peer("onnxruntime.quantization").quantize_dynamic(wide, path, per_channel=True)

    if form == "float32":
        return wide
    return prepared(f"minilm-{form}.onnx", fuse if form == "fused" else quantize)


def minilm(form: str):
    """A session of `minilm_file`."""
    return _session(minilm_file(form))


def hidden_states(session, ids: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """MiniLM's output for a batch."""
    mask = np.ones_like(ids) if mask is None else mask
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return session.run(None, inputs)[0]


class Embedder:
    """Embeds texts in batches of `size`, sorted by length and padded to the longest of each."""

    def __init__(self, session, size: int) -> None:
        self._session, self._size, self._tokenizer = session, size, tokenizer_of(MINILM)
        self._tokenizer.enable_truncation(MOST_TOKENS)

    def __call__(self, texts: list[str]) -> np.ndarray:
        rows = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        lengths = np.array([len(row) for row in rows])
        order, sums = np.argsort(lengths), []
        for chosen in np.split(order, range(self._size, len(rows), self._size)):
            mask = np.arange(lengths[chosen[-1]]) < lengths[chosen, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([rows[i] for i in chosen])
            states = hidden_states(self._session, ids, mask.astype(np.int64))
            sums.append((mask[:, None].astype(np.float32) @ states)[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def gpt2_writer() -> Callable[[list[str], int], list[str]]:
    """Greedy generation from prompts of equal length, with a cache of keys and values."""
    session = _session(prepared("distilgpt2.onnx", _export_gpt2))
    tokenizer, (_, *pasts) = tokenizer_of(DISTILGPT2), session.get_inputs()

    def write(prompts: list[str], count: int) -> list[str]:
        ids, made = np.array([each.ids for each in tokenizer.encode_batch_fast(prompts)]), []
        cache = [np.zeros((len(ids), x.shape[1], 0, x.shape[3]), np.float32) for x in pasts]
        for _ in range(count):
            inputs = {past.name: x for past, x in zip(pasts, cache, strict=True)}
            logits, *cache = session.run(None, inputs | {"ids": ids})
            made.append(ids := logits.argmax(axis=-1)[:, None])
        return tokenizer.decode_batch(np.concatenate(made, axis=1).tolist())

    return write


def _export_gpt2(path: Path) -> None:
    """The modules of transformers, with the cache as plain tensors and the last step's logits."""
    import torch
    from transformers import GPT2LMHeadModel

    network = GPT2LMHeadModel.from_pretrained(DISTILGPT2)
    body, heads, width = network.transformer, network.config.n_head, network.config.n_embd

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, ids, *pasts):
            start = pasts[0].shape[2]
            every = torch.arange(start + ids.shape[1])
            x, presents = body.wte(ids) + body.wpe(every[start:]), []
            hidden = torch.where(every <= every[start:, None], 0.0, -torch.inf)
            for block, *cached in zip(body.h, pasts[::2], pasts[1::2], strict=True):
                parts = block.attn.c_attn(block.ln_1(x)).split(width, dim=2)
                queries, *new = (p.reshape(*ids.shape, heads, -1).transpose(1, 2) for p in parts)
                keys, values = (torch.cat(pair, dim=2) for pair in zip(cached, new, strict=True))
                scores = queries @ keys.transpose(2, 3) * (width // heads) ** -0.5 + hidden
                mixed = (scores.softmax(dim=-1) @ values).transpose(1, 2)
                x = x + block.attn.c_proj(mixed.reshape(*ids.shape, width))
                x = x + block.mlp(block.ln_2(x))
                presents += [keys, values]
            return network.lm_head(body.ln_f(x[:, -1])), *presents

    names = [f"past_{number}" for number in range(2 * len(body.h))]
    example = torch.zeros(2, 3).long(), *[torch.zeros(2, heads, 5, width // heads) for _ in names]
    axes = {"ids": {0: "rows", 1: "steps"}} | {name: {0: "rows", 2: "past"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["ids", *names], "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(Step().eval(), example, path, **options)


def _session(path: Path):
    runtime = peer("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
