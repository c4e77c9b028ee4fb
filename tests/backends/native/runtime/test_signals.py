"""Signals' handlers run while compiled code does, and what they raise stops it."""

import contextlib
import signal
import threading

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler import compile_graph
from ranvier.backends.native.runtime.executable import NativeExecutable
from ranvier.backends.native.runtime.pool import pool_for
from ranvier.backends.native.target import make_target
from ranvier.core import tracing


def compiled(fn, threads):
    graph, constants = tracing.trace(lambda: rv.tree.leaves(fn()), [])
    target = make_target(None, threads)
    executable = NativeExecutable(graph, target, compile_graph(graph, target))
    pool_for(target)  # Or the signal would strike while the pool starts.
    return lambda: executable(constants, None)


@contextlib.contextmanager
def signalled(handler):
    """A block that SIGINT strikes as soon as it lets go of the GIL for a while."""
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(0.03, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


def endless(body=lambda x: x):
    return rv.while_loop(lambda x: x >= 0, body, rv.asarray(1.0))


def recurrence():
    def step(h, _):
        return rv.tanh(h @ rv.full((128, 128), 0.01)), None

    return rv.scan(step, rv.ones((64, 128)), rv.broadcast_to(rv.asarray(0), (10**12,)))[0]


def product(width=512):
    factor = rv.broadcast_to(rv.asarray(np.ones((1, width), np.float32)), (10**11, 512))
    return factor.T @ factor


def untiled_product():
    return product(1)


def one_long_sum():
    return rv.max(rv.sin(rv.arange(10**10).astype(rv.float64)) ** 1.5)


# None of these would end while the tests run.
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("fn", [endless, recurrence, product, untiled_product, one_long_sum])
def test_ctrl_c_stops_a_call_and_leaves_the_threads_usable(fn, threads):
    call = compiled(fn, threads)
    with signalled(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        call()
    (result,) = compiled(lambda: rv.ones((256, 99)) @ rv.ones((99, 256)), threads)()
    assert (np.asarray(result) == 99).all()


def test_ctrl_c_stops_a_sort_before_what_follows_it():
    keys, reached = rv.asarray(np.random.default_rng(0).random((30, 10**6), np.float32)), []
    call = compiled(lambda: rv.debug.callback(reached.append, rv.argsort(keys)[-1, 0]), 1)
    with signalled(signal.default_int_handler), pytest.raises(KeyboardInterrupt) as stopped:
        call()
    assert not reached
    assert "error" in [entry.name for entry in stopped.traceback]


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_factorization_before_what_follows_it(threads):
    """What follows it in a determinant is too short to look for signals."""
    reached = []
    call = compiled(lambda: rv.debug.callback(reached.append, rv.linalg.det(rv.eye(5000))), threads)
    with signalled(signal.default_int_handler), pytest.raises(KeyboardInterrupt) as stopped:
        call()
    assert not reached
    assert "error" in [entry.name for entry in stopped.traceback]


def test_what_a_handler_raises_is_not_lost_in_a_loop_of_host_calls():
    def handler(*_):
        raise SystemExit(3)

    call = compiled(lambda: endless(lambda x: (rv.debug.callback(id, x), x)[1]), 1)
    for _ in range(5):
        with signalled(handler), pytest.raises(SystemExit, match="3"):
            call()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_call_goes_on_after_a_handler_that_raises_nothing(threads):
    """The loop runs until the handler, which itself makes a compiled call, has changed `flag`."""
    flag, ones = np.zeros(1, np.int64), rv.ones((256, 256))
    square = compiled(lambda: ones @ ones, threads)
    graph = rv.make_graph(
        lambda flag, w: rv.while_loop(lambda x: x[0, 0] > flag[0], lambda x: x @ w / 256, w)
    )(flag, ones)
    target = make_target(None, threads)
    executable = NativeExecutable(graph, target, compile_graph(graph, target))

    def handler(*_):
        flag[0] = np.asarray(square()[0]).min()

    with signalled(handler):
        (result,) = executable([rv.Tensor(graph.input_specs[0], flag), ones], None)
    assert flag[0] == 256
    assert (np.asarray(result) == 1).all()


def test_a_small_program_has_no_code_for_signals():
    graph = rv.make_graph(lambda x: rv.tanh(x @ x))(rv.Spec((64, 64), rv.float32))
    assert "PyErr_CheckSignals" not in compile_graph(graph, make_target(None, 2)).facts["imports"]
