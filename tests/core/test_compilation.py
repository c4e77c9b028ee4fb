import concurrent.futures
import threading

import numpy as np

import ranvier as rv
from ranvier.backends.numpy import NumpyBackend


def test_a_compile_holds_up_only_those_who_want_the_same_graph(monkeypatch):
    started, may_finish, compile = threading.Event(), threading.Event(), NumpyBackend.compile

    def slow_for_one_shape(self, graph, device):
        if graph.input_specs[0].shape == (1013,):
            started.set()
            assert may_finish.wait(60)
        return compile(self, graph, device)

    def call(size):
        return rv.jit(rv.sum, backend="numpy")(np.ones(size)).item()

    monkeypatch.setattr(NumpyBackend, "compile", slow_for_one_shape)
    before = rv.compile_stats().compiles
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        slow = [pool.submit(call, 1013) for _ in range(2)]
        assert started.wait(60)
        assert call(1019) == 1019
        assert not any(future.done() for future in slow)
        may_finish.set()
    assert [future.result() for future in slow] == [1013, 1013]
    assert rv.compile_stats().compiles - before == 2
