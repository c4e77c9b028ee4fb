"""Epochs that are drawn by weight, and the feed that shows them a window at a time."""

import numpy as np

import ranvier as rv
from ranvier import train
from ranvier.data.draws import draws


def test_each_row_is_drawn_as_often_as_its_weight_says():
    weights = np.array([0, 1, 0.01, 5, 0, 2.5, 0])
    batches = draws(np.arange(7), weights, size=8, steps=5, seed=3)
    counts = np.array([np.bincount(batches.order(epoch), minlength=7) for epoch in range(300)])
    expected = 40 * weights / weights.sum()
    assert (abs(counts - expected) < 1).all()
    np.testing.assert_allclose(counts.mean(axis=0), expected, atol=0.1)


def test_a_loop_takes_the_batches_in_their_order_across_windows():
    batches = draws(np.arange(50), np.ones(50), size=3, steps=300, seed=0)
    loop = train.Loop(lambda sum_, x, key: ((sum_ * 31 + x) % 10_007, {}), lambda x, key: rv.abs(x))
    expected = batches.order(0)[:3]
    for rows in np.concatenate([batches.order(0), batches.order(1)]).reshape(-1, 3):
        expected = (expected * 31 + rows) % 10_007
    assert loop.run(batches, epochs=2, progress=False).carry.tolist() == expected.tolist()
