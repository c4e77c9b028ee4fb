"""llama.cpp, through its C interface. pip builds it for the host, which a prebuilt one is not."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.inference.materials import SMOLLM, THREADS, peer, prepared, tokenizer_of

_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}
_CONTEXT = 512


def writer(precision: str) -> Callable[[list[str], int], list[str]]:
    """Greedy generation from SmolLM2, with weights of this precision."""
    llama, kind = peer("llama_cpp"), _TYPES[precision]
    path = prepared(f"smollm2-{kind}.gguf", partial(_write_gguf, kind))
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = _CONTEXT, THREADS, THREADS
    context, tokenizer = llama.llama_init_from_model(model, options), tokenizer_of(SMOLLM)
    vocabulary = (tokenizer.get_vocab_size(),)

    def following(ids: list[int]) -> int:
        array = (llama.llama_token * len(ids))(*ids)
        if status := llama.llama_decode(context, llama.llama_batch_get_one(array, len(ids))):
            raise RuntimeError(f"llama_decode gave {status}.")
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), vocabulary)
        return int(logits.argmax())

    def text(prompt: str, count: int) -> str:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        made = [following(tokenizer.encode(prompt).ids)]
        while len(made) < count:
            made.append(following(made[-1:]))
        return tokenizer.decode(made)

    return lambda prompts, count: [text(prompt, count) for prompt in prompts]


def _write_gguf(kind: str, path: Path) -> None:
    """The model with no vocabulary, since every contender uses the same tokenizer."""
    import ranvier as rv

    gguf = peer("gguf")
    config = json.loads(Path(hf_hub_download(SMOLLM, "config.json")).read_bytes())
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    head_width = width // config["num_attention_heads"]
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(depth)
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(width)
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_dimension_count(head_width)
    file.add_rope_freq_base(config["rope_theta"])
    file.add_vocab_size(config["vocab_size"])
    file.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, depth)
    for name, tensor in rv.load(hf_hub_download(SMOLLM, "model.safetensors")).items():
        x = np.asarray(tensor).astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbouring features, where transformers pairs a head's halves.
            x = x.reshape(-1, 2, head_width // 2, width).swapaxes(1, 2).reshape(x.shape)
        stored = gguf.GGMLQuantizationType[kind if x.ndim == 2 else "F32"]
        own_name = names.get_name(name, try_suffixes=(".weight",))
        file.add_tensor(own_name, gguf.quantize(x, stored), raw_dtype=stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
