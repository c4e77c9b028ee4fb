"""A run holds no more copies of its state than it needs."""

import weakref

import numpy as np

from ranvier import train
from ranvier.core.contents import buffer_of


def test_the_state_that_an_epoch_began_with_is_let_go():
    first, is_held = [], []

    def note(state):
        first[:] = [weakref.ref(buffer_of(state.carry))]

    loop = train.Loop(lambda total, x, key: (total + x, {}), lambda x, key: np.zeros(1 << 15))
    loop = loop.on("epoch_started", note)
    loop = loop.on("iteration_completed", lambda _: is_held.append(first[0]() is not None))
    loop.run([1.0] * 4, epochs=2, progress=False)
    assert is_held[3::4] == [False, False]
