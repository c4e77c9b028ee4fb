"""ViT and ResNet, against transformers."""

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import nn, pretrained
from tests.pretrained.tiny import assert_close, edit_json, saved

VIT = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
VIT |= {"intermediate_size": 10, "image_size": 16, "patch_size": 8}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1]}
CASES = [
    ("ViTModel", VIT),
    ("ViTModel", VIT | {"image_size": [13, 9], "patch_size": [4, 3], "num_channels": 1}),
    ("ViTModel", VIT | {"head_dim": 5, "layer_norm_eps": 0.1, "hidden_dropout_prob": 0.5}),
    ("ViTForImageClassification", VIT | {"qkv_bias": False, "hidden_act": "gelu_new"}),
    ("ResNetModel", RESNET),
    ("ResNetModel", RESNET | {"downsample_in_bottleneck": True, "hidden_act": "silu"}),
    ("ResNetModel", RESNET | {"layer_type": "basic", "embedding_size": 8, "hidden_act": "gelu"}),
    ("ResNetModel", RESNET | {"hidden_sizes": [4, 4], "downsample_in_first_stage": True}),
    ("ResNetForImageClassification", RESNET | {"num_channels": 2, "num_labels": 5}),
]


def saved_with_statistics(folder, name, options):
    """Or the means of zero and variances of one in batch norms would hide mistakes."""
    model = saved(folder, name, **options)
    for key, buffer in model.named_buffers():
        if "running" in key:
            buffer.add_(torch.rand_like(buffer))
    model.save_pretrained(folder)
    return model


def pixels_for(options):
    sides = np.broadcast_to(options.get("image_size", [21, 18]), 2)
    shape = (2, *sides, options.get("num_channels", 3))
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def output_of(model, pixels):
    with torch.no_grad():
        output = model(torch.tensor(pixels).permute(0, 3, 1, 2))[0].numpy()
    return output.transpose(0, 2, 3, 1) if output.ndim == 4 else output


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_model_matches_transformers(tmp_path, name, options):
    theirs, pixels = saved_with_statistics(tmp_path, name, options), pixels_for(options)
    ours = pretrained.load(tmp_path)
    assert_close(ours.model.predict(ours.weights, pixels), output_of(theirs, pixels))


@pytest.mark.parametrize(("name", "options"), [CASES[3], CASES[-1]])
def test_a_model_is_of_built_in_layers_and_compiles(tmp_path, name, options):
    theirs, pixels = saved_with_statistics(tmp_path, name, options), pixels_for(options)
    ours = pretrained.load(tmp_path)
    nn.save(tmp_path / "own.safetensors", ours.model, ours.weights)
    model, weights = nn.load(tmp_path / "own.safetensors")
    with rv.use_backend("native"):
        assert_close(model.predict(weights, pixels), output_of(theirs, pixels))


def test_vit_refuses_text_and_another_size(tmp_path):
    saved(tmp_path, "ViTModel", **VIT)
    ours = pretrained.load(tmp_path)
    with pytest.raises(rv.UnsupportedError, match="preprocess"):
        ours.tokenize(["A text."])
    with pytest.raises(rv.ShapeError, match="16, 16, 3"):
        ours.model.predict(ours.weights, np.zeros((1, 8, 16, 3), np.float32))


@pytest.mark.parametrize(
    ("name", "options", "option"),
    [
        ("ViTModel", VIT, {"image_size": [16]}),
        ("ViTModel", VIT, {"architectures": ["ViTForMaskedImageModeling"]}),
        ("ResNetModel", RESNET, {"layer_type": "wide"}),
        ("ResNetModel", RESNET, {"depths": [2]}),
        ("ResNetModel", RESNET, {"hidden_sizes": [8, 0]}),
    ],
)
def test_a_bad_option_is_named(tmp_path, name, options, option):
    saved(tmp_path, name, **options)
    edit_json(tmp_path / "config.json", **option)
    with pytest.raises(rv.Error, match=next(iter(option))):
        pretrained.load(tmp_path)
