"""What `nn` imports on first use is all still there."""

import subprocess
import sys

import pytest

from ranvier import nn

SCRIPT = """
import sys
from ranvier import nn

def loaded():
    parts = ("ranvier.nn.layers.", "ranvier.nn.metrics", "ranvier.nn.losses", "ranvier.nn.saving")
    return [name for name in sys.modules if name.startswith(parts)]

assert set(nn.__all__) <= set(dir(nn)) and loaded() == []
assert nn.Dense.__name__ == "Dense" and loaded() == ["ranvier.nn.layers.linear"]
from ranvier.nn import *
assert all(globals()[name].__name__.endswith(name) for name in nn.__all__)
"""


def test_only_the_families_in_use_are_imported():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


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
