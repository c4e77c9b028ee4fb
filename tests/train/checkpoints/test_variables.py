"""A script that is run again, unchanged, gets back the variables of its handlers."""

import collections
import itertools
import logging
import random
import sys
import time

import numpy as np
import pytest

import ranvier as rv
from tests.train.checkpoints.test_resume_handlers import END, LOOP, STOPPING, scale
from tests.train.loops import digest, quietly, raising

pytestmark = pytest.mark.usefixtures("on_numpy")


def counting(calls=0):
    def decay(state):
        nonlocal calls
        calls += 1
        return scale(state, 1 / calls)

    return decay


def timing():
    began, last, job = time.time(), time.perf_counter(), str(time.time_ns())

    def decay(state):
        nonlocal last
        seconds, last = time.perf_counter() - last, time.perf_counter()
        elapsed = time.time() - began
        print(f"{job}: {seconds:.1f} of {elapsed:.1f} s", end="")
        logging.getLogger("rates").info(
            "job %s has decayed the rate, after %s seconds in this epoch", job.upper(), seconds
        )
        return scale(state)

    return decay


def with_a_history(new):
    seen = new()

    def decay(state):
        seen.append((state.epoch, np.float64(state.metrics["loss"])))
        return scale(state, seen[0][1] / len(seen))

    return decay


def with_a_dict():
    tally, seen = {"calls": 0, "name": "a"}, collections.defaultdict(list)

    def decay(state):
        tally["calls"] += 1
        seen[state.epoch % 2].append(float("inf"))
        return scale(state, tally["calls"] / len(seen[state.epoch % 2]))

    return decay


def with_globals():
    space = {"scale": scale, "calls": 0, "__name__": "script"}
    exec("def decay(state):\n global calls\n calls += 1\n return scale(state, 1 / calls)", space)
    return space["decay"]


def drawing(generator):
    return lambda state: scale(state, generator.uniform(0.5, 1))


def seeded(module, handler):
    module.seed(0)
    return handler


def reseeding(state):
    np.random.seed(state.epoch)
    return scale(state, np.random.uniform(0.5, 1))


def importing_a_module(state):
    import random

    return scale(state, random.uniform(0.5, 1))


def importing_a_function(state):
    from random import random as draw

    return scale(state, max(draw() for _ in range(2)))


def importing_a_submodule(state):
    import numpy.random as draws

    return scale(state, draws.rand())


def importing_and_seeding(state):
    import numpy.random

    numpy.random.seed(state.epoch)
    return scale(state, numpy.random.rand())


def numbering(numbers):
    return lambda state: scale(state, 1 / next(numbers))


def in_float32():
    total = np.float32(0)

    def decay(state):
        nonlocal total
        total += 0.1
        return scale(state, float(total))

    return decay


class Patient:
    """It first acts after the fourth epoch."""

    waited = 0

    def __init__(self, act):
        self.act, self.best = act, None

    def __call__(self, state):
        if self.best is None or state.metrics["loss"] < self.best:
            self.best, self.waited = state.metrics["loss"], -1
        self.waited += 1
        return self.act(state) if self.waited == 3 else None


SCRIPTS = {
    "count": counting,
    "clocks": timing,
    "list": lambda: with_a_history(list),
    "deque": lambda: with_a_history(lambda: collections.deque(maxlen=2)),
    "dict": with_a_dict,
    "globals": with_globals,
    "float32": in_float32,
    "itertools": lambda: numbering(itertools.count(1, 2)),
    "Random": lambda: drawing(random.Random(0)),
    "RandomState": lambda: drawing(np.random.RandomState(0)),
    "Generator": lambda: drawing(np.random.default_rng(0)),
    "plateau": lambda: Patient(scale),
    "early stop": lambda: Patient(lambda state: state.halt()),
}


@pytest.mark.parametrize("make", SCRIPTS.values(), ids=SCRIPTS)
def test_an_unchanged_script_gets_its_variables_back(run, make):
    same = LOOP.on(END, make())
    run(same, 1)
    run(same, 2)
    run(LOOP.on(END, make()), 3)
    unbroken = quietly(LOOP.on(END, make()), (0,), epochs=6)
    assert digest(run(LOOP.on(END, make()), 6)) == digest(unbroken)


@pytest.mark.parametrize(
    ("module", "handler"),
    [
        (random, lambda state: scale(state, random.uniform(0.5, 1))),
        (random, lambda state, draw=random.random: scale(state, draw())),
        (np.random, lambda state: scale(state, max(np.random.rand() for _ in range(2)))),
        (random, lambda state, module=random: scale(state, module.random())),
        (random, importing_a_module),
        (random, importing_a_function),
        (np.random, importing_a_submodule),
    ],
)
def test_the_generator_of_a_module_comes_back_if_it_was_seeded(run, module, handler):
    run(LOOP.on(END, seeded(module, handler)), 2)
    module.seed(1)
    with pytest.raises(rv.Error, match=r"differs at handler > "):
        run(LOOP.on(END, handler), 4)
    resumed = run(LOOP.on(END, seeded(module, handler)), 4)
    unbroken = quietly(LOOP.on(END, seeded(module, handler)), (0,), epochs=4)
    assert digest(resumed) == digest(unbroken)


@pytest.mark.parametrize(
    "handler",
    [
        reseeding,
        importing_and_seeding,
        lambda state: scale(state, np.random.default_rng(state.epoch).random()),
    ],
)
def test_a_handler_that_seeds_its_own_draws_needs_no_other_seed(run, handler):
    run(LOOP.on(END, handler), 2)
    np.random.seed(99)
    resumed = run(LOOP.on(END, handler), 4)
    assert digest(resumed) == digest(quietly(LOOP.on(END, handler), (0,), epochs=4))


def test_a_list_that_one_handler_fills_and_another_reads_comes_back(run):
    def script():
        steps = []
        filling = LOOP.on("iteration_completed", lambda state: steps.extend([state.step] * 6000))
        tally = counting()
        return filling.on(END, lambda state: scale(tally(state), 6000 / len(steps))), steps

    run(script()[0], 2)
    loop, steps = script()
    assert run(loop, 3).learning_rate == pytest.approx(1 / 36)
    assert steps == sorted([1, 2, 3] * 6000)


def test_an_iterator_that_has_lost_its_place_is_refused(run):
    run(LOOP.on(END, numbering(iter([1, 2, 3]))), 2)
    with pytest.raises(rv.Error, match=r"with 1 left, and is now an iterator with 3.*state.memory"):
        run(LOOP.on(END, numbering(iter([1, 2, 3]))), 3)


def test_a_count_that_starts_elsewhere_is_an_edit(run):
    run(LOOP.on(END, counting()), 3)
    with pytest.raises(rv.Error, match=r"calls: it was 3, and is now 1"):
        run(LOOP.on(END, counting(1)), 4)


@pytest.mark.parametrize(("loop", "batch"), [(STOPPING, 0), (LOOP, 1)])
def test_a_resume_that_is_refused_leaves_the_variables_alone(run, loop, batch):
    run(LOOP.on(END, Patient(scale)), 3, lambda epoch: [0])
    with pytest.raises(rv.Error, match=r"early stopping|other batches"):
        run(loop.on(END, handler := Patient(scale)), 4, lambda epoch: [batch])
    assert (handler.best, handler.waited) == (None, 0)


def test_a_count_of_one_that_only_watches_is_of_its_own_process(run):
    def job():
        quota = [2]

        def spend(state):
            quota[0] -= 1
            if not quota[0]:
                sys.exit()

        return LOOP.on(END, spend)

    for epoch in 2, 4:
        with pytest.raises(SystemExit) as caught:
            run(job(), 6)
        assert caught.value.state.epoch == epoch


@pytest.mark.parametrize("error", [SystemExit, ConnectionError])
@pytest.mark.parametrize("is_first", [True, False])
def test_another_handler_may_end_the_process(run, error, is_first):
    def script(failure):
        counter = {"handler": counting()}
        ending = {"handler": raising(error), "once": failure}
        one, other = (ending, counter) if is_first else (counter, ending)
        return LOOP.on(END, **one).on(END, **other)

    with pytest.raises(error):
        run(script(2), 4)
    assert digest(run(script(9), 4)) == digest(quietly(script(9), (0,), epochs=4))


def test_a_count_that_a_failed_step_may_have_advanced_is_not_put_back(run):
    def script(failure):
        count = counting()
        return LOOP.on("iteration_completed", lambda state: (count(state), 1 / failure(state))[0])

    with pytest.raises(ZeroDivisionError):
        run(script(lambda state: state.step < 3), 4, [0, 0])
    with pytest.raises(rv.Error, match=r"calls: it was 3, and is now 0.*state.memory"):
        run(script(lambda state: state.step < 3), 4, [0, 0])


def drawing_from_pytorch(state):
    import torch

    return scale(state, torch.rand(()).item())


def test_pytorchs_generator_comes_back_if_it_was_seeded(run):
    import torch

    loop = LOOP.on(END, drawing_from_pytorch)
    torch.manual_seed(0)
    unbroken = quietly(loop, (0,), epochs=4)
    torch.manual_seed(0)
    run(loop, 2)
    torch.manual_seed(1)
    with pytest.raises(rv.Error, match=r"differs at handler > "):
        run(loop, 4)
    torch.manual_seed(0)
    assert digest(run(loop, 4)) == digest(unbroken)


def test_a_generator_of_pytorchs_that_a_handler_holds_comes_back(run):
    import torch

    def loop():
        own = torch.Generator().manual_seed(0)
        return LOOP.on(END, lambda state: scale(state, torch.rand((), generator=own).item()))

    run(loop(), 2)
    torch.seed()  # As in a new process. The handler does not draw from this one.
    assert digest(run(loop(), 4)) == digest(quietly(loop(), (0,), epochs=4))
