"""Set-up shared by the tests and the docstrings' examples."""

import doctest
import inspect
import os
import shutil
import sys
import tempfile

import numpy as np
import pytest

import ranvier as rv
from ranvier.core import exports

os.environ.setdefault("RANVIER_VERIFY", "1")
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Otherwise the first process on a GPU takes most of its memory, and the tests start many.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Looking for examples in a module imports it.
collect_ignore = [] if sys.platform == "win32" else ["src/ranvier/system/windows.py"]


def _is_from_module(finder, module, value, otherwise=doctest.DocTestFinder._from_module):
    """Find an example in the file that holds it, whatever public module `__module__` names."""
    if module is not None and (inspect.isclass(value) or inspect.isfunction(value)):
        return exports.defined_in(value) == module.__name__
    return otherwise(finder, module, value)


doctest.DocTestFinder._from_module = _is_from_module


def pytest_configure(config):
    """Start from an empty cache of compiled code, and leave the user's own alone."""
    if "RANVIER_CACHE_DIR" not in os.environ:
        folder = os.environ["RANVIER_CACHE_DIR"] = tempfile.mkdtemp(prefix="ranvier-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_make_parametrize_id(val, argname):
    """A test's name goes into a variable of the environment, whose length Windows limits."""
    return argname if isinstance(val, str | bytes) and len(val) > 1000 else None


@pytest.fixture(params=["numpy", "native", "xla"])
def backend(request):
    """Run the test once with each backend as the default."""
    with rv.use_backend(request.param):
        yield request.param


@pytest.fixture
def on_numpy():
    """Compile nothing, where the backend is not what is tested."""
    with rv.use_backend("numpy"):
        yield


@pytest.fixture(autouse=True)
def _docstring_examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        doctest_namespace.update(
            rv=rv, np=np, nn=rv.nn, optim=rv.optim, data=rv.data, train=rv.train
        )
