"""A name that `nn` lacks leads to the one that it has."""

import pytest

from ranvier import nn


@pytest.mark.parametrize(
    ("guess", "advice"),
    [
        ("Conv2D", "nn.Conv "),
        ("ConvTranspose2d", "nn.ConvTranspose "),
        ("Linear", "nn.Dense "),
        ("GlobalAveragePooling1D", "nn.GlobalAvgPool "),
        ("BatchNormalization", "nn.BatchNorm "),
        ("ReLU", r"nn.Activation\('relu'\)"),
        ("Nothing", "'Nothing'$"),
    ],
)
def test_a_name_from_keras_or_pytorch_leads_to_ours(guess, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(nn, guess)
