"""A resume compares what each source gives with what it gave, and is then exact or refused."""

import collections
import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ranvier as rv
from ranvier import data, storage, train
from ranvier.train.feeds.ledger import Ledger
from tests.train.loops import digest, quietly, raising

ROWS = np.arange(12) * 7 % 13
#: The steps after which runs of three steps an epoch are stopped.
STOPS = [2, 3, 4, 6, 10, 12]


def _fold(total, x, key):
    x = rv.reshape(rv.astype(x, rv.int64), (-1,))
    value = rv.sum(x * (1 + rv.arange(len(x))))
    return (total * 31 + value) % 1_000_003, {"loss": rv.astype(value, rv.float64)}


# Its carry and its figures depend on every value, and on the order of rows and batches.
FOLDING = train.Loop(_fold, lambda x, key: 0)


@pytest.fixture(autouse=True)
def _without_compiling():
    state = random.getstate()
    with rv.use_backend("numpy"):
        yield
    random.setstate(state)


def stop(loop, source, step, epochs=5, **options):
    """Stop after `step`: at an epoch's end, if it is the last of one."""
    if step % 3 == 0:
        return quietly(loop, source, epochs=step // 3, **options)
    loop = loop.on("iteration_completed", raising(KeyboardInterrupt), once=step)
    with pytest.raises(KeyboardInterrupt) as caught:
        quietly(loop, source, epochs=epochs, **options)
    return caught.value.state


class Dataset:
    def __init__(self, rows=ROWS, noise=lambda: 0):
        self.rows, self.noise, self.reads = rows, noise, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        return self.rows[index] + self.noise()


class Loader:
    """Like PyTorch's, it draws as a pass begins and as it ends, and perhaps for each batch."""

    def __init__(self, rows=ROWS, size=4, chance=None, shuffle=True):
        self.rows, self.size, self.shuffle = rows, size, shuffle
        self.chance, self.reads = chance or random.Random(0), 0

    def __iter__(self):
        order = self.chance.sample(range(len(self.rows)), len(self.rows))
        for start in range(0, len(order), self.size):
            self.reads += 1
            yield self.rows[(order if self.shuffle else sorted(order))[start : start + self.size]]
        self.chance.random()


class Curriculum:
    """It is the same for four epochs, and then it changes."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.split(ROWS + (self.passes > 4), 3))


def dice(seed=0):
    chance = random.Random(seed)
    return lambda: chance.randrange(100)


def noisy_map(seed=0):
    roll = dice(seed)
    return data.batches(ROWS, 4, shuffle=True).map(lambda x, key: x + roll())


def stream(rows=ROWS):
    loader = Loader(rows)
    while True:
        yield from loader


def by_epoch(rows=ROWS):
    return lambda epoch: Loader(rows, chance=random.Random(epoch))


def stateful_function():
    loader = Loader()
    return lambda epoch: (batch + epoch for batch in loader)


EXACT = {
    "loader": Loader,
    "prefetched loader": lambda: data.prefetch(Loader()),
    "loader that counts its passes": Curriculum,
    "function": by_epoch,
    "function with a state": stateful_function,
    "prefetched function with a state": lambda: data.prefetch(stateful_function()),
    "dataset with a state": lambda: data.batches(Dataset(noise=dice()), 4, shuffle=True),
    "map with a state": noisy_map,
    "prefetched map with a state": lambda: noisy_map().prefetch(),
    "generator": stream,
    "prefetched generator": lambda: data.prefetch(stream()),
}


def limits(name):
    return {"iterations": 3} if "generator" in name else {}


@pytest.mark.parametrize("name", EXACT)
def test_a_source_that_is_made_anew_resumes_exactly_again_and_again(tmp_path, name):
    make, options = EXACT[name], limits(name)
    unbroken = digest(quietly(FOLDING, make(), epochs=5, **options))
    for stops in [*([step] for step in STOPS), STOPS]:
        loop = FOLDING.checkpoint(tmp_path / str(stops))
        for step in stops:
            stop(loop, make(), step, resume=True, **options)
        assert digest(quietly(loop, make(), epochs=5, resume=True, **options)) == unbroken, stops


def seeded_together(kind):
    """Training and validation data that draw from Python's one generator, in turn."""
    random.seed(1)
    held_out = Loader(chance=random, shuffle=kind == "shuffled")
    if kind == "function":
        return FOLDING.validate(held_out), lambda epoch: Loader(chance=random)
    return FOLDING.validate(held_out), Loader(chance=random)


@pytest.mark.parametrize("kind", ["plain", "shuffled", "function"])
@pytest.mark.parametrize("step", STOPS)
def test_sources_that_share_a_generator_resume_exactly(tmp_path, kind, step):
    unbroken = quietly(*seeded_together(kind), epochs=5)
    loop, source = seeded_together(kind)
    stop(loop.checkpoint(tmp_path), source, step)
    loop, source = seeded_together(kind)
    resumed = quietly(loop.checkpoint(tmp_path), source, epochs=5, resume=True)
    assert digest(resumed) == digest(unbroken)


@pytest.mark.parametrize("event", ["epoch_started", "iteration_started", "iteration_completed"])
@pytest.mark.parametrize("name", ["loader", "generator"])
def test_epochs_that_were_halted_are_read_as_far_as_they_were(tmp_path, name, event):
    halting, options = FOLDING.on(event, train.State.halt_epoch, once=2), limits(name)
    loop = halting.checkpoint(tmp_path)
    quietly(loop, EXACT[name](), epochs=3, **options)
    resumed = quietly(loop, EXACT[name](), epochs=5, resume=True, **options)
    assert digest(resumed) == digest(quietly(halting, EXACT[name](), epochs=5, **options))


def test_a_run_that_began_from_a_state_resumes_exactly(tmp_path):
    loop = FOLDING.from_state(stop(FOLDING, by_epoch(), 4))
    stop(loop.checkpoint(tmp_path), Loader(), 10)
    resumed = quietly(loop.checkpoint(tmp_path), Loader(), epochs=5, resume=True)
    assert digest(resumed) == digest(quietly(loop, Loader(), epochs=5))


EDITED = np.where(np.arange(12) == 9, 99, ROWS)


def mapped(fn):
    return data.batches(ROWS, 4).map(fn)


def datasets(rows=ROWS):
    return data.batches(Dataset(rows), 4, shuffle=True)


# The source of the first run, and what a resume must refuse in its place.
OTHER = {
    "an edited map": lambda: (mapped(lambda x, key: x), mapped(lambda x, key: x + 1)),
    "a map to another dtype": lambda: (
        mapped(lambda x, key: x),
        mapped(lambda x, key: rv.astype(x, rv.uint64)),
    ),
    "an unseeded map": lambda: (noisy_map(), noisy_map(1)),
    "a row of a dataset": lambda: (datasets(), datasets(EDITED)),
    "a row of a loader": lambda: (Loader(), Loader(EDITED)),
    "a row of a plain loader": lambda: (Loader(shuffle=False), Loader(EDITED, shuffle=False)),
    "a row of a prefetched loader": lambda: (
        data.prefetch(Loader()),
        data.prefetch(Loader(EDITED)),
    ),
    "a loader's batch size": lambda: (Loader(), Loader(size=3)),
    "a loader's seed": lambda: (Loader(), Loader(chance=random.Random(1))),
    "a longer loader": lambda: (Loader(shuffle=False), Loader(np.tile(ROWS, 2), shuffle=False)),
    "a shorter loader": lambda: (Loader(shuffle=False), Loader(ROWS[:8], shuffle=False)),
    "a row of a function": lambda: (by_epoch(), by_epoch(EDITED)),
    "a row of a generator": lambda: (stream(), stream(EDITED)),
}


@pytest.mark.parametrize("role", ["data", "validation data"])
@pytest.mark.parametrize("name", OTHER)
def test_other_data_is_refused_before_a_step_and_from_state_takes_it(tmp_path, name, role):
    def arranged(source, folder):
        if role == "data":
            return FOLDING.checkpoint(folder), source
        held_out = (lambda epoch: itertools.islice(source, 3)) if limits(name) else source
        return FOLDING.validate(held_out).checkpoint(folder), np.split(ROWS, 3)

    for step in (3, 4, 10):
        folder, (before, after), options = tmp_path / str(step), OTHER[name](), limits(name)
        stop(*arranged(before, folder), step, **options)
        files = {path: path.read_bytes() for path in folder.iterdir()}
        loop, source = arranged(after, folder)
        with pytest.raises(rv.Error, match=f"the {role} (gives|has) .* in epoch .*from_state"):
            watched = loop.on("iteration_started", raising(AssertionError))
            quietly(watched, source, epochs=5, resume=True, **options)
        assert {path: path.read_bytes() for path in folder.iterdir()} == files
    going_on = loop.from_state(train.load_state(folder))
    assert quietly(going_on, source, epochs=5, **options).epoch == 5


def test_a_picture_that_was_painted_over_is_refused(tmp_path):
    def run(white, epochs):
        Image.new("L", (2, 2), white).save(tmp_path / "pets/cats/1.bmp")  # Always of one size.
        pets = data.batches(data.image_folder(tmp_path / "pets", 2), 1)
        loop = train.Loop(lambda c, batch, key: (c, {}), lambda batch, key: 0)
        quietly(loop.checkpoint(tmp_path / "run"), pets, epochs=epochs, resume=True)

    (tmp_path / "pets/cats").mkdir(parents=True)
    run(255, 1)
    run(255, 2)
    with pytest.raises(rv.Error, match="other batches"):
        run(254, 3)


def test_any_row_of_a_large_memory_map_is_compared(tmp_path, monkeypatch):
    monkeypatch.setattr("ranvier.data.columns._MAPPED_BYTES_TO_READ", 0)
    rows = np.memmap(tmp_path / "rows", np.int64, "w+", shape=(12_000,))
    loop = FOLDING.checkpoint(tmp_path / "run")
    quietly(loop, data.batches(rows, 6_000))
    rows[5] = 1
    with pytest.raises(rv.Error, match="other batches"):
        quietly(loop, data.batches(rows, 6_000), epochs=2, resume=True)


@pytest.mark.parametrize("way", ["iterations", "drop_last", "halt_epoch", "a dataset"])
def test_a_row_that_only_an_early_epoch_used_is_compared(tmp_path, monkeypatch, way):
    monkeypatch.setattr("ranvier.data.columns._MAPPED_BYTES_TO_READ", 0)
    rows = np.memmap(tmp_path / "rows", np.int64, "w+", shape=(5_000,))
    rows[:] = np.arange(5_000)
    source = collections.deque(rows.tolist()) if way == "a dataset" else rows
    loop, options, size = FOLDING.checkpoint(tmp_path / "run"), {}, 2_000
    if way == "halt_epoch":
        loop = loop.on("iteration_completed", train.State.halt_epoch)
    elif way != "drop_last":
        options, size = {"iterations": 1}, 50

    def run(epochs):
        batches = data.batches(source, size, shuffle=True, drop_last=way == "drop_last")
        quietly(loop, batches, epochs=epochs, resume=True, **options)
        return [set(batches.order(e)[: size * (1 + batches.drop_last)]) for e in range(epochs)]

    run(3)
    first, *later = run(4)
    sampled = np.arange(1024) * 4_999 // 1023
    source[min(first.difference(*later, sampled))] = -1
    with pytest.raises(rv.Error, match="other batches in epoch 1"):
        run(5)


def test_epochs_whose_examples_have_all_been_compared_are_not_read(tmp_path):
    class Counted(list):
        read = 0

        def __getitem__(self, index):
            self.read += 1
            return super().__getitem__(index)

    dataset = Counted(range(9))
    loop, batches = FOLDING.checkpoint(tmp_path), data.batches(dataset, 4, True, drop_last=True)
    quietly(loop, batches, epochs=20)
    dataset.read = 0
    quietly(loop, batches, epochs=20, resume=True)
    assert dataset.read == 2 * 8


def test_a_list_that_a_handler_has_reordered_is_refused(tmp_path):
    def run(epochs):
        batches = np.split(ROWS, 3)
        loop = FOLDING.on("epoch_completed", lambda state: batches.append(batches.pop(0)))
        quietly(loop.checkpoint(tmp_path), batches, epochs=epochs, resume=True)

    run(2)
    with pytest.raises(rv.Error, match="other batches in epoch 2"):
        run(3)


@pytest.mark.parametrize("name", ["loader", "generator"])
def test_the_same_object_goes_on_from_where_the_run_left_it(tmp_path, name):
    source, options = EXACT[name](), limits(name)
    loop = FOLDING.validate(Loader()).checkpoint(tmp_path)
    for epochs in (1, 1, 3, 4):
        quietly(loop, source, epochs=epochs, resume=True, **options)
    unbroken = quietly(FOLDING.validate(Loader()), EXACT[name](), epochs=5, **options)
    anew = FOLDING.validate(Loader()).checkpoint(tmp_path)
    assert digest(quietly(anew, EXACT[name](), epochs=5, resume=True, **options)) == digest(
        unbroken
    )


@pytest.mark.parametrize("step", STOPS)
def test_the_same_loader_seeded_again_resumes_exactly(tmp_path, step):
    loader, loop = Loader(), FOLDING.checkpoint(tmp_path)
    stop(loop, loader, step)
    loader.chance.seed(0)
    resumed = quietly(loop, loader, epochs=5, resume=True)
    assert digest(resumed) == digest(quietly(FOLDING, Loader(), epochs=5))


@pytest.mark.parametrize("name", ["loader", "generator"])
def test_the_same_object_is_refused_once_it_has_lost_its_place(tmp_path, name):
    source, options = EXACT[name](), limits(name)
    loop = FOLDING.checkpoint(tmp_path)
    state = stop(loop, source, 4, **options)
    quietly(FOLDING.from_state(state), source, epochs=2, **options)
    with pytest.raises(rv.Error, match="make it anew"):
        quietly(loop, source, epochs=5, resume=True, **options)


def test_a_loader_that_a_refused_resume_has_read_is_no_longer_in_its_place(tmp_path):
    loader, loop = Loader(), FOLDING.checkpoint(tmp_path)
    quietly(loop.validate(held_out := Loader()), loader)
    for validation in (Loader(), held_out):
        with pytest.raises(rv.Error, match="make it anew"):
            quietly(loop.validate(validation), loader, epochs=2, resume=True)


def test_a_resume_reads_little_of_a_source_that_has_no_state(tmp_path):
    def run(epochs):
        dataset, held_out = Dataset(), Loader(size=1, shuffle=False)
        loop = FOLDING.validate(held_out).checkpoint(tmp_path)
        quietly(loop, data.batches(dataset, 4, shuffle=True), epochs=epochs, resume=True)
        return dataset.reads, held_out.reads

    run(10)
    assert run(10) == (12, 12 + 9)  # The last epoch, and a first batch for each one before.


def test_other_data_is_refused_without_reading_every_epoch(tmp_path):
    quietly(FOLDING.checkpoint(tmp_path), datasets(), epochs=10)
    edited = Dataset(EDITED)
    with pytest.raises(rv.Error, match="other batches"):
        quietly(FOLDING.checkpoint(tmp_path), data.batches(edited, 4, True), epochs=11, resume=True)
    assert edited.reads <= 2 * 12


def test_a_checkpoint_does_not_grow_with_the_steps(tmp_path):
    sizes = []
    for steps in (10, 99):
        folder = tmp_path / str(steps)
        quietly(FOLDING.checkpoint(folder), stream(), iterations=steps)
        sizes += [path.stat().st_size for path in folder.glob("*.safetensors")]
    assert abs(sizes[1] - sizes[0]) <= 32  # Some numbers have another digit.


def test_a_loop_with_no_checkpoints_records_nothing(monkeypatch):
    monkeypatch.delattr(Ledger, "add")
    assert quietly(FOLDING.validate(Loader()), Loader(), epochs=2).step == 6


def test_a_loader_resumes_exactly_from_a_checkpoint_that_has_no_record(tmp_path):
    """Such are those of format version 1."""
    stop(FOLDING.checkpoint(tmp_path, keep=1), Loader(), 10)
    (path,) = tmp_path.glob("*.safetensors")
    storage.write(path, "state", {k: v for k, v in rv.load(path).items() if k != "sources"})
    stop(FOLDING.checkpoint(tmp_path), Loader(), 11, resume=True)
    resumed = quietly(FOLDING.checkpoint(tmp_path), Loader(), epochs=5, resume=True)
    assert digest(resumed) == digest(quietly(FOLDING, Loader(), epochs=5))


def test_a_source_may_round_differently_on_another_machine_and_only_there(tmp_path, monkeypatch):
    def run(machine, factor, step):
        monkeypatch.setattr("ranvier.train.feeds.ledger._machine", lambda device: machine)
        source = data.batches(ROWS + 0.5, 4, shuffle=True).map(lambda x, key: x * factor)
        stop(FOLDING.checkpoint(tmp_path), source, step, resume=True)

    run(1, 1.0, 4)
    run(2, 1.0, 7)
    for machine, factor in [(2, 1 + 1e-7), (3, 1.01)]:
        with pytest.raises(rv.Error, match="other batches"):
            run(machine, factor, 8)
    with pytest.warns(RuntimeWarning, match="rounds differently"):
        run(3, 1 + 1e-7, 8)
    run(3, 1 + 1e-7, 10)


def checksum(batch):
    ledger = Ledger()
    ledger.add(*rv.tree.flatten(rv.tree.map(rv.asarray, batch)))
    return ledger.current.whole


LARGE = np.arange(64 * 100, dtype=np.float64).reshape(64, 100)


def test_checksums_are_the_same_on_every_machine():
    assert [checksum({"x": ROWS}), checksum(LARGE)] == [1427028955, 245674005]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: -x,
        lambda x: x[::-1],
        lambda x: x[[1, 0, *range(2, 64)]],
        lambda x: x[:, [1, 0, *range(2, 100)]],
        lambda x: np.where(x == 6399, 0, x),
        lambda x: np.where(x == 77, np.nextafter(77, 78), x),
        lambda x: x.reshape(100, 64),
        lambda x: x.view(np.int64),
        lambda x: {"x": x},
    ],
)
def test_the_checksum_of_a_large_batch_notices(change):
    assert checksum(change(LARGE)) != checksum(LARGE) == checksum(np.asfortranarray(LARGE))


@pytest.mark.skipif(sys.platform != "linux", reason="It forks a process that has PyTorch loaded")
def test_pytorch_loaders_resume_exactly_after_a_kill(tmp_path):
    command = [sys.executable, "-m", "tests.train.killed_loaders", str(tmp_path)]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True).splitlines()
    assert len(lines) == 4
    for line in lines:
        case, unbroken, *resumed = line.split()
        assert resumed == [unbroken] * 2, case
