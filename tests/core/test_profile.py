import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.core.profile import KernelProfile, Profile


def kernel(layer, seconds, name="dot"):
    return KernelProfile(name, layer, 1, seconds, 1000, 2048)


def names(table):
    return [line[51:] for line in table.splitlines()[1:]]


SMALL = Profile(
    [kernel("a_1/x", 2), kernel("b", 3), kernel("a_1/x", 2, "add"), kernel("a_10/x", 1)]
)


def test_layers_are_summed_and_sorted_and_kernels_keep_their_order():
    assert [(name, part.seconds) for name, part in SMALL.layers.items()] == [
        ("a_1/x", 4),
        ("b", 3),
        ("a_10/x", 1),
    ]
    assert [each.seconds for each in SMALL] == [2, 3, 2, 1]
    layers, kernels = str(SMALL).split("\n\n")
    assert names(layers) == ["a_1/x", "b", "a_10/x"]
    assert names(kernels) == ["dot", "add", "in all"]


@pytest.mark.parametrize(("name", "seconds"), [("a_1", 4), ("a_1/x", 4), ("a_*/x", 5), ("b", 3)])
def test_a_name_picks_a_layer_or_a_block(name, seconds):
    assert SMALL[name].seconds == seconds


def test_an_unknown_layer_is_named():
    with pytest.raises(rv.Error, match="a_2"):
        SMALL["a_2"]


def test_two_thousand_kernels_fit_a_screen_and_no_time_is_left_out():
    profile = Profile(
        kernel(f"block_{block}/dense_{place}", place * 1e-6, f"dot[{place}] " + "add " * 50)
        for block in range(50)
        for place in range(40)
    )
    layers, kernels = str(profile).split("\n\n")
    assert len(str(profile).splitlines()) < 40
    assert max(map(len, kernels.splitlines())) < 140
    assert (names(layers)[0], names(layers)[-1]) == ("block_*/dense_39", "(21 more)")
    shown = [float(line.split()[0].replace(",", "")) for line in layers.splitlines()[1:]]
    assert sum(shown) == pytest.approx(profile.seconds * 1e6)
    assert len(profile["block_*/dense_39"].kernels) == 50


@pytest.mark.parametrize("kernels", [[], [kernel("", 0.0)]])
def test_a_function_without_layers_shows_only_kernels(kernels):
    assert "layer" not in str(Profile(kernels))


@pytest.mark.parametrize("x", [np.ones((2, 3), np.int32), [[1], [2, 3, 4]], {"ids": [[1, 2]]}])
def test_a_model_profiles_what_it_predicts(x):
    model = nn.Input("ids") >> nn.Embedding(5, 4) >> nn.Dense(8, name="hidden")
    with rv.use_backend("native"):
        profile = model.profile(model.init(x), x)
    assert any("dot[4]" in each.kernel for each in profile["hidden"])
