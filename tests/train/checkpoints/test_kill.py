"""A real process, killed again and again. RANVIER_TEST_KILLS=100 runs the long form."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from ranvier import train
from tests.systems import KILLED, SIGKILL, SIGTERM, STOPPABLE, ask_to_stop, needs_fork
from tests.train.killable import talking_loop
from tests.train.loops import COUNTER, digest, full_batches, quietly

RANDOM_KILLS = int(os.environ.get("RANVIER_TEST_KILLS", "2"))
ROOT = Path(__file__).parents[3]


def start(folder, epochs, *action):
    command = [sys.executable, "-m", "tests.train.killable", str(folder), str(epochs), *action]
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **STOPPABLE)
    assert process.stdout.readline() == "ready\n"
    return process


def test_a_killed_run_ends_with_the_bits_and_the_log_of_an_unbroken_one(tmp_path):
    folder, chance = tmp_path / "killed", random.Random(0)
    inside_saves = [
        f"{where}:{chance.randrange(3, 9)}"
        for _ in range(1 + RANDOM_KILLS // 10)
        for where in ("write", "rename")
    ]
    kills = inside_saves + [None] * RANDOM_KILLS
    chance.shuffle(kills)
    for action in kills:
        # No limit on epochs that a process could reach, so each of them is killed while it works.
        with start(folder, 10**9, *filter(None, [action])) as process:
            if action is None:
                if chance.random() < 0.8:  # The other kills land in the resume itself.
                    process.stdout.readline()
                time.sleep(chance.uniform(0, 0.05))
                os.kill(process.pid, SIGKILL)
            process.communicate()
        assert process.returncode == KILLED

    epochs = train.load_state(folder).epoch + 2
    assert epochs > 2
    with start(folder, epochs) as process:
        result = process.stdout.read().strip()
    unbroken = tmp_path / "unbroken"
    assert result == digest(quietly(talking_loop(unbroken), full_batches(), epochs=epochs))
    assert sorted(os.listdir(folder)) == sorted(os.listdir(unbroken))
    for name in os.listdir(folder):
        assert (folder / name).read_bytes() == (unbroken / name).read_bytes(), name


FORKING = """
import os, signal, sys, time
from tests.train.loops import COUNTER

def fork(state):
    for number in (signal.SIGTERM, None):
        ready, told = os.pipe()
        if not (child := os.fork()):
            os.write(told, b".")
            sys.stdin.read()
            os._exit(0)
        os.read(ready, 1)
        if number:
            time.sleep(0.05)
            os.kill(child, number)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

COUNTER.checkpoint(sys.argv[1]).on("epoch_started", fork, once=2).run([1], epochs=2, progress=False)
"""


@needs_fork
def test_forked_workers_neither_hold_back_signals_nor_keep_the_lock(tmp_path):
    command = [sys.executable, "-c", FORKING, str(tmp_path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        assert process.wait(120) == -signal.SIGKILL
        assert int(process.stdout.readline()) == -signal.SIGTERM
        # The second worker is an orphan now, and lives until its input is closed.
        assert quietly(COUNTER.checkpoint(tmp_path), [1], epochs=2, resume=True).step == 2


def test_sigterm_checkpoints_and_exits_with_its_status(tmp_path):
    with start(tmp_path, 10**9) as process:
        while not list(tmp_path.glob("*.safetensors")) and process.poll() is None:
            time.sleep(0.005)
        ask_to_stop(process)
        process.communicate()
    assert process.returncode == 128 + SIGTERM
    assert train.load_state(tmp_path).step > 0
