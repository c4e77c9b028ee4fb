"""Tiny random models of transformers, saved to folders: the oracle of these tests."""

import json

import numpy as np
import torch
import transformers

transformers.logging.disable_progress_bar()

_TABLES = {"vocab_size": 40, "max_position_embeddings": 20}
BERT = _TABLES | {"hidden_size": 12, "num_attention_heads": 3, "intermediate_size": 10}
BERT |= {"num_hidden_layers": 2}
DISTILBERT = _TABLES | {"dim": 12, "n_heads": 2, "hidden_dim": 10, "n_layers": 2}


def saved(folder, class_name, *, dtype=torch.float32, shard="1GB", **options):
    """A model of this class, in float32 and in inference mode, that `folder` holds in `dtype`."""
    cls = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # Or zero biases and unit scales would hide mistakes.
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return model.float()


def edit_json(path, **options):
    """Set some options of a JSON file, which need not exist."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | options))


def output_of(model, ids):
    """The logits or hidden states that a model of transformers gives for one sequence."""
    with torch.no_grad():
        return model(torch.tensor([ids]))[0][0].numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def write_vocabulary(folder):
    """A BERT vocabulary of 40 tokens, in which every letter is a word."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*special, *"abcdefghijklmnopqrstuvwxyz", *"AB:.é中", "##a", "##b", "##c"]
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n", encoding="utf-8")
