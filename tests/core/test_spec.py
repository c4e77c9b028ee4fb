import copy
import pickle

import numpy as np
import pytest

import ranvier as rv


def test_equal_specs_are_one_object():
    spec = rv.Spec((3,), rv.float32)
    for same in (
        rv.Spec(3, "float32"),
        rv.Spec([np.int8(3)], np.float32),
        rv.ones(3).spec,
        pickle.loads(pickle.dumps(spec)),
        copy.deepcopy(spec),
    ):
        assert same is spec


def test_fields_are_numpys_and_cannot_change():
    spec, array = rv.Spec((2, 3), rv.bfloat16), np.zeros((2, 3), rv.bfloat16)
    for name in ("shape", "dtype", "ndim", "size", "nbytes"):
        assert getattr(spec, name) == getattr(array, name)
        with pytest.raises(AttributeError, match="immutable"):
            setattr(spec, name, None)


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((2, -1), "int8", ValueError),
        ((2.5,), "int8", TypeError),
        ((None, 2), "int8", TypeError),
        ((2,), "U3", TypeError),
        ((2,), None, TypeError),
        ((2**40, 2**40), "int8", MemoryError),
    ],
)
def test_mistakes(shape, dtype, kind):
    with pytest.raises(kind) as caught:
        rv.Spec(shape, dtype)
    assert isinstance(caught.value, rv.Error)
