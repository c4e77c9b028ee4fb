"""Events, filters, halting, sources of batches, streams and interrupts."""

import itertools
import signal
import threading

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, train
from ranvier.train.events import EVENTS
from ranvier.train.step.stepper import Stepper
from tests.train.loops import (
    COUNTER,
    Crash,
    bits,
    digest,
    examples,
    quietly,
    raising,
    small_trainer,
)

ROWS = np.arange(12)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts its background jobs with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def events_of(loop, batches, **options):
    seen = []
    for event in EVENTS:
        loop = loop.on(
            event, lambda s, event=event: seen.append((event, s.epoch, s.iteration, s.step))
        )
    return quietly(loop, batches, **options), seen


@pytest.mark.parametrize("batches", [[1, 2], data.batches(ROWS[:3], 2)], ids=["list", "arrays"])
def test_events_come_in_order_with_counts_of_what_is_complete(batches):
    assert events_of(COUNTER, batches)[1] == [
        ("started", 0, 0, 0),
        ("epoch_started", 0, 0, 0),
        ("iteration_started", 0, 0, 0),
        ("iteration_completed", 0, 1, 1),
        ("iteration_started", 0, 1, 1),
        ("iteration_completed", 0, 2, 2),
        ("epoch_completed", 1, 0, 2),
        ("completed", 1, 0, 2),
    ]


@pytest.mark.parametrize(
    ("event", "options", "steps"),
    [
        ("iteration_completed", {"every": 5}, [5, 10, 15]),
        ("iteration_completed", {"once": 7}, [7]),
        ("iteration_completed", {"once": True}, [1]),
        ("iteration_completed", {"every": 2, "when": lambda s: s.step % 3 == 0}, [6, 12, 18]),
        ("iteration_started", {"every": 5}, [4, 9, 14]),
        ("iteration_started", {"once": 8}, [7]),
        ("epoch_started", {"every": 2}, [6]),
        ("epoch_completed", {"every": 2}, [12]),
        ("epoch_completed", {"when": lambda s: s.epoch != 2}, [6, 18]),
    ],
)
def test_filters(event, options, steps):
    seen = []
    loop = COUNTER.on(event, lambda state: seen.append((state.step, state.carry.item())), **options)
    quietly(loop, data.batches(ROWS, 2), epochs=3)
    assert seen == [(step, np.tile(ROWS, 3)[: 2 * step].sum()) for step in steps]


def test_steps_between_handlers_are_grouped(monkeypatch):
    calls = []
    advance = Stepper.advance
    monkeypatch.setattr("ranvier.train.step.stepper.SECONDS_PER_CALL", 1e6)
    monkeypatch.setattr(
        Stepper,
        "advance",
        lambda self, state, *rest: calls.append(state.step) or advance(self, state, *rest),
    )
    loop = COUNTER.on("iteration_completed", lambda state: None, every=8)
    quietly(loop, data.batches(ROWS, 2), epochs=2)
    assert calls == [0, 1, 6, 8]


def test_a_backend_that_does_not_group_gives_the_same_bits(monkeypatch):
    def run():
        loop = train.Loop(lambda c, x, key: (c * 3 + rv.sum(x), {}), lambda x, key: 0)
        return digest(quietly(loop, data.batches(ROWS, 5, shuffle=True), epochs=2))

    grouped = run()
    monkeypatch.setattr(train.placement.Placement, "groups_steps", lambda self, step: False)
    assert run() == grouped


def test_halting_an_epoch_counts_it_and_goes_on():
    loop = COUNTER.validate([4]).on("iteration_completed", train.State.halt_epoch, once=1)
    state, seen = events_of(loop, [1, 2, 3], epochs=2)
    ends = [event for event, *_ in seen if "iteration" not in event and "started" not in event]
    assert ends == ["epoch_halted", "epoch_completed", "completed"]
    assert state.history == [{"loss": 1, "validation_loss": 4}, {"loss": 2, "validation_loss": 4}]


def test_an_epoch_halted_before_its_first_step_has_no_figures():
    loop = COUNTER.on("epoch_started", train.State.halt_epoch, once=1).early_stop("loss")
    assert quietly(loop, [3], epochs=2).history == [{}, {"loss": 3}]


@pytest.mark.parametrize(
    ("event", "step"),
    [("started", 0), ("epoch_started", 0), ("iteration_started", 0), ("iteration_completed", 1)],
)
def test_halting_lets_the_other_handlers_of_the_event_run(event, step):
    state, seen = events_of(COUNTER.on(event, train.State.halt), [1, 2], epochs=None)
    assert [name for name, *_ in seen[-2:]] == [event, "halted"]
    assert (state.step, state.history, state.halted) == (step, [], True)


def test_a_handler_can_change_the_carry_and_add_figures():
    loop = COUNTER.on("iteration_completed", lambda state: state.replace(carry=100), once=1)
    loop = loop.on("epoch_completed", lambda s: s.replace(metrics={**s.metrics, "total": s.carry}))
    assert quietly(loop, [1, 2], epochs=2).history == [
        {"loss": 1.5, "total": 102},
        {"loss": 1.5, "total": 105},
    ]


def test_earlier_states_stay_as_they_were():
    def count(state):
        state.memory["count"] = state.memory.get("count", 0) + 1

    loop = COUNTER.on("epoch_completed", count)
    states = list(loop.stream([1, 2], epochs=3, progress=False))
    for other in ([5], [7]):
        quietly(loop.from_state(states[0]), other, epochs=3)
    assert [(s.carry.item(), s.history, s.memory) for s in states] == [
        (3 * n, [{"loss": 1.5}] * n, {"count": n}) for n in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    "batches", [itertools.count(), range(1000), data.batches(np.ones(700, int), 2)]
)
def test_iterations_is_an_exact_cap(batches):
    assert quietly(COUNTER, batches, epochs=3, iterations=100).step == 300


def test_an_endless_stream_loses_no_batch_between_epochs():
    loop = COUNTER.on("iteration_started", train.State.halt_epoch, when=lambda s: s.iteration == 2)
    stream = itertools.count()
    assert quietly(loop, stream, epochs=3).carry.item() == sum(range(6))
    stream = itertools.count()
    quietly(COUNTER, stream, epochs=2, iterations=3)
    assert next(stream) == 6


def test_a_function_is_asked_for_each_epoch_once():
    asked = []
    state = quietly(COUNTER, lambda epoch: asked.append(epoch) or [epoch], epochs=3)
    assert (asked, state.carry.item()) == ([0, 1, 2], 3)


def test_gathered_batches_are_those_that_the_data_gives(backend):
    def step(carry, batch, key):
        return carry * 7 % 1009 + rv.sum(batch["x"] * rv.arange(2)) * batch["y"][0], {}

    source = {"x": ROWS[:, None] * [1, 2], "y": ROWS}
    batches, loop = data.batches(source, 5, shuffle=True), train.Loop(step, lambda b, key: 0)
    assert digest(quietly(loop, batches, epochs=3)) == digest(
        quietly(loop, batches.epoch, epochs=3)
    )


def test_a_source_may_refill_one_array_or_give_lists(backend):
    def refilling():
        buffer = np.zeros(2, int)
        for value in range(5):
            buffer[:] = value
            yield buffer

    keeps = train.Loop(lambda carry, x, key: ((carry[1], x), {}), lambda x, key: (x, x))
    assert [x.tolist() for x in quietly(keeps, refilling()).carry] == [[3, 3], [4, 4]]
    assert quietly(COUNTER, [[[1, 2], [3, 4]]]).carry.item() == 10


def test_tuples_may_be_refilled_and_change_their_types_from_batch_to_batch(backend):
    def batches():
        buffer = np.zeros((2, 2), np.float32)
        for value in range(1, 4):
            buffer[:] = value
            yield buffer, buffer.T[::-1]
        yield buffer, np.full((2, 2), 5, np.int32)
        yield buffer, np.ones((1, 4), np.int32)
        yield buffer, [1.0, 2.0]
        yield (buffer,)

    def step(total, batch, key):
        return total + sum(rv.sum(rv.astype(part, rv.float32)) for part in batch), {}

    totals = []
    loop = train.Loop(step, lambda batch, key: 0.0).on("iteration_completed", totals.append)
    quietly(loop, batches())
    assert [state.carry.item() for state in totals] == [8, 24, 48, 80, 96, 111, 123]


def test_keys_differ_by_step_and_seed_and_from_that_of_init():
    def draws(seed):
        seen = []
        loop = train.Loop(
            lambda _, x, key: (rv.random.bits(key, (2,)), {}),
            lambda x, key: rv.random.bits(key, (2,)),
            seed,
        )
        for event in ("started", "iteration_completed"):
            loop = loop.on(event, lambda state: seen.append(tuple(state.carry.tolist())))
        quietly(loop, [0, 0], epochs=2)
        return seen

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 10


def test_a_stream_ends_with_the_state_of_a_run_and_holds_nothing_between_epochs(tmp_path):
    loop = COUNTER.early_stop("loss", patience=1, restore_best=True)
    stream = loop.checkpoint(tmp_path).stream([1, 2], epochs=9, progress=False)
    first = next(stream)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    last = next(stream)
    assert (first.carry.item(), digest(last)) == (3, digest(quietly(loop, [1, 2], epochs=9)))
    assert quietly(loop.checkpoint(tmp_path), [1, 2], epochs=9, resume=True).halted
    assert list(stream) == []


def interrupting(number):
    return lambda _state: signal.raise_signal(number)


@pytest.mark.parametrize(
    ("handler", "error"),
    [
        (raising(KeyboardInterrupt), KeyboardInterrupt),
        (interrupting(signal.SIGINT), KeyboardInterrupt),
        (interrupting(signal.SIGTERM), SystemExit),
    ],
)
def test_an_interrupt_keeps_the_state_and_the_first_weights(backend, handler, error):
    loop, batches = small_trainer(), data.batches(examples(8), 4)
    weights = quietly(loop, batches, epochs=0).weights
    before = bits(weights)
    with pytest.raises(error) as caught:
        quietly(loop.on("iteration_completed", handler, once=3), batches, weights, epochs=4)
    assert caught.value.state.step == 3
    assert bits(weights) == before
    continued = quietly(loop.from_state(caught.value.state), batches, epochs=4)
    assert digest(continued) == digest(quietly(loop, batches, epochs=4))
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_second_ctrl_c_stops_at_once_with_the_last_whole_state():
    reached = []

    def impatient(_state):
        signal.raise_signal(signal.SIGINT)
        reached.append("first")
        signal.raise_signal(signal.SIGINT)
        reached.append("second")

    with pytest.raises(KeyboardInterrupt) as caught:
        quietly(COUNTER.on("iteration_completed", impatient, once=2), [1, 2, 3])
    assert (reached, caught.value.state.step) == (["first"], 1)


def test_ctrl_c_in_validation_repeats_it_after_a_resume(tmp_path):
    def validation(_epoch):
        yield 4
        signal.raise_signal(signal.SIGINT)
        yield 6

    with pytest.raises(KeyboardInterrupt):
        quietly(COUNTER.validate(validation).checkpoint(tmp_path), [1, 2])
    loop = COUNTER.validate(lambda epoch: [4, 6]).checkpoint(tmp_path)
    assert quietly(loop, [1, 2], resume=True).history == [{"loss": 1.5, "validation_loss": 5}]


def test_a_signal_that_also_breaks_the_loader_still_checkpoints(tmp_path):
    def loader():
        yield 1
        signal.raise_signal(signal.SIGTERM)
        raise Crash

    with pytest.raises(SystemExit) as caught:
        quietly(COUNTER.checkpoint(tmp_path), loader())
    assert isinstance(caught.value.__context__, Crash)
    assert train.load_state(tmp_path).step == 1


def test_ctrl_c_at_the_very_end_is_not_lost():
    with pytest.raises(KeyboardInterrupt) as caught:
        quietly(COUNTER.on("completed", interrupting(signal.SIGINT)), [1])
    assert caught.value.state.epoch == 1


def test_a_programs_own_signal_handler_stays_in_charge():
    received = []
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        state = quietly(COUNTER.on("started", interrupting(signal.SIGTERM)), [1])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (received, state.step) == ([True], 1)


def test_one_loop_runs_in_several_threads():
    loop, batches, results = small_trainer(), data.batches(examples(8), 4, shuffle=True), []
    threads = [
        threading.Thread(target=lambda: results.append(digest(quietly(loop, batches, epochs=20))))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [digest(quietly(loop, batches, epochs=20))] * 3


def test_the_guard_names_the_step_and_keeps_it_from_the_checkpoints(backend, tmp_path):
    loop = train.Loop(lambda n, x, key: (n + 1, {"loss": 1 / (n - 40.0)}), lambda x, key: 0)
    guarded = loop.stop_on_non_finite().checkpoint(tmp_path)
    with pytest.raises(train.NonFiniteError, match=r"inf at step 41, .* step 11 of epoch 2") as got:
        quietly(guarded, data.batches(np.zeros(30), 1), epochs=3)
    assert got.value.state.carry.item() == 40
    assert train.load_state(tmp_path).step == 30
