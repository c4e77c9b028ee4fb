"""State that a program overwrites, and updates that loops make where the values lie."""

import random
import re

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import walk
from ranvier.backends.native.target import make_target
from ranvier.core import tracing
from tests.backends.native.random_graphs import assert_same_bits, run_in_place

STATE = ((0, 0),)


def put(c, i):
    return c.at[:, i].set(7.0)


def put_if(c, i):
    return rv.cond(i % 2 == 1, put, lambda c, _: c, c, i)


def put_then_read(c, i):
    new = put(c, i)
    return new, new[:, i - 1]


def read_both(c, i):
    new = put(c, i)
    return new, new[:, i] + c[:, i] + c[:, 0]


def read_between(c, i):
    first = put(c, i)
    return first.at[:, i].add(1.0), first[:, i]


def read_in_branch(c, i):
    return rv.cond(i > 0, lambda: (put(c, i), c[:, i]), lambda: (c, c[:, 0]))


def count_up(c, i):
    return rv.while_loop(lambda s: s[1] < 5, lambda s: (put(*s), s[1] + 1), (c, i))[0]


# Each takes state of the shape (3, n, 4) and an index, and gives the new state first.
UPDATES = {
    "nothing": lambda c, i: (c, c[:, i]),
    "first axis": lambda c, i: c.at[i % 3, i].add(1.0),
    "middle axis": put,
    "fixed slots": lambda c, i: (c.at[:, 3].set(c[:, 4] + 1).at[:, 2:4].add(c[:, 3:5]), c[:, 3]),
    "last axis": lambda c, i: c.at[:, 2:7, i % 4].add(1.0),
    "one layer": lambda c, i: c.at[1, i, ::-2].set(rv.arange(2.0)),
    "repeats": lambda c, i: c.at[:, i + rv.arange(4) // 2].add(0.3),
    "block": lambda c, i: rv.dynamic_update_slice(c, rv.ones((3, 2, 4)), (0, i, 0)),
    "corner": lambda c, i: rv.dynamic_update_slice(c, rv.ones((2, 2, 2)), (i % 2, 1, i % 3)),
    "from itself": lambda c, i: c.at[:, i].set(c[:, 0] + c[:, i - 1]),
    "mapped": lambda c, i: rv.vmap(lambda row, j: row.at[j].set(1.0))(c, i + rv.arange(3)),
    "reshaped": lambda c, i: c.reshape((-1, 4)).at[i].set(1.0).reshape(c.shape),
    "branch": put_if,
    "before a branch": lambda c, i: put_if(put(c, i + 1), i),
    "two branches": lambda c, i: put_if(put_if(c, i), i + 1),
    "new rows": put_then_read,
    "old rows": lambda c, i: (c.at[:, i].add(1.0), c[:, i - 1]),
    "old and new rows": read_both,
    "rows between two writes": read_between,
    "old rows in a branch": read_in_branch,
    "while": count_up,
    "layer by layer": lambda c, i: rv.scan(lambda j, row: (j + 1, row.at[j].set(1.0)), i, c)[1],
}


def in_a_loop(update):
    def step(c, i):
        result = update(c, i)
        return result if isinstance(result, tuple) else (result, None)

    return lambda c, i: rv.scan(step, c, i + rv.arange(3))


def graph_for(fn, rows, dtype=rv.float32):
    return rv.make_graph(fn)(rv.Spec((3, rows, 4), dtype), rv.Spec((), rv.int64))


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_costs_nothing_for_the_rows_that_it_leaves_alone(name, looped):
    fn = in_a_loop(UPDATES[name]) if looped else UPDATES[name]
    program = schedule(graph_for(fn, 9999), 1, overwrites=STATE)
    assert all(each.size < 100 for each in walk(program.body) if isinstance(each, Kernel))
    assert program.arena_size < 9999

    arguments = np.arange(3 * 40 * 4, dtype=np.float32).reshape(3, 40, 4), np.int64(1)
    results = run_in_place(graph_for(fn, 40), arguments, make_target(None, 1), STATE)
    expected = rv.tree.leaves(rv.jit(fn, backend="numpy")(*arguments))
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, np.asarray(wanted), name)


def test_adding_to_half_floats_widens_only_the_chosen_rows():
    program = schedule(graph_for(UPDATES["repeats"], 9999, rv.bfloat16), 1, overwrites=STATE)
    assert all(each.size < 100 for each in walk(program.body) if isinstance(each, Kernel))


def test_state_that_is_still_needed_is_copied_at_the_end():
    graph = graph_for(lambda c, i: c[:, ::-1] + 1, 40)
    assert re.search(r"\[480\] copy$", str(schedule(graph, 1, overwrites=STATE)))


def refuse(x):
    raise KeyError("refused")


def checked_in_a_round(c, i):
    def step(state):
        c, j = state
        return c.at[:, 0].add(1.0) + 1, j + 1 + rv.arange(3)[j]

    return rv.while_loop(lambda state: True | (state[1] > 0), step, (c, i))[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda c, i: (put(c, i), c[0, i + 99]),
        lambda c, i: (c + 1, c[0, 0, i + 99]),
        lambda c, i: (new := put(c, i), new[0, i + 99]),
        lambda c, i: (new := c * 2 + 1, c[0, new[0, 0, 0].astype(rv.int64) + 99]),
        lambda c, i: (put(c, i), rv.debug.callback(refuse, i)),
        lambda c, i: (count_up(c, i), rv.arange(3)[i + 99]),
        checked_in_a_round,
    ],
)
def test_a_call_that_fails_leaves_its_state_as_it_was(fn):
    graph, constants = tracing.trace(
        lambda *given: rv.tree.leaves(fn(*given)),
        [rv.Spec((3, 40, 4), rv.float32), rv.Spec((), rv.int64)],
    )
    state = np.zeros((3, 40, 4), np.float32)
    arguments = [*constants, state, np.int64(3)]
    with pytest.raises((rv.Error, KeyError), match=r"range|refused"):
        run_in_place(graph, arguments, make_target(None, 1), ((len(constants), 0),), copy=False)
    assert not state.any()


def test_a_donated_tensor_outlives_a_failure_only_if_it_was_not_written():
    def write_and_follow(c, i):
        new = put(c, i)
        return new, new[0, new[0, i, 0].astype(rv.int64)]

    write = rv.jit(write_and_follow, backend="native", donate=0)
    cache = rv.jit(lambda: rv.zeros((3, 5, 4)), backend="native")()
    with pytest.raises(IndexError, match="index 9"):
        write(cache, rv.asarray(9))
    assert not np.asarray(rv.any(cache != 0))
    cache = rv.jit(lambda: rv.zeros((3, 5, 9999)), backend="native")()
    with pytest.raises(IndexError, match="index 7"):
        write(cache, rv.asarray(1))
    with pytest.raises(rv.Error, match="donated"):
        cache.tolist()


def tangled(chooser, versions, i, depth=0):
    """Two more versions of state and a row, from updates of any of `versions`, old or new."""
    versions, row = list(versions), 0.0

    def pick():
        return chooser.choice(versions + versions[-2:] * 2)

    def nested(pair):
        return tangled(chooser, [pick(), *pair][chooser.random() < 0.8 :], i, depth + 1)

    for _ in range(chooser.randint(1, 4)):
        c, j = pick(), (i + chooser.randrange(4)) % 6
        match chooser.randrange(10 if depth < 2 else 6):
            case 0 | 1:
                versions.append(c.at[:, j].add(pick()[:, chooser.choice([0, j, j - 1])] + 1))
            case 2:
                versions.append(
                    chooser.choice([c + pick(), c[:, ::-1], c.reshape((6, 12)).T.reshape(c.shape)])
                )
            case 3:
                versions.append(c.at[:, c[0, j, 0].astype(rv.int64) % 6].set(row))
            case 4 | 5:
                row = row + c[:, chooser.choice([0, j])]
            case 6 | 7:
                branches = [nested, chooser.choice([nested, lambda pair: (pair, pair[0][:, 0])])]
                pair, more = rv.cond(j % 2 == 0, *branches, (c, pick()))
                versions, row = [*versions, *pair], row + more
            case 8:
                pair, rows = rv.scan(lambda pair, _: nested(pair), (c, pick()), rv.arange(2))
                versions, row = [*versions, *pair], row + rows[0] - rows[1]
            case 9:
                other = pick()
                write = lambda k, x: (k + 1, x.at[k % 6].set(x[k % 6 - 1] + other[0, 0]))  # noqa: B023, E731
                versions.append(rv.scan(write, j, c)[1])
    return (pick(), pick()), row + rv.zeros((3, 4))


@pytest.mark.parametrize("seed", range(20))
def test_tangled_updates_give_what_numpy_does(seed):
    arguments = [
        *np.random.default_rng(seed).integers(0, 9, (2, 3, 6, 4)).astype("f4"),
        np.int64(seed),
    ]
    graph = rv.make_graph(lambda a, b, i: tangled(random.Random(seed), [a, b], i))(*arguments)
    results = run_in_place(graph, arguments, make_target(None, 1), ((0, 0), (1, 1)))
    with rv.use_backend("numpy"):
        expected = tracing.evaluate(graph, [*map(rv.asarray, arguments)])
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, np.asarray(wanted), seed)
