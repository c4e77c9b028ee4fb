"""Merging, freezing and checking weights."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import ranvier as rv
from ranvier import nn

ROWS = np.ones((2, 3), np.float32)
MODEL = (
    nn.Input("x")
    >> nn.Block([nn.Dense(4), nn.BatchNorm()], name="body")
    >> nn.Dense(4)
    >> nn.Dense(4, name="dense_01")
    >> nn.Bias(name="b[0]")
)


@pytest.fixture
def weights():
    return MODEL.init(ROWS)


@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [
        ("dense_0", "dense_0/bias dense_0/kernel"),
        ("body/dense_0/kernel", "body/dense_0/kernel"),
        ("dense_*/bias", "dense_0/bias dense_01/bias"),
        ("*/kernel", "body/dense_0/kernel dense_0/kernel dense_01/kernel"),
        ("scale", "body/batch_norm_0/scale"),
        ("b[0]", "b[0]/bias"),
    ],
)
def test_a_pattern_is_whole_segments_or_a_glob(weights, pattern, frozen):
    assert weights.freeze(pattern).frozen == tuple(frozen.split())
    assert set(weights.freeze().frozen) - set(weights.freeze().unfreeze(pattern).frozen) == set(
        frozen.split()
    )


@pytest.mark.parametrize("pattern", ["dense", "bod", "", "*/kernels", ["dense_0"]])
def test_a_pattern_that_matches_nothing_is_an_error(weights, pattern):
    for change in (weights.freeze, weights.unfreeze):
        with pytest.raises(rv.Error, match="pattern"):
            change(pattern)


def test_frozen_parameters_are_not_trainable_and_get_no_gradient(weights):
    frozen = weights.freeze("body", "dense_0/bias")
    assert "body" not in frozen.trainable and list(frozen.trainable["dense_0"]) == ["kernel"]
    gradient = rv.grad(lambda w: rv.sum(MODEL.build()[1](w, ROWS)))(frozen).params
    assert not np.any(gradient["body"]["dense_0"]["kernel"])
    assert np.any(gradient["dense_0"]["kernel"])


def test_merge_overwrites_only_the_given_paths_and_copies_them(weights):
    given = np.arange(4.0)
    merged = weights.freeze("body").merge(
        params={"dense_0": {"bias": given}}, buffers={"body/batch_norm_0/mean": [1, 2, 3, 4]}
    )
    given[:] = 9
    assert merged.params["dense_0"]["bias"].tolist() == [0, 1, 2, 3]
    assert merged.buffers["body"]["batch_norm_0"]["mean"].dtype == rv.float32
    assert merged.params["dense_0"]["kernel"] is weights.params["dense_0"]["kernel"]
    assert merged.frozen and not np.any(weights.params["dense_0"]["bias"])


def test_merge_lists_every_fault_unless_asked_to_be_partial(weights):
    given = {"dense_0": {"kernel": np.ones((4, 3)), "bias": np.ones(4)}, "old": {"w": np.ones(2)}}
    with pytest.raises(rv.Error) as caught:
        weights.merge(params=given)
    assert "dense_0/kernel has shape (4, 3), but needs (4, 4)" in str(caught.value)
    assert "extra: params/old/w of shape (2,)" in str(caught.value)
    assert weights.merge(params=given, partial=True).params["dense_0"]["bias"].tolist() == [1] * 4
    with pytest.raises(rv.Error, match="old/w"):
        weights.merge(params={"old": given["old"]}, partial=True)


@pytest.mark.parametrize("use", [MODEL.predict, MODEL.build()[1], MODEL.check])
def test_weights_that_do_not_fit_list_every_path(weights, use):
    MODEL.predict(weights, ROWS)
    del weights.params["dense_0"]["bias"], weights.buffers["body"]["batch_norm_0"]["mean"]
    weights.params["dense_01"]["kernel"] = rv.ones((4, 5))
    weights.params["renamed"] = {"bias": rv.ones(7)}
    with pytest.raises(rv.Error) as caught:
        use(weights, ROWS)
    for fault in (
        "missing: params/dense_0/bias of shape (4,)",
        "missing: buffers/body/batch_norm_0/mean",
        "misshapen: params/dense_01/kernel has shape (4, 5), but needs (4, 4)",
        "extra: params/renamed/bias of shape (7,)",
    ):
        assert fault in str(caught.value)


def test_an_input_of_another_width_names_the_layer_and_both_shapes(weights):
    with pytest.raises(rv.Error, match=r"body/dense_0/kernel .*\(3, 4\).*input of shape \(2, 5\)"):
        MODEL.predict(weights, np.ones((2, 5)))


def test_merging_other_weights_brings_their_buffers_and_columns():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [5.0, 3.0]})
    trunk = nn.Input("x") >> nn.Dense(3) >> nn.BatchNorm(name="norm")
    model, tuned = trunk >> nn.Dense(2), trunk >> nn.Dense(4, name="head")
    trained = model.init(frame, seed=1).merge(buffers={"norm/mean": np.ones(3)})
    trained = dataclasses.replace(trained, names=trained.names.filled(classes={"": ["no", "yes"]}))
    swapped = frame[["b", "a"]]
    start = tuned.init(swapped).merge(trained, partial=True)
    with rv.use_backend("numpy"):
        wanted = model.upto("norm").predict(trained, frame)
        np.testing.assert_array_equal(tuned.upto("norm").predict(start, swapped), wanted)
    assert start.classes == ()
    assert model.init(swapped).merge(trained).classes == ("no", "yes")
    with pytest.raises(rv.Error, match="params="):
        start.merge(trained.params)
