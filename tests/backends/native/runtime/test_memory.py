import numpy as np

import ranvier as rv
from ranvier.backends.native.runtime import memory

FILL = rv.jit(lambda value: rv.full((300, 100), value), backend="native")


def test_a_results_pages_are_used_again_only_once_no_view_of_them_is_left():
    view = np.asarray(FILL(1.0))[5:]
    address = view.ctypes.data - view.strides[0] * 5
    others = [np.asarray(FILL(2.0)) for _ in range(3)]
    assert (view == 1).all() and address not in [other.ctypes.data for other in others]
    del view
    assert np.asarray(FILL(3.0)).ctypes.data == address


def test_spare_pages_are_bounded():
    blocks = [memory.allocate(4 << 20) for _ in range(20)]
    blocks.clear()
    assert len(memory._spare[4 << 20]) == 2
