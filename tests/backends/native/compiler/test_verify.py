"""The verifier catches schedules that are broken on purpose."""

import dataclasses
from unittest import mock

import pytest

import ranvier as rv
from ranvier.backends.native.compiler.schedule import inplace, schedule
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import (
    Factoring,
    Loop,
    Region,
    Substitution,
    walk,
)
from ranvier.backends.native.compiler.schedule.verify import UnsoundError, verify


def graph_of(fn, *shapes):
    return rv.make_graph(fn)(*[rv.Spec(shape, rv.float32) for shape in shapes])


def layers():
    return schedule(graph_of(lambda x, w: rv.tanh(rv.tanh(x @ w) @ w) @ w, (8, 8), (8, 8)), 1)


def chunked():
    def fn(x):
        y = rv.exp(x)
        return y, rv.sum(y * y, axis=1)

    return schedule(graph_of(fn, (1024, 512)), 2)


def looped():
    def fn(h, w, xs):
        fixed = w @ w
        return rv.scan(lambda h, x: (new := rv.tanh(h @ fixed + x) @ w, new), h, xs)

    return schedule(graph_of(fn, (8, 8), (8, 8), (5, 8, 8)), 1)


def solved():
    return schedule(graph_of(rv.linalg.solve, (20, 20), (20, 20)), 1)


def solve_over_the_triangle(program):
    work = first(Substitution, program)
    work.inputs[0] = work.inputs[1]


def first(kind, program):
    return next(each for each in walk(program.body) if isinstance(each, kind))


def change_store(kernels, place, **changes):
    kernel: Kernel = kernels[place]
    *steps, store = kernel.steps
    store = store._replace(view=store.view._replace(**changes))
    kernels[place] = dataclasses.replace(kernel, steps=(*steps, store))


def change_drifts(program, place, change):
    stages = first(Region, program).stages
    stages[place] = stages[place].map_views(
        lambda view: view._replace(drift=(*map(change, view.drift),))
    )


def overlap(program):
    (a,), (b,) = program.body[0].writes, program.body[1].writes
    b.offset = a.offset + 64


def overlap_in_a_loop(program):
    (fixed,), loop = program.body[0].writes, first(Loop, program)
    (temporary,) = loop.body[0].writes
    temporary.offset = fixed.offset


def read_across_chunks(program):
    change_drifts(program, 1, lambda drift: 0 if drift > 1024 else drift)


def write_one_element_in_every_chunk(program):
    program.results.clear()
    change_drifts(program, 1, lambda drift: drift if drift > 1024 else 0)


def write_one_row_many_times(program):
    program.results.clear()
    change_store(program.body, 2, strides=(0, 1))


@pytest.mark.parametrize(
    ("make", "spoil", "fault"),
    [
        (layers, lambda p: change_store(p.body, 0, offset=1), "outside its buffer"),
        (layers, lambda p: change_store(p.body, 0, offset=-1), "outside its buffer"),
        (chunked, lambda p: change_drifts(p, 0, lambda drift: drift + 1), "outside its buffer"),
        (looped, lambda p: setattr(first(Loop, p), "length", 6), "outside its buffer"),
        (looped, lambda p: setattr(first(Loop, p), "length", 4), "not been written"),
        (layers, lambda p: p.body.reverse(), "not been written"),
        (layers, lambda p: p.body.pop(), "not been written"),
        (layers, lambda p: change_store(p.body, 0, buffer=p.arguments[0]), "to an argument"),
        (layers, write_one_row_many_times, "an element twice"),
        (chunked, write_one_element_in_every_chunk, "an element twice"),
        (chunked, read_across_chunks, "another chunk"),
        (layers, overlap, "another buffer has"),
        (looped, overlap_in_a_loop, "another buffer has"),
        (layers, lambda p: setattr(p, "scratch_offset", 128), "outside the arena"),
        (solved, lambda p: setattr(first(Factoring, p), "batch", 2), "outside its buffer"),
        (solved, lambda p: p.body.remove(first(Factoring, p)), "not been written"),
        (solved, lambda p: first(Factoring, p).outputs.reverse(), "not work in place"),
        (solved, solve_over_the_triangle, "still to read"),
    ],
)
def test_a_broken_schedule_is_caught(make, spoil, fault):
    program = make()
    verify(program, "arena")
    spoil(program)
    with pytest.raises(UnsoundError, match=fault):
        verify(program, "spoil")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.T + 1,
        lambda x: x @ x,
        lambda x: (y := x + 1, y @ x),
        lambda x: rv.scan(lambda y, _: (y + x, None), x, rv.arange(3))[0],
    ],
)
def test_a_careless_update_in_place_is_caught_after_its_stage(fn, monkeypatch):
    monkeypatch.setenv("RANVIER_VERIFY", "1")
    graph = graph_of(fn, (8, 8))
    schedule(graph, 1, overwrites=((0, 0),))
    with (
        mock.patch.object(inplace._Uses, "can_overwrite", return_value=True),
        pytest.raises(UnsoundError, match=r"(?s)overwrit.*stage inplace"),
    ):
        schedule(graph, 1, overwrites=((0, 0),))
