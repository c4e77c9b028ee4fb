"""The benchmark suite compares like with like, and its command works. Nothing here is timed."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import ranvier as rv
from benchmarks import __main__ as command
from benchmarks.contenders import with_jax, with_torch
from benchmarks.jobs import JOBS, OTHER_JOBS, SIZES
from benchmarks.limit import multiply_adds
from benchmarks.models import build_model
from benchmarks.results import format_rows, with_ratios
from benchmarks.tasks import Task

SMALL = SIZES["awkward"] | {
    name: replace(OTHER_JOBS[name], **changes)
    for name, changes in {
        "resnet": {"example": (5, 5, 3), "widths": (16, 8)},
        "mobilenet": {"example": (5, 5, 3), "widths": (4, 8)},
        "gpt": {"example": (5,), "widths": (6,), "table": (9, 8), "classes": 9},
        "tabular": {"widths": (5, 6)},
        "bigru": {"example": (3,), "widths": (5,), "table": (9, 4)},
    }.items()
}


@pytest.mark.parametrize("name", SMALL)
def test_every_library_trains_a_model_of_the_same_size(name):
    job = SMALL[name]
    with rv.use_backend("numpy"):
        weights = build_model(job).init(job.example_batch())
    ours = sum(leaf.size for leaf in rv.tree.leaves(weights.params))
    assert ours == sum(leaf.size for leaf in with_jax.initial_parameters(job).values())
    # PyTorch's LSTM has a second bias, which it adds to the first.
    torch_parameters = with_torch.build_model(job).named_parameters()
    kept = [leaf for path, leaf in torch_parameters if name != "lstm" or "bias_hh" not in path]
    assert ours == sum(leaf.numel() for leaf in kept)


def test_the_limit_counts_each_product_and_its_gradients():
    job = replace(JOBS["cnn"], example=(6, 6, 2), widths=(5,), batch=3, steps=1)
    # The image needs no gradient.
    assert multiply_adds(job) == 2 * (3 * 4 * 4 * 9 * 2 * 5) + 3 * (3 * 2 * 2 * 5 * 10)
    steps = {"ranvier-native": {"step_s": 4.0}, "limit": {"limit_s": 3.0}}
    rows = with_ratios([(Task("job", "standard", name, ""), steps[name]) for name in steps])
    assert rows[0].figures["share_of_limit"] == 0.75


def test_the_causal_layer_is_pytorchs_own_under_a_mask():
    job = replace(OTHER_JOBS["long-attention"], example=(5, 8), widths=(6,))
    layer, x = with_torch.build_model(job)[0], torch.randn(2, 5, 8)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(5)
    torch.testing.assert_close(layer(x), torch.nn.TransformerEncoderLayer.forward(layer, x, mask))


def test_jaxs_two_variants_do_the_same_work():
    job = replace(JOBS["small-mlp"], steps=3, epochs=2)
    losses = [with_jax.prepare(job, variant, "cpu")() for variant in ("step", "scan")]
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_ratios_are_to_the_best_peer_or_the_named_one():
    def task(contender, rival=None):
        return Task("job", "standard", contender, "", rival=rival)

    rows = with_ratios(
        [
            (task("ranvier-native"), {"step_s": 1.0, "warm_start_s": 2.0}),
            (task("ranvier-list", rival="jax-step"), {"step_s": 4.0}),
            (task("jax-step"), {"step_s": 8.0, "cold_start_s": 9.0, "warm_start_s": 7.0}),
            (task("torch-eager"), {"step_s": 3.0, "cold_start_s": 5.0}),
        ]
    )
    assert [row.ratios for row in rows] == [
        *({"step_s": 3.0, "warm_start_s": 2.5}, {"step_s": 2.0}, {}, {})
    ]
    assert "1.00 s (3.00x)" in format_rows(rows)


def test_selection():
    def chosen(*arguments):
        return [task.contender for task in command.select(("cnn",), ("large",), *arguments)]

    assert chosen(("torch", "jax-scan")) == ["jax-scan", "torch-eager"]
    assert chosen(("torch",), ("torch-compile",)) == ["torch-eager", "torch-compile"]
    assert chosen(("torch-compile",)) == ["torch-compile"]
    assert chosen(("ranvier",)) == ["ranvier-native"]
    assert chosen(("ranvier-xla",)) == ["ranvier-xla"]
    assert chosen((), (), "gpu") == ["ranvier-xla", "jax-step", "jax-scan", "torch-eager"]
    with pytest.raises(ValueError, match="Did you mean 'jax'"):
        chosen(("jx",))
    with pytest.raises(ValueError, match="No benchmark has"):
        chosen(("keras",))


def test_the_command_writes_figures_and_a_chart(tmp_path, capsys):
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.svg"
    choice = {"sizes": "awkward", "contenders": "ranvier,jax-scan", "budget": 0}
    assert command.main("small-mlp", **choice, output=figures, chart=chart) == 0
    ours, theirs = json.loads(figures.read_text())["rows"]
    assert ours["ratios"]["step_s"] == theirs["figures"]["step_s"] / ours["figures"]["step_s"]
    assert set(ours["figures"]) == {"step_s", "compile_s", "cold_start_s", "peak_bytes"}
    assert "small-mlp (awkward)" in capsys.readouterr().out
    assert f"{ours['ratios']['step_s']:.2f}x jax-scan" in chart.read_text()
