"""A small stack gives an error or a result, and never a crash."""

import subprocess
import sys

from tests.systems import needs_posix

PROGRAM = """
import threading
import numpy as np
import ranvier as rv
from ranvier import data

x = np.ones((256, 256), np.float32)
square = rv.jit(lambda x: x @ x, backend="native")

def attempt(job):
    try:
        job()
        print("done")
    except rv.Error as error:
        print("refused" if "threading.stack_size" in str(error) else error)

def on_thread(job):
    thread = threading.Thread(target=attempt, args=[job])
    thread.start()
    thread.join()

threading.stack_size(32 << 10)
for job in (lambda: square(x), lambda: rv.linalg.svd(x), lambda: rv.nn.Input("x").init(x)):
    on_thread(job)
attempt(lambda: square(x))
attempt(lambda: list(data.prefetch(np.linalg.svd(x)[1] for _ in range(2))))
print(threading.stack_size(64 << 10) >> 10)
on_thread(lambda: square(x[:90, :90]))
on_thread(lambda: rv.linalg.svd(x))
threading.stack_size(128 << 10)
on_thread(lambda: rv.linalg.svd(square(x[:100, :100])))
"""


@needs_posix("small stacks for Python's threads")
def test_small_stacks_are_refused_and_our_own_threads_get_large_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path))
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()
    assert lines == [
        "refused",
        "refused",
        "refused",
        "done",
        "done",
        "32",
        "done",
        "refused",
        "done",
    ]
