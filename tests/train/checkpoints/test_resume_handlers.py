"""A resume has the handlers that have a say in the result. Those that only watch may change."""

import argparse
import functools
import logging
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.train.checkpoints import code_text, own_handlers
from tests.train.loops import Crash, digest, examples, quietly, raising, scripted, small_trainer

pytestmark = pytest.mark.usefixtures("on_numpy")

LOOP = scripted([5, 3, 4, 4, 4, 1])
END = "epoch_completed"


STOPPING, SLOWING = LOOP.early_stop("loss", 5), LOOP.reduce_lr_on_plateau("loss", 0.5, 1)
PASS = LOOP.validate([0])


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (STOPPING, LOOP.early_stop("loss", 4), "early stopping.*patience=5.*patience=4"),
        (STOPPING, LOOP.early_stop("loss", 5, True), "early stopping.*restore_best=True"),
        (STOPPING, LOOP.early_stop("loss", 5, mode="max"), "early stopping"),
        (STOPPING, LOOP.early_stop("loss", 5, min_delta=1), "early stopping"),
        (STOPPING.validate([0]), PASS.early_stop("validation_loss", 5), "early stopping"),
        (STOPPING, LOOP, "early stopping.*is now none"),
        (LOOP, STOPPING, "early stopping differs: it was none"),
        (SLOWING, LOOP.reduce_lr_on_plateau("loss", 0.25, 1), "plateau.*factor=0.25"),
        (SLOWING, LOOP.reduce_lr_on_plateau("loss", 0.5, 1, min_lr=0.1), "plateau"),
        (SLOWING, LOOP, "plateau"),
        (PASS, LOOP.validate([1]), "validation data's contents"),
        (PASS, LOOP.validate([1], name="test"), "validation passes"),
        (PASS, LOOP, "validation passes"),
    ],
)
def test_other_built_in_handlers_are_refused(run, tmp_path, before, after, cause):
    run(before, 2)
    with pytest.raises(rv.Error, match=f"(?s){cause}.*from_state"):
        run(after, 4)
    going_on = after.from_state(train.load_state(tmp_path)).checkpoint(tmp_path)
    quietly(going_on, (0,), epochs=3)
    assert run(after, 4).epoch == 4


def test_patience_may_grow_until_it_has_run_out(run):
    run(LOOP.early_stop("loss", 2), 2)
    unbroken = quietly(LOOP.early_stop("loss", 3), (0,), epochs=6)
    assert digest(run(LOOP.early_stop("loss", 3), 6)) == digest(unbroken)
    with pytest.raises(rv.Error, match=r"(?s)patience=10.*from_state"):
        run(LOOP.early_stop("loss", 10), 6)


@pytest.mark.parametrize("options", [{}, {"best": "loss", "mode": "max"}])
def test_another_best_is_refused(run, options):
    run(LOOP, 2, best="loss")
    run(LOOP, 3, best="loss", mode="min", keep=1, every=7)
    with pytest.raises(rv.Error, match="best checkpoint differs"):
        run(LOOP, 4, **options)


def error_above(limit):
    return lambda y, p: rv.mean(rv.astype(rv.max(p, axis=-1) > limit, rv.float32))


@pytest.mark.parametrize(
    "metric",
    [error_above, lambda limit: functools.partial(nn.metrics.top_k_categorical_accuracy, k=limit)],
)
def test_a_metric_may_change_unless_a_handler_goes_by_it(run, metric):
    def loop(watched, other):
        measuring = small_trainer().metric(metric(watched), "a").metric(metric(other), "b")
        return measuring.early_stop("a", 9, mode="max")

    run(loop(1, 1), 1, [examples(4)])
    run(loop(1, 2), 2, [examples(4)])
    with pytest.raises(rv.Error, match=r"metric 'a'.*it was 1, and is now 2"):
        run(loop(2, 2), 3, [examples(4)])


def scale(state, factor=0.5):
    return state.replace(learning_rate=state.learning_rate * factor)


def closure(factor):
    return lambda state: scale(state, factor)


def configured(factor):
    options = argparse.Namespace(factor=factor, started=time.perf_counter())
    return lambda state: scale(state, options.factor)


def passed_on(factor):
    def decay(state, options):
        return scale(state, options.factor)

    options = argparse.Namespace(factor=factor, started=time.perf_counter())
    return lambda state: decay(state, options)


def from_a_long_list(factor):
    factors = [0.5] * 99 + [factor]
    return lambda state: scale(state, factors[-1])


def from_batches(factor):
    batches = data.batches(np.array([factor]), 1)
    return lambda state: scale(state, next(iter(batches)).item())


def from_a_dict(factor):
    options = {"factor": factor, "started": time.perf_counter()}
    return lambda state: scale(state, options["factor"])


def from_an_array(factor):
    factors = np.full(9, factor)
    return lambda state: scale(state, factors[state.epoch])


def scheduled(factor):
    schedule = optim.exponential_decay(1.0, 1, factor)
    return lambda state: state.replace(learning_rate=float(schedule(state.epoch)))


def as_a_script(factor):
    space = {"scale": scale, "FACTOR": factor, "epoch": time.perf_counter(), "__name__": "script"}
    exec("def decay(state): return scale(state, FACTOR ** state.epoch)", space)
    return space["decay"]


def logged(factor):
    rates, logger = [], logging.getLogger("rates")

    def decay(state):
        rates.append(state.learning_rate)
        logger.debug("decaying")
        return scale(state, factor)

    return decay


class Decay:
    def __init__(self, factor):
        self.factor, self.made = factor, time.perf_counter()

    def __call__(self, state):
        return self.apply(state)

    def apply(self, state):
        return scale(state, self.factor)


def in_memory(factor):
    return lambda state: state.memory.setdefault("seen", []).append(factor)


MAKERS = {
    "closure": closure,
    "partial": lambda factor: functools.partial(scale, factor=factor),
    "default": lambda factor: lambda state, factor=factor: scale(state, factor),
    "constant": lambda factor: eval(f"lambda state: scale(state, {factor})"),
    "operator": lambda factor: eval(f"lambda s: scale(s, 2 {'*/'[factor < 0.5]} 3)"),
    "arguments": configured,
    "passed on": passed_on,
    "list": from_a_long_list,
    "batches": from_batches,
    "dict": from_a_dict,
    "array": from_an_array,
    "schedule": scheduled,
    "global": as_a_script,
    "with a log": logged,
    "object": Decay,
    "method": lambda factor: Decay(factor).apply,
    "memory": in_memory,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_handler_that_has_changed_the_state_must_stay_as_it_is(run, make):
    run(LOOP.on(END, make(0.5)), 2)
    assert digest(run(LOOP.on(END, make(0.5)), 3)) == digest(
        quietly(LOOP.on(END, make(0.5)), (0,), epochs=3)
    )
    for other in LOOP.on(END, make(0.25)), LOOP.on(END, make(0.5), every=2), LOOP:
        with pytest.raises(rv.Error, match=r"(?s)your handler.*changed the state.*from_state"):
            run(other.on("epoch_started", raising(Crash)), 4)


def test_two_that_have_changed_it_keep_their_order(run):
    run(LOOP.on(END, closure(0.5)).on(END, scheduled(0.5)), 1)
    with pytest.raises(rv.Error, match="another order"):
        run(LOOP.on(END, scheduled(0.5)).on(END, closure(0.5)), 2)


def noting(name, value):
    return lambda state: state.replace(metrics={**state.metrics, name: value})


def test_handlers_that_only_watch_come_and_go(run, tmp_path):
    loop, seen = STOPPING.on(END, scale), []
    run(loop.on(END, seen.append).on(END, noting("time", 1)), 1)
    watched = STOPPING.on("iteration_started", lambda state: state).on(END, scale)
    run(watched.on(END, noting("time", 2)).log_csv(tmp_path / "log.csv").stop_on_non_finite(), 2)
    run(loop.on("completed", scale), 3)
    state = run(loop.on(END, train.State.halt), 9)
    assert (state.epoch, state.learning_rate) == (4, 1 / 16)


def test_one_that_sets_a_figure_which_another_goes_by_does_not_only_watch(run):
    def by_score(state):
        return scale(state, state.metrics["score"])

    run(LOOP.on(END, noting("score", 0.5)).on(END, by_score), 3)
    with pytest.raises(rv.Error, match="your handler noting"):
        run(LOOP.on(END, noting("score", 0.25)).on(END, by_score), 4)


@pytest.mark.parametrize("handler", [scale, in_memory(1), train.State.halt_epoch])
def test_a_new_one_is_refused_when_it_first_acts_and_no_work_is_lost(run, handler):
    run(LOOP, 2)
    late = LOOP.on("iteration_completed", handler, when=lambda state: state.step == 4)
    run(late, 3)
    with pytest.raises(rv.Error, match=r"changes the state.*from_state"):
        run(late, 5)
    assert digest(run(LOOP, 5)) == digest(quietly(LOOP, (0,), epochs=5))


def test_one_that_has_not_been_due_yet_may_be_added_or_mended(run):
    with pytest.raises(Crash):
        run(LOOP.on(END, raising(Crash)), 4)
    run(LOOP.on(END, scale).on(END, closure(0.1), once=3), 2)
    final = LOOP.on(END, scale).on(END, closure(0.25), once=4)
    assert digest(run(final, 5)) == digest(quietly(final, (0,), epochs=5))


def test_text_that_a_handler_reads_is_not_in_the_checkpoint(run, tmp_path):
    token = "hunter2"
    run(LOOP.on(END, lambda state: scale(state, len(token))), 1)
    assert not any(token.encode() in path.read_bytes() for path in tmp_path.glob("step*"))


def test_under_another_python_the_values_are_still_compared(run, monkeypatch):
    run(LOOP.on(END, closure(0.5)), 1)
    for module in code_text, own_handlers:
        monkeypatch.setattr(module, "THIS_PYTHON", f"{code_text.CODE}another ")
    with pytest.raises(rv.Error, match=r"it was 0\.5, and is now 0\.25"):
        run(LOOP.on(END, closure(0.25)), 2)
    with pytest.warns(RuntimeWarning, match="another version of Python"):
        assert run(LOOP.on(END, closure(0.5)), 2).learning_rate == 0.25


def described():
    def in_sets(state, names=frozenset("abcdef")):
        return state in {"u", "v", "w", "x"} or names or (lambda: Path(state))

    handlers = [in_sets, *(make(0.5) for make in MAKERS.values())]
    return repr([code_text.CodeText(handler=each).now() for each in handlers])


def test_handlers_have_the_same_text_in_another_process():
    script = "from tests.train.checkpoints.test_resume_handlers import *; print(described())"
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).strip() == (
        described()
    )
