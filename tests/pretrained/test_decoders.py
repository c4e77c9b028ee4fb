"""GPT-2, Llama, Mistral and Qwen2, against transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ranvier as rv
from ranvier import nn, pretrained
from tests.pretrained.tiny import assert_close, edit_json, output_of, saved

TOKENS = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2}
GPT2 = TOKENS | {"n_positions": 32, "n_embd": 12, "n_layer": 2, "n_head": 3}
LLAMA = TOKENS | {"max_position_embeddings": 32, "hidden_size": 32, "intermediate_size": 10}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 28}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
IDS = np.random.default_rng(0).integers(0, 40, 20).tolist()


def rope(options, **others):
    return LLAMA | {"rope_parameters": {"rope_theta": 30.0} | options | others}


CASES = {
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "gpt2 body": ("GPT2Model", GPT2 | {"n_inner": 7, "scale_attn_weights": False}),
    "gpt2 untied": ("GPT2LMHeadModel", GPT2 | {"tie_word_embeddings": False, "shard": "4KB"}),
    "gpt2 by depth": (
        "GPT2LMHeadModel",
        GPT2 | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    ),
    "llama": ("LlamaForCausalLM", LLAMA | {"num_key_value_heads": 4, "rms_norm_eps": 0.01}),
    "llama body": ("LlamaModel", LLAMA | {"hidden_act": "gelu", "num_key_value_heads": 1}),
    "tied": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "biases": ("LlamaForCausalLM", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "head size": ("LlamaForCausalLM", LLAMA | {"head_dim": 6}),
    "linear": ("LlamaForCausalLM", rope({"rope_type": "linear", "factor": 2.5})),
    "llama3": ("LlamaForCausalLM", rope(LLAMA3)),
    "yarn": ("Qwen2ForCausalLM", rope(YARN)),
    "yarn tuned": (
        "LlamaForCausalLM",
        rope(YARN, truncate=False, attention_factor=1.3, beta_fast=2),
    ),
    "mistral": ("MistralForCausalLM", LLAMA | {"sliding_window": 5}),
    "no window": ("MistralForCausalLM", LLAMA | {"sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", LLAMA | {"tie_word_embeddings": True, "sliding_window": 3}),
    "qwen2 window": (
        "Qwen2ForCausalLM",
        LLAMA | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_decoder_matches_transformers_whole_and_a_step_at_a_time(tmp_path, case):
    name, options = CASES[case]
    theirs = saved(tmp_path, name, **options)
    if "dtype" in options:  # That rounded its rotary frequencies too.
        theirs = type(theirs).from_pretrained(tmp_path, dtype=torch.float32)
    wanted = output_of(theirs, IDS)
    ours = pretrained.load(tmp_path)
    whole, short = ours.model.predict(ours.weights, [IDS, IDS[:3]])
    assert_close(whole, wanted)
    assert_close(short, wanted[:3])
    last, _ = nn.Decoder(ours.model, ours.weights, capacity=32).prefill([IDS[:12]])
    assert_close(last[0], wanted[11])


def test_the_older_form_of_a_configuration_means_the_same(tmp_path):
    wanted = output_of(saved(tmp_path, "LlamaForCausalLM", **rope(LLAMA3)), IDS)
    scaling = {name.removeprefix("rope_"): value for name, value in LLAMA3.items()}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=30, rope_scaling=scaling)
    ours = pretrained.load(tmp_path)
    assert_close(ours.model.predict(ours.weights, [IDS])[0], wanted)


def test_masks_and_copies_in_an_older_checkpoint_are_left_out(tmp_path):
    theirs = saved(tmp_path, "GPT2LMHeadModel", **GPT2)
    tensors = {name: x.clone() for name, x in theirs.state_dict().items()}
    tensors["transformer.h.0.attn.bias"] = torch.ones(1, 1, 32, 32).tril()
    save_file(tensors, tmp_path / "model.safetensors")
    ours = pretrained.load(tmp_path)
    assert "lm_head.weight" in tensors
    assert_close(ours.model.predict(ours.weights, [IDS])[0], output_of(theirs, IDS))


@pytest.mark.parametrize("case", ["gpt2", "gpt2 untied", "qwen2"])
def test_transformers_reads_what_is_saved_with_its_adapters(tmp_path, case):
    name, options = CASES[case]
    cls = type(saved(tmp_path / "theirs", name, **options))
    ours = pretrained.load(tmp_path / "theirs")
    model, weights = nn.lora(ours.model, ours.weights, rank=2)
    weights = weights.merge(params=rv.tree.map(lambda x: x + 0.05, weights.params))
    ours.replace(model=model, weights=weights).save(tmp_path / "ours")
    stored = load_file(tmp_path / "ours" / "model.safetensors")
    assert set(stored) == {
        name for file in (tmp_path / "theirs").glob("*.safetensors") for name in load_file(file)
    }
    again = cls.from_pretrained(tmp_path / "ours")
    assert_close(model.predict(weights, [IDS])[0], output_of(again, IDS))


@pytest.mark.parametrize("case", ["gpt2", "llama3"])
def test_a_decoder_is_saved_like_any_model(tmp_path, case):
    name, options = CASES[case]
    wanted = output_of(saved(tmp_path, name, **options), IDS)
    ours = pretrained.load(tmp_path)
    nn.save(tmp_path / "ours.safetensors", ours.model, ours.weights)
    model, weights = nn.load(tmp_path / "ours.safetensors")
    assert_close(model.predict(weights, [IDS])[0], wanted)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": YARN | {"mscale": 1.0}}, "mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"hidden_act": "xielu"}, "xielu"),
        ({"is_causal": False}, "is_causal"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
    ],
)
def test_an_option_that_is_not_honoured_is_named(tmp_path, options, named):
    saved(tmp_path, "Qwen2ForCausalLM", **LLAMA)
    edit_json(tmp_path / "config.json", **options)
    with pytest.raises(rv.Error, match=named):
        pretrained.load(tmp_path)
