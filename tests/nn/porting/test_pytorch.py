"""Weights from real PyTorch modules give PyTorch's outputs."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn as T

import ranvier as rv
from ranvier import nn
from tests.nn.layers.harness import assert_close, normal

X = nn.Input("x")
SIGNAL, IMAGE = normal(2, 5, 4), normal(2, 6, 5, 4)


def scrambled(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(-0.5, 0.5)
    for norm in module.modules():
        if hasattr(norm, "running_var"):
            norm.running_var += 1
    return module.eval()


def images(module, x):
    output = module(x.movedim(-1, 1))
    return output.movedim(1, -1)


def rows(module, x):
    return module(x)


def steps(module, x):
    return module(x)[0]


CASES = [
    (nn.Dense(3), T.Linear(4, 3), SIGNAL, rows),
    (nn.Embedding(5, 3), T.Embedding(5, 3), np.array([[4, 0]]), rows),
    (nn.Conv(6, (3, 2), groups=2), T.Conv2d(4, 6, (3, 2), groups=2), IMAGE, images),
    (nn.DepthwiseConv(3, multiplier=2), T.Conv1d(4, 8, 3, groups=4), SIGNAL, images),
    (nn.ConvTranspose(6, 3, groups=2), T.ConvTranspose2d(4, 6, 3, groups=2), IMAGE, images),
    (nn.BatchNorm(), T.BatchNorm2d(4), IMAGE, images),
    (nn.GroupNorm(2), T.GroupNorm(2, 4), IMAGE, images),
    (nn.LayerNorm(), T.LayerNorm(4), SIGNAL, rows),
    (nn.LSTM(3, True), T.LSTM(4, 3, batch_first=True), SIGNAL, steps),
    (
        nn.Bidirectional(nn.GRU(3, True)),
        T.GRU(4, 3, batch_first=True, bidirectional=True),
        SIGNAL,
        steps,
    ),
    (
        nn.MultiHeadAttention(2),
        T.MultiheadAttention(4, 2, batch_first=True),
        SIGNAL,
        lambda module, x: module(x, x, x)[0],
    ),
]


@pytest.mark.parametrize(("layer", "module", "x", "call"), CASES, ids=[repr(c[0]) for c in CASES])
def test_one_module(layer, module, x, call):
    model = X >> nn.Block([layer.copy(name="0")], name="stage.1")
    state = scrambled(module).state_dict(prefix="stage.1.0.", keep_vars=True)
    output = model.build()[1](nn.from_pytorch(model, state, x), x)
    assert_close(output, call(module, torch.tensor(x)).detach())


@pytest.fixture
def network():
    modules = OrderedDict(
        conv=T.Conv2d(4, 3, 2),
        relu=T.ReLU(),
        pool=T.MaxPool2d(2),
        flat=T.Flatten(),
        norm=T.BatchNorm1d(12),
        fc=T.Linear(12, 12),
        out=T.Linear(12, 2),
    )
    return scrambled(T.Sequential(modules))


def cnn(classes):
    features = X >> nn.Conv(3, 2, name="conv") >> nn.Activation("relu") >> nn.MaxPool(2)
    flat = features >> nn.Flatten() >> nn.Dropout(0.5) >> nn.BatchNorm(name="norm")
    return flat >> nn.Dense(12, name="fc") >> nn.Dense(classes, name="head")


def test_layers_after_flattened_feature_maps_are_reordered(network):
    state = nn.rename_paths(network.state_dict(), {"out": "head"})
    output = cnn(2).build()[1](nn.from_pytorch(cnn(2), state, IMAGE), IMAGE)
    assert_close(output, images(network, torch.tensor(IMAGE)).detach())


class OwnConv(nn.Conv):
    pass


def maps(kind=nn.Conv):
    return X >> kind(3, 2, name="conv")


def flat_maps(m, x):
    return m.conv(x.movedim(-1, 1)).flatten(1)


def decoder():
    code = X >> nn.GlobalAvgPool() >> nn.Dense(60, name="wide") >> nn.BatchNorm(name="norm")
    return code >> nn.Reshape((3, 5, 4)) >> nn.Activation("relu") >> nn.Conv(3, 2, name="conv")


FC = nn.Dense(2, name="fc")
LAYOUTS = {
    "a subclass": (maps(OwnConv) >> nn.Flatten() >> FC, lambda m, x: m.fc(flat_maps(m, x))),
    "joined with other features": (
        nn.Concatenate()(X >> nn.GlobalAvgPool(), maps() >> nn.Flatten())
        >> nn.Dense(2, name="both"),
        lambda m, x: m.both(torch.cat([x.mean((1, 2)), flat_maps(m, x)], 1)),
    ),
    "added to other features": (
        nn.Add()(X >> nn.GlobalAvgPool() >> nn.Dense(60, name="wide"), maps() >> nn.Flatten())
        >> FC,
        lambda m, x: m.fc(m.wide(x.mean((1, 2))) + flat_maps(m, x)),
    ),
    "transposed by hand": (
        maps() >> nn.Lambda(lambda x: rv.moveaxis(x, -1, 1)) >> nn.Flatten() >> FC,
        lambda m, x: m.fc(flat_maps(m, x)),
    ),
    "flattened by a function": (
        maps() >> nn.Lambda(lambda x: rv.reshape(x, (x.shape[0], -1))) >> FC,
        lambda m, x: m.fc(flat_maps(m, x)),
    ),
    "flattened twice": (
        maps() >> nn.Flatten() >> nn.Reshape((-1,)) >> FC,
        lambda m, x: m.fc(flat_maps(m, x)),
    ),
    "columns as steps": (
        maps() >> nn.Transpose((0, 2, 3, 1)) >> nn.Reshape((4, 15)) >> nn.Dense(2, name="step"),
        lambda m, x: m.step(m.conv(x.movedim(-1, 1)).flatten(1, 2).transpose(1, 2)),
    ),
    "reshaped after the last weights": (
        maps() >> nn.Reshape((-1, 6)),
        lambda m, x: images(m.conv, x).reshape(2, -1, 6),
    ),
    "reshaped into feature maps": (
        decoder(),
        lambda m, x: m.conv(m.norm(m.wide(x.mean((1, 2)))).view(-1, 4, 3, 5).relu()).movedim(1, -1),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_order_of_features_follows_the_graph(name):
    model, call = LAYOUTS[name]
    known = {
        "conv": T.Conv2d(4, 3, 2),
        "wide": T.Linear(4, 60),
        "norm": T.BatchNorm1d(60),
        "fc": T.Linear(60, 2),
        "step": T.Linear(15, 2),
        "both": T.Linear(64, 2),
    }
    modules = scrambled(T.ModuleDict({key: known[key] for key in known if key in model.layers}))
    output = model.build()[1](nn.from_pytorch(model, modules.state_dict(), IMAGE), IMAGE)
    assert_close(output, call(modules, torch.tensor(IMAGE)).detach())


@pytest.mark.parametrize(
    ("features", "width", "cause"),
    [
        (maps() >> nn.Reshape((5, 12)), 12, "reshape_0"),
        (maps() >> nn.Flatten() >> nn.Reshape((5, 12)), 12, "reshape_0"),
        (maps() >> nn.Reshape((10, 6, 1)) >> nn.MaxPool(2), 1, "reshape_0"),
        ((maps() >> nn.Flatten() >> nn.Split(2))[0], 30, "split_0"),
        (maps() >> nn.Flatten() >> nn.Lambda(lambda x: x[:, :7]), 7, "lambda_0"),
        (maps() >> nn.Flatten() >> nn.GroupNorm(3, use_scale=False, use_bias=False), 60, "norm_0"),
        (X >> nn.Dropout(0.1) >> nn.Flatten(), 120, "flatten_0"),
    ],
)
def test_an_order_that_the_graph_leaves_open_is_refused(features, width, cause):
    model = features >> FC
    known = {"conv": T.Conv2d(4, 3, 2), "fc": T.Linear(width, 2)}
    state = T.ModuleDict({key: known[key] for key in known if key in model.layers}).state_dict()
    with pytest.raises(rv.Error, match=f"{cause}.*'fc'.*Transpose"):
        nn.from_pytorch(model, state, IMAGE)
    nn.from_pytorch(model, state, IMAGE, fresh="fc")


def resized(size, mode, **options):
    ours = nn.Resize(size, method=mode, convention="pytorch", **options)
    return ours, lambda x: T.functional.interpolate(x, size, mode=mode, **options)


FORMS = [
    resized((4, 13), "nearest"),
    resized((74, 3), "nearest"),
    resized((4, 13), "bicubic"),
    resized((4, 13), "bicubic", antialias=True),
    resized((1, 13), "bicubic", align_corners=True),
    resized((4, 13), "bilinear"),
    resized((4, 13), "bilinear", align_corners=True),
    (nn.Resize((4, 13), method="nearest"), T.Upsample((4, 13), mode="nearest-exact")),
    (nn.AdaptiveAvgPool((4, 3)), T.Upsample((4, 3), mode="area")),
    (nn.Conv(2, 3, strides=2, padding=1), T.Conv2d(4, 2, 3, 2, 1)),
    (nn.MaxPool(3, strides=2, padding=((0, 1), (0, 1))), T.MaxPool2d(3, 2, ceil_mode=True)),
    (nn.Pad(((3, 4), (1, 2)), mode="wrap"), T.CircularPad2d((1, 2, 3, 4))),
    (nn.InstanceNorm(use_scale=False, use_bias=False), T.InstanceNorm2d(4)),
]


@pytest.mark.parametrize(("layer", "module"), FORMS, ids=[repr(form[0]) for form in FORMS])
def test_pytorchs_forms_can_be_chosen(layer, module):
    model = X >> layer.copy(name="m")
    state = module.state_dict(prefix="m.") if isinstance(module, T.Module) else {}
    with rv.use_backend("numpy"):
        output = model.build()[1](nn.from_pytorch(model, state, IMAGE), IMAGE)
    assert_close(output, images(module, torch.tensor(IMAGE)).detach())


def test_pytorchs_rms_norm_has_the_epsilon_of_its_dtype():
    model, x = X >> nn.RMSNorm(2.0**-23, name="m"), SIGNAL * 1e-3
    module = scrambled(T.RMSNorm(4))
    output = model.build()[1](nn.from_pytorch(model, module.state_dict(prefix="m."), x), x)
    assert_close(output, module(torch.tensor(x)).detach())


def test_half_precision_biases_are_added_without_rounding():
    state = {name: t.half().numpy() for name, t in T.LSTM(4, 3).state_dict(prefix="rnn.").items()}
    weights = nn.from_pytorch(X >> nn.LSTM(3, name="rnn"), state, SIGNAL)
    expected = state["rnn.bias_ih_l0"].astype(np.float32) + state["rnn.bias_hh_l0"]
    assert weights.params["rnn"]["bias"].tolist() == expected.tolist()


def test_a_module_in_place_of_its_state_is_refused(network):
    with pytest.raises(rv.Error, match="state_dict"):
        nn.from_pytorch(cnn(2), network, IMAGE)


def test_what_does_not_fit_is_listed_or_on_request_left_fresh(network):
    with pytest.raises(rv.Error, match=r"(?s)missing: head/bias.*extra: out\.weight"):
        nn.from_pytorch(cnn(2), network.state_dict(), IMAGE)
    state = nn.rename_paths(network.state_dict(), {"out": "head"})
    with pytest.raises(rv.Error, match=r"head/kernel has shape \(12, 2\), but needs \(12, 5\)"):
        nn.from_pytorch(cnn(5), state, IMAGE)
    initial = cnn(5).init(IMAGE).params["head"]["kernel"].tolist()
    for option in ({"partial": True}, {"fresh": "head"}):
        params = nn.from_pytorch(cnn(5), state, IMAGE, **option).params
        assert params["head"]["kernel"].tolist() == initial
        assert params["fc"]["bias"].tolist() == network.fc.bias.tolist()
    with pytest.raises(rv.Error, match="head/kernel"):
        nn.from_pytorch(cnn(5), state, IMAGE, fresh=["fc"])
    with pytest.raises(rv.Error, match="Did you mean 'head'"):
        nn.from_pytorch(cnn(5), state, IMAGE, fresh="haed")


def test_renaming_takes_the_longest_whole_start():
    tensors = {"a": {"b": 1, "c": 2}, "ab.w": 3, "module.d.w": 4}
    renamed = nn.rename_paths(tensors, {"a": "x", "a.c": "y", "module": ""})
    assert renamed == {"x/b": 1, "y": 2, "ab.w": 3, "d.w": 4}
    with pytest.raises(rv.Error, match="No path starts with"):
        nn.rename_paths(tensors, {"mod": "x"})
    with pytest.raises(rv.Error, match="two tensors"):
        nn.rename_paths(tensors, {"a/b": "a/c"})
