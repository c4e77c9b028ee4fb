"""Which pieces a server runs together."""

import time

import numpy as np

from ranvier.nn.graph.prediction.pieces import STEPS_IN_A_CALL
from ranvier.nn.graph.prediction.seating import seatings
from ranvier.serving.models import turns


def test_a_crowd_fills_its_calls_and_the_first_never_waits():
    rng, waiting, filled = np.random.default_rng(0), [], []
    for _ in range(50):
        waiting += [[int(n)] for n in rng.integers(7, 45, 32 - len(waiting))]
        chosen = turns.filling(waiting)
        assert chosen[0] == 0 and len(set(chosen)) == len(chosen)
        lengths = np.concatenate([waiting[place] for place in chosen])
        filled += [lengths[sum(call.rows, [])].sum() for call in seatings(lengths)]  # noqa: RUF017
        waiting = [each for place, each in enumerate(waiting) if place not in chosen]
    assert sum(filled) >= 0.95 * 50 * STEPS_IN_A_CALL


def test_pieces_that_fill_no_call_or_many():
    assert turns.filling([]) == []
    assert turns.filling([[], []]) == turns.filling([[5], [9, 2]]) == [0, 1]
    assert turns.filling([[500] * 32, [3]]) == [0]


def test_only_a_crowd_is_waited_for(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE", 1e6)

    def sizes(pieces):
        time.sleep(0.001)
        return [len(pieces)] * len(pieces)

    with turns.Turns(sizes) as worker:

        def ask(length):
            return worker.submit(turns.Piece(None, {"ids": [[0] * length]}))

        with worker._changed:
            crowd = [ask(32) for _ in range(18)]
        assert [each.result(30) for each in crowd[:16]] == [16] * 16
        crowd += [ask(32) for _ in range(16)]
        assert [each.result(30) for each in crowd[16:32]] == [16] * 16
    with turns.Turns(sizes) as worker:
        assert [ask(length).result(30) for length in (512, 512, 5, 5)] == [1] * 4
