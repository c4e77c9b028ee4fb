"""The checks that `check_windows.sh` runs. This is the Linux side, which starts each process."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np

from ranvier import nn, train
from tests.train.killable import logged_loop
from tests.train.loops import digest, full_batches, quietly

PROJECT = Path(__file__).parents[1]


def start(*arguments, **variables):
    """The Windows Python, with its output and its errors in one pipe."""
    return subprocess.Popen(
        [PROJECT / "scripts/check_windows.sh", sys.argv[1], *arguments],
        env=os.environ | {"PYTHONUNBUFFERED": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*arguments, **variables):
    """What the Windows Python prints. It must succeed."""
    with start(*arguments, **variables) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def check_digests():
    """The recorded digests hold on 1 and on 3 threads."""
    for threads in "13":
        print(run("-m", "tests.digests", RANVIER_THREADS=threads), end="")


def check_the_cache():
    """A second process finds its code on disk."""
    code = "import ranvier as rv; print(rv.jit(rv.sqrt)(9.0).item(), rv.compile_stats().compiles)"
    assert [run("-c", code), run("-c", code)] == ["3.0 1\n", "3.0 0\n"]


def stopped_run(folder, number):
    """Send a signal to a run that is under way. Wine turns SIGINT into the console's Ctrl-C."""
    with start("-m", "tests.train.killable", folder, str(10**9)) as process:
        lines = [process.stdout.readline() for _ in range(4)]
        process.send_signal(number)
        output = "".join(lines) + process.communicate()[0]
    assert lines == ["ready\n", "\n", "\n", "\n"], output
    return output


def unbroken_run(folder, epochs):
    return digest(quietly(logged_loop(Path(folder)), full_batches(), epochs=epochs))


def check_resuming():
    """A run that is killed in a save, at random and by Ctrl-C resumes to Linux's bits."""
    with start("-m", "tests.train.killable", "killed", str(10**9), "write:5") as process:
        output = process.communicate()[0]
    assert list(Path("killed").glob(".*.ranvier-tmp")), output
    stopped_run("killed", signal.SIGKILL)
    assert "KeyboardInterrupt" in stopped_run("killed", signal.SIGINT)
    epochs = train.load_state("killed").epoch + 2
    resumed = run("-m", "tests.train.killable", "killed", str(epochs)).split()[-1]
    assert resumed == unbroken_run("unbroken", epochs)


def check_moving():
    """A run that is killed there goes on here, to the bits and the log of an unbroken one."""
    stopped_run("moved", signal.SIGKILL)
    epochs = train.load_state("moved").epoch + 2
    state = quietly(logged_loop(Path("moved")), full_batches(), epochs=epochs, resume=True)
    assert digest(state) == unbroken_run("unmoved", epochs)
    assert Path("moved/log.csv").read_bytes() == Path("unmoved/log.csv").read_bytes()


def check_the_readme():
    """The README's first example prints what it does here."""
    readme = (PROJECT / "README.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    os.mkdir("linux")
    here = subprocess.check_output([sys.executable, "-c", code], cwd="linux", text=True)
    there = run("-c", code)
    assert there.splitlines()[-1] == here.splitlines()[-1], there


def check_serving():
    """`ranvier serve` answers a request with Linux's bits, and Ctrl-C ends it cleanly."""
    model = nn.Input("x", (None, 3)) >> nn.Dense(8, "tanh") >> nn.Dense(2)
    x = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
    weights = model.init(x)
    nn.save("small.safetensors", model, weights)
    body = {"inputs": [{"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.tolist()}]}

    with start("-m", "ranvier", "serve", "small.safetensors", "--port", "0") as server:
        try:
            lines = server.stdout.readline() + server.stdout.readline()
            assert "Ready at" in lines, lines + server.stdout.read()
            request = urllib.request.Request(
                f"{lines.split()[-1]}/v2/models/small/infer",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            directly = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with directly.open(request, timeout=60) as answer:
                (output,) = json.load(answer)["outputs"]
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0, server.stdout.read()
        finally:
            server.kill()
    assert np.float32(output["data"]).tobytes() == np.asarray(model.predict(weights, x)).tobytes()


CHECKS = (
    check_digests,
    check_the_cache,
    check_resuming,
    check_moving,
    check_the_readme,
    check_serving,
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["RANVIER_CACHE_DIR"] = os.path.join(scratch, "compiled")
        for check in CHECKS:
            check()
            print("Passed:", check.__doc__, flush=True)
