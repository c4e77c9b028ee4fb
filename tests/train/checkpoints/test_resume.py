"""Exact resume: by checkpoints, by `from_state`, through files and through pickles."""

import functools
import itertools
import pickle

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.train.checkpoints import identity
from ranvier.train.events import EVENTS
from tests.train.loops import (
    COUNTER,
    Crash,
    bits,
    digest,
    examples,
    full_batches,
    full_trainer,
    quietly,
    raising,
    scripted,
    small_trainer,
)

EPOCHS = 12


def test_stopping_after_each_step_in_turn_changes_no_bit(backend, tmp_path):
    unbroken = quietly(full_trainer(), full_batches(), epochs=EPOCHS)
    assert unbroken.halted
    assert 3 <= unbroken.epoch < EPOCHS
    for step in range(1, unbroken.step + 1):
        folder = tmp_path / str(step)
        interrupted = full_trainer().on(
            "iteration_completed", raising(KeyboardInterrupt), once=step
        )
        with pytest.raises(KeyboardInterrupt) as caught:
            quietly(interrupted.checkpoint(folder), full_batches(), epochs=EPOCHS)
        assert train.load_state(folder).step == caught.value.state.step == step

        resumed = full_trainer().checkpoint(folder)
        assert digest(quietly(resumed, full_batches(), epochs=EPOCHS, resume=True)) == digest(
            unbroken
        )

        halting = full_trainer().on("iteration_completed", train.State.halt, once=step)
        state = pickle.loads(pickle.dumps(quietly(halting, full_batches(), epochs=EPOCHS)))
        continued = full_trainer().from_state(state)
        assert digest(quietly(continued, full_batches(), epochs=EPOCHS)) == digest(unbroken)


def test_a_handler_on_every_step_changes_no_bit(backend):
    steps = []
    watched = full_trainer().on("iteration_completed", lambda state: steps.append(state.metrics))
    state = quietly(watched, full_batches(), epochs=3)
    assert len(steps) == 9
    assert digest(state) == digest(quietly(full_trainer(), full_batches(), epochs=3))


def test_a_state_from_any_handler_goes_on_exactly():
    states, loop = [], full_trainer()

    def collecting(bare):  # Chained first, so it sees an epoch before early stopping counts it.
        for event in EVENTS:
            bare = bare.on(event, states.append)
        return bare

    unbroken = quietly(full_trainer(first=collecting), full_batches(), epochs=EPOCHS)
    for state in states:
        continued = quietly(loop.from_state(state), full_batches(), epochs=EPOCHS)
        assert digest(continued) == digest(unbroken)


def recording(loop):
    def note(event):
        return lambda s: s.replace(memory={"seen": [*s.memory.get("seen", []), (event, s.step)]})

    for event in EVENTS:
        loop = loop.on(event, note(event))
    return loop.on("iteration_completed", train.State.halt_epoch, once=4)


@pytest.mark.parametrize("error", [KeyboardInterrupt, Crash])
@pytest.mark.parametrize(
    ("event", "number"),
    [
        ("started", 1),
        ("epoch_started", 2),
        ("iteration_started", 2),
        ("iteration_completed", 3),
        ("iteration_completed", 4),
        ("epoch_completed", 1),
        ("epoch_halted", 2),
        ("completed", 1),
    ],
)
def test_each_event_is_handled_once_wherever_the_run_stops(tmp_path, event, number, error):
    unbroken = quietly(recording(COUNTER), [1, 2, 3], epochs=3)
    broken = recording(COUNTER.on(event, raising(error), once=number)).checkpoint(tmp_path, every=1)
    with pytest.raises(error):
        quietly(broken, [1, 2, 3], epochs=3)
    resumed = quietly(recording(COUNTER).checkpoint(tmp_path), [1, 2, 3], epochs=3, resume=True)
    assert resumed.memory == unbroken.memory
    assert digest(resumed) == digest(unbroken)


def noisy_step(carry, x, key):
    noise = rv.random.uniform(key, ())
    return {"sum": carry["sum"] * 0.5 + rv.sum(x) * noise}, {"noise": noise}


NOISY = train.Loop(noisy_step, lambda x, key: {"sum": rv.random.uniform(key, ())}, seed=7)
ROWS = np.arange(10, dtype=np.float32)


class Dataset:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


def endless():
    count = 0
    while True:
        count += 1
        yield np.full(1 + count % 2, count, np.float32)


SOURCES = {
    "arrays": lambda: data.batches(ROWS, 3, shuffle=True),
    "dataset": lambda: data.batches(Dataset(), 3, shuffle=True).prefetch(),
    "mapped": lambda: data.batches(ROWS, 3).map(lambda x, key: x + rv.random.normal(key, x.shape)),
    "list": lambda: np.array_split(ROWS, 4),
    "function": lambda: lambda epoch: (ROWS[: i + 1] + epoch for i in range(4)),
    "endless": endless,
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_custom_loop_resumes_on_every_kind_of_source(tmp_path, source):
    options = {"epochs": 2, "iterations": 4}
    unbroken = quietly(NOISY, SOURCES[source](), **options)
    for step in range(2, 9):
        loop = NOISY.checkpoint(tmp_path / str(step), every=1)
        with pytest.raises(Crash):
            quietly(
                loop.on("iteration_completed", raising(Crash), once=step),
                SOURCES[source](),
                **options,
            )
        assert digest(quietly(loop, SOURCES[source](), resume=True, **options)) == digest(unbroken)


@pytest.mark.parametrize("event", ["iteration_started", "iteration_completed"])
def test_a_generator_that_is_passed_again_is_not_skipped_twice(event):
    stream, options = endless(), {"epochs": 2, "iterations": 4}
    state = quietly(NOISY.on(event, train.State.halt, once=3), stream, **options)
    continued = quietly(NOISY.from_state(state), stream, **options)
    assert digest(continued) == digest(quietly(NOISY, endless(), **options))


def test_an_iterator_written_in_c_is_not_skipped_twice(tmp_path):
    stream = itertools.count(1)
    first = quietly(COUNTER, stream, iterations=2)
    saving = COUNTER.checkpoint(tmp_path)
    second = quietly(saving.from_state(first), stream, epochs=2, iterations=2)
    assert second.carry.item() == 10
    assert quietly(saving, stream, epochs=3, iterations=2, resume=True).carry.item() == 21


@pytest.mark.parametrize("before", [list, iter])
def test_a_new_stream_loses_no_batches_to_the_steps_of_a_finished_source(before):
    state = pickle.loads(pickle.dumps(quietly(COUNTER, before([1, 2, 3]))))
    loop, options = COUNTER.from_state(state), {"epochs": 3, "iterations": 2}
    assert quietly(loop, iter([10, 20, 30, 40]), **options).carry.item() == 106
    halted = quietly(loop.on("epoch_completed", train.State.halt), iter([10, 20]), **options)
    assert quietly(COUNTER.from_state(halted), iter([10, 20, 30, 40]), **options).carry == 106


def test_a_streamed_state_keeps_its_memory():
    loop = COUNTER.on("epoch_completed", lambda s: s.memory.setdefault("seen", []).append(s.epoch))
    states = list(loop.stream([1], epochs=2, progress=False))
    assert [state.memory for state in states] == [{"seen": [1]}, {"seen": [1, 2]}]


def test_a_custom_loop_with_another_size_of_carry_does_not_resume(tmp_path):
    def run(width):
        loop = train.Loop(lambda c, x, key: (c, {}), lambda x, key: {"w": rv.zeros(width)})
        quietly(loop.checkpoint(tmp_path), [1], resume=True)

    run(2)
    with pytest.raises(rv.Error, match=r"init makes differs at w.*\(2,\).*\(3,\)"):
        run(3)


def test_the_loss_scale_resumes(tmp_path):
    model = (nn.Input("x") >> nn.Dense(1)).mixed_precision("float16")
    loop = train.trainer(model, "mean_squared_error", optim.sgd(1e-3))
    x, y = examples(8)
    batches = data.batches((x, 50.0 * y), 4)
    quietly(loop.checkpoint(tmp_path), batches, epochs=2)
    resumed = quietly(loop.checkpoint(tmp_path), batches, epochs=6, resume=True)
    assert resumed.carry["loss_scale"]["scale"].item() < 2**15
    assert digest(resumed) == digest(quietly(loop, batches, epochs=6))


@pytest.mark.parametrize("stop_first", [True, False])
def test_early_stopping_remembers_across_a_resume(tmp_path, capsys, stop_first):
    def build():
        loop = scripted([5, 3, 4, 4, 4, 1])
        if stop_first:
            return loop.checkpoint(tmp_path).early_stop("validation_loss", 3).validate([0])
        return loop.validate([0]).early_stop("validation_loss", 3).checkpoint(tmp_path)

    quietly(build(), [0], epochs=4)
    state = quietly(build(), [0], epochs=10, resume=True)
    assert (state.epoch, state.halted) == (5, True)
    assert state.memory["early_stop/validation_loss"]["best"] == 3
    assert capsys.readouterr().err == ""

    assert quietly(build(), [0], epochs=10, resume=True).step == 5
    assert "No epochs left" in capsys.readouterr().err
    assert quietly(build().from_state(state), [0], epochs=10).step == 5


@pytest.mark.parametrize("by", ["schedule", "handler"])
def test_a_halving_rate_does_not_shift(tmp_path, by):
    rates = []
    rate = optim.exponential_decay(1.0, 2, 0.5, staircase=True) if by == "schedule" else 1.0
    loop = small_trainer(optim.sgd(rate)).checkpoint(tmp_path)
    loop = loop.on("epoch_started", lambda state: rates.append(state.learning_rate))
    if by == "handler":
        loop = loop.on("epoch_completed", lambda s: s.replace(learning_rate=s.learning_rate / 2))
    for epochs in (2, 4):
        quietly(loop, data.batches(examples(8), 4), epochs=epochs, resume=True)
    assert rates == [1, 0.5, 0.25, 0.125]
    assert train.load_state(tmp_path).learning_rate == 0.0625


def test_raising_the_limit_runs_only_the_rest(tmp_path, capsys):
    loop, steps = full_trainer(patience=10).checkpoint(tmp_path), []
    third = quietly(loop, full_batches(), epochs=3)
    counted = loop.on("iteration_completed", lambda state: steps.append(state.step))
    state = quietly(counted, full_batches(), epochs=5, resume=True)
    assert steps == [10, 11, 12, 13, 14, 15]
    # The first run returned its best weights, and neither way of going on may start from those.
    unbroken = digest(quietly(full_trainer(patience=10), full_batches(), epochs=5))
    continued = quietly(full_trainer(patience=10).from_state(third), full_batches(), epochs=5)
    assert digest(state) == digest(continued) == unbroken

    assert digest(quietly(loop, full_batches(), epochs=5, resume=True)) == unbroken
    assert "epochs=5 is the total" in capsys.readouterr().err


def own_loss(power):
    return lambda y, p: rv.mean(abs(rv.one_hot(y, 3) - p) ** power)


def changed_rows():
    x, y = examples(8)
    x[7, 3] += 1
    return x, y


BATCHES = data.batches(examples(8), 4, shuffle=True)
CHANGES = {
    "model.*dense_0.*units=5.*units=6": lambda: (
        small_trainer(units=6),
        BATCHES,
    ),
    "loss differs: it was categorical_cross_entropy": lambda: (
        small_trainer(loss="kl_divergence"),
        BATCHES,
    ),
    "optimizer.*0.05.*0.04": lambda: (small_trainer(optim.adam(0.04)), BATCHES),
    "optimizer": lambda: (small_trainer(optim.sgd(0.05)), BATCHES),
    "the seed": lambda: (small_trainer(seed=1), BATCHES),
    "shuffle seed": lambda: (small_trainer(), data.batches(examples(8), 4, True, seed=1)),
    "batch size": lambda: (small_trainer(), data.batches(examples(8), 2, True)),
    "data's contents": lambda: (small_trainer(), data.batches(changed_rows(), 4, True)),
    "data's kind": lambda: (small_trainer(), list(BATCHES)),
    "kind of loop": lambda: (COUNTER, BATCHES),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_resuming_another_run_names_the_cause(tmp_path, cause):
    quietly(small_trainer().checkpoint(tmp_path), BATCHES)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    loop, batches = CHANGES[cause]()
    with pytest.raises(rv.Error, match=cause):
        quietly(loop.checkpoint(tmp_path), batches, epochs=2, resume=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_own_code_is_known_by_what_it_computes(tmp_path):
    def run(power, epochs):
        loop = small_trainer(loss=own_loss(power)).checkpoint(tmp_path)
        return quietly(loop, BATCHES, epochs=epochs, resume=True)

    run(2, epochs=1)
    assert run(2, epochs=2).epoch == 2
    with pytest.raises(rv.Error, match=r"traced step .* differs"):
        run(3, epochs=3)


def test_own_code_that_another_release_traces_differently_still_resumes(tmp_path, monkeypatch):
    def run(epochs, loss):
        loop = small_trainer(loss=loss).checkpoint(tmp_path)
        return quietly(loop, BATCHES, epochs=epochs, resume=True)

    run(1, own_loss(2))
    monkeypatch.setattr(identity, "_library", lambda: "later")
    assert run(2, own_loss(2)).epoch == 2
    monkeypatch.setattr(identity, "_library", lambda: "later still")
    with pytest.warns(RuntimeWarning, match="another release") as caught:
        assert run(3, own_loss(3)).epoch == 3
    assert "/src/ranvier/" not in caught[0].filename
    with pytest.raises(rv.Error, match="traced step"):
        run(4, own_loss(4))


def test_a_model_is_known_by_what_it_computes_and_not_by_its_bytecode(tmp_path):
    def run(epochs, function):
        model = nn.Input("x") >> nn.Lambda(function) >> nn.Dense(3, use_bias=True)
        loop = train.trainer(model, "mean_squared_error", optim.adam(1, b1=0.9))
        batches = data.batches((examples(8)[0], np.ones((8, 3))), 4)
        return quietly(loop.checkpoint(tmp_path), batches, epochs=epochs, resume=True)

    run(1, lambda x: x * 2)
    assert run(2, lambda x, factor=2: rv.multiply(x, factor)).epoch == 2
    with pytest.raises(rv.Error, match="model layer"):
        run(3, lambda x: x * 3)


def test_arguments_at_their_defaults_are_no_change(tmp_path):
    quietly(small_trainer(optim.adam(0.05)).checkpoint(tmp_path), BATCHES)
    loop = small_trainer(optim.adam(b2=np.float64(0.999), learning_rate=0.05, eps_root=0))
    assert quietly(loop.checkpoint(tmp_path), BATCHES, epochs=2, resume=True).epoch == 2


def test_a_loss_option_is_named_when_it_changes(tmp_path):
    def run(amount):
        loss = functools.partial(nn.losses.categorical_cross_entropy, label_smoothing=amount)
        quietly(small_trainer(loss=loss).checkpoint(tmp_path), BATCHES, resume=True)

    run(0.1)
    with pytest.raises(rv.Error, match=r"label_smoothing=0\.1.*label_smoothing=0\.2"):
        run(0.2)


def test_a_changed_list_or_captured_array_is_noticed(tmp_path):
    def run(scale, batches):
        loop = train.Loop(lambda c, x, key: (c + x * scale[0], {}), lambda x, key: 0)
        quietly(loop.checkpoint(tmp_path), batches, epochs=2, resume=True)

    run(rv.asarray([2]), [1, 2])
    with pytest.raises(rv.Error, match="contents"):
        run(rv.asarray([2]), [1, 3])
    with pytest.raises(rv.Error, match="traced step"):
        run(rv.asarray([3]), [1, 2])


def test_from_state_takes_the_new_rate_and_keeps_the_moments(tmp_path):
    state = quietly(small_trainer().checkpoint(tmp_path), BATCHES)
    loop = small_trainer(optim.adam(0.0), seed=9).checkpoint(tmp_path)
    later = quietly(loop.from_state(train.load_state(tmp_path)), BATCHES, epochs=2)
    assert (later.step, later.learning_rate, later.history[0]) == (4, 0, state.history[0])
    assert bits(later.weights) == bits(state.weights)
    assert quietly(loop, BATCHES, epochs=3, resume=True).step == 6


def test_from_state_refuses_shapes_that_do_not_fit():
    state = quietly(small_trainer(), BATCHES)
    with pytest.raises(ValueError, match=r"(?s)dense_0/kernel.*\(4, 5\).*\(4, 6\)"):
        quietly(small_trainer(units=6).from_state(state), BATCHES, epochs=2)
    with pytest.raises(ValueError, match="fresh optimizer"):
        quietly(small_trainer(optim.sgd(0.1)).from_state(state), BATCHES, epochs=2)
    with pytest.raises(ValueError, match="not a trainer's"):
        quietly(small_trainer().from_state(quietly(COUNTER, [1])), BATCHES, epochs=2)
    with pytest.raises(ValueError, match=r"sum: expected float32\[\], found nothing"):
        quietly(NOISY.from_state(quietly(COUNTER, [1])), [1.0], epochs=2)


@pytest.mark.parametrize(("first", "second"), [("xla", "native"), ("native", "xla")])
def test_a_checkpoint_goes_on_under_another_backend(tmp_path, first, second):
    loop = full_trainer().checkpoint(tmp_path)
    with rv.use_backend(first):
        expected = quietly(full_trainer(), full_batches(), epochs=2).history[-1]["loss"]
        quietly(loop, full_batches())
    with rv.use_backend(second):
        state = quietly(loop, full_batches(), epochs=2, resume=True)
    assert state.history[-1]["loss"] == pytest.approx(expected, rel=1e-4)
