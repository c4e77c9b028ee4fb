"""The pool runs each chunk once, with enough threads for every level of its trees."""

import ctypes
import time

import pytest

from ranvier.backends.native import abi
from ranvier.backends.native.runtime.pool import pool_for
from ranvier.backends.native.target import make_target

THREADS = abi.TEAM**2 + 3
WORD = ctypes.c_int64
TASK, WAIT = ctypes.CFUNCTYPE(None, WORD, WORD, WORD), ctypes.CFUNCTYPE(None, WORD)
SHARE = ctypes.CFUNCTYPE(None, WORD, TASK, WAIT, WORD, WORD, WORD, WORD)


@pytest.fixture
def pool():
    return pool_for(make_target(None, THREADS))


def share(pool, chunks, seconds=0.0):
    """Each chunk that had ended when the pool returned, and the thread that ran it."""
    ended = []

    def task(table, chunk, thread):
        time.sleep(seconds)
        ended.append((chunk, thread))

    # With a byte of scratch for each from address 0, a thread's scratch is its number.
    SHARE(pool.share)(pool.address, TASK(task), WAIT(lambda table: None), 0, chunks, 0, 1)
    return sorted(ended)


def asleep(pool):
    words = (pool.words[abi.THREADS + t * abi.THREAD_WORDS + abi.ASLEEP] for t in range(THREADS))
    return {thread for thread, word in enumerate(words) if word}


@pytest.mark.parametrize("seconds", [0, 0.001])
def test_regions_of_any_size_follow_one_another(pool, seconds):
    for chunks in (300, 1, 9, 2, THREADS, 8, 65, 3, 64, THREADS + 1, 17):
        numbers, threads = zip(*share(pool, chunks, seconds), strict=True)
        assert numbers == tuple(range(chunks))
        assert max(threads) < min(chunks, THREADS)


def test_a_small_region_leaves_the_other_workers_asleep(pool):
    while len(asleep(pool)) < THREADS - 1:
        time.sleep(0.005)
    share(pool, 3)
    assert asleep(pool) >= set(range(3, THREADS))
