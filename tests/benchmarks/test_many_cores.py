"""The model of many cores charges for what it says that it does."""

import dataclasses

import pytest

import ranvier as rv
from benchmarks.many_cores import Machine, graph_of, step_of
from ranvier.backends.native.compiler.schedule.partition import cost, grid


def step(fn, threads, *shapes):
    return step_of(rv.make_graph(fn)(*[rv.Spec(shape, rv.float32) for shape in shapes]), threads)


def test_work_that_runs_in_order_gains_little():
    block = step(rv.cumulative_sum, 64, (1 << 20,))
    assert Machine(1).cycles(step(rv.cumulative_sum, 1, (1 << 20,))) < 2 * Machine(64).cycles(block)


def test_a_region_takes_as_long_as_its_busiest_core_and_its_hand_over():
    (region,) = step(rv.tanh, 64, (1 << 22,))

    def cycles(chunks, slowness=1):
        block = [dataclasses.replace(region, grid=(chunks,))]
        return Machine(64, slowness).cycles(block) - cost.hand_over(chunks, 64)

    one = cycles(1)
    assert [cycles(n) / one for n in (64, 65, 256)] == pytest.approx([1, 2, 4])
    assert [cycles(n, slowness=2) / one for n in (64, 512)] == pytest.approx([2, 10])
    assert 0 < cost.hand_over(2, 2) < cost.hand_over(2, 64) < cost.hand_over(64, 64)


def test_each_chunk_of_rows_pays_to_pack_a_transposed_panel():
    (kernel,) = step(lambda a, b: a @ b.T, 1, (64, 256), (256, 256))
    costs = cost.Cost.of(kernel, ())
    assert costs.packing((1, 256)) > 0.9 * costs.packing((64, 256)) > 0
    assert grid.plan_grid(kernel, 64, ()).cycles > costs.cycles(kernel.shape) / 64


def test_64_threads_speed_up_a_big_mlp_even_if_one_is_slow():
    graph = graph_of("big-mlp")
    alone, shared = Machine(1).cycles(step_of(graph, 1)), step_of(graph, 64)
    assert 48 < alone / Machine(64).cycles(shared) < 64
    assert Machine(64, 2).cycles(shared) < 1.25 * Machine(64).cycles(shared)
