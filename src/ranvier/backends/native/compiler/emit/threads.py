"""The thread pool's machine code.

Each thread starts with its own range of a region's chunks, so that it meets the same data from
one region to the next. It takes chunks from the front of that range, and then from the back of
the others'. The caller is thread 0 and can do all the work alone: it never waits for a thread
that is asleep or has no core, only for a chunk that has been started.
"""

import contextlib
from collections.abc import Callable, Iterator

from ranvier.backends.native import abi
from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit import outside, processor
from ranvier.backends.native.compiler.ir import Function, Index, Module, Pointer, Value, Variable
from ranvier.backends.native.target import Target
from ranvier.core.dtypes import bool_, int32, int64

# A waiting thread offers its core to others every `_SPINS` pauses, which is a few microseconds.
# A worker sleeps after `_PATIENCE` of them, which outlasts the gaps inside a training step.
_SPINS = 128
_PATIENCE = 100 * _SPINS


def pool_module(target: Target) -> Module:
    """The functions `share(pool, task, wait, table, chunks, scratch, size)` and `serve(pool, n)`.

    `task(table, chunk, scratch)` runs a chunk. `wait(table)` runs now and then on the calling
    thread, while others finish theirs.
    """
    module = Module()
    work = module.define(_work(module, target), "work")
    module.define(_share(module, target, work), "share", exported=True)
    module.define(_serve(module, target, work), "serve", exported=True)
    return module


def _word(pool: Pointer, word: int) -> Pointer:
    return pool.at(word, int64)


def _thread(pool: Pointer, thread: Index) -> Pointer:
    return pool.at(abi.THREADS + thread * abi.THREAD_WORDS, int64)


def _work(module: Module, target: Target) -> Function:
    """Run chunks until none is left. A range is one word: its start, then its end."""
    function = Function(module)
    pool, me = function.pointer_parameter(), function.index_parameter()
    with function.loop(target.threads) as distance:
        chunks = _word(_thread(pool, (me + distance) % target.threads), abi.CHUNKS)
        is_mine = function.index(distance) == 0
        some_left = Variable(function.constant(True, bool_))
        with function.repeat(lambda: some_left.value):
            span = chunks.load_atomic()
            start, end = span >> 32, span & 0xFFFFFFFF
            some_left.value = start < end
            with function.when(some_left.value):
                rest = ir.select(is_mine, span + (1 << 32), span - 1)
                # The job is read only after the claim, which keeps it from being replaced.
                with function.when(chunks.compare_exchange(span, rest)):
                    size = _word(pool, abi.SCRATCH_SIZE).load(int64)
                    function.call(
                        pool.load_pointer(abi.TASK),
                        pool.load_pointer(abi.TABLE),
                        ir.select(is_mine, start, end - 1),
                        pool.load_pointer(abi.SCRATCH).at(me * size),
                    )
                    _word(pool, abi.DONE).fetch_add(1)
    return function


def _share(module: Module, target: Target, work: str) -> Function:
    function, threads = Function(module), target.threads
    pool, task, wait, table = (function.pointer_parameter() for _ in range(4))
    chunks, scratch = function.index_parameter(), function.pointer_parameter()
    size = function.index_parameter()
    is_free = _word(pool, abi.OWNER).compare_exchange(0, 1)
    with function.when(~is_free), function.loop(chunks) as chunk:
        function.call(task, table, chunk, scratch)
    function.return_if(~is_free)

    for word, pointer in ((abi.TASK, task), (abi.TABLE, table), (abi.SCRATCH, scratch)):
        pool.store_pointer(word, pointer)
    _word(pool, abi.SCRATCH_SIZE).store(size)
    _word(pool, abi.DONE).exchange(0)
    busy = ir.minimum(chunks, threads)
    with function.loop(threads) as thread:
        start, end = (ir.minimum(chunks * t // busy, chunks) for t in (thread, thread + 1))
        _word(_thread(pool, thread), abi.CHUNKS).exchange(start << 32 | end)
    _word(pool, abi.EPOCH).fetch_add(1)
    with function.loop(busy, start=1) as thread:
        asleep = _word(_thread(pool, thread), abi.ASLEEP)
        with function.when(asleep.load_atomic() != 0), function.when(asleep.exchange(0) != 0):
            lock = _thread(pool, thread).load_pointer(abi.LOCK)
            function.call(pool.load_pointer(abi.RELEASE), lock)
    function.call(work, pool, 0)
    with _spinning(function, target, lambda _: _word(pool, abi.DONE).load_atomic() < chunks):
        function.call(wait, table)
    _word(pool, abi.OWNER).exchange(0)
    return function


def _serve(module: Module, target: Target, work: str) -> Function:
    function = Function(module)
    pool, me = function.pointer_parameter(), function.index_parameter()
    epoch, asleep = _word(pool, abi.EPOCH), _word(_thread(pool, me), abi.ASLEEP)
    processor.enter_ieee_mode(function, target)
    with function.repeat(lambda: function.constant(True, bool_)):
        seen = epoch.load_atomic()
        function.call(work, pool, me)
        with _spinning(function, target, lambda n: (epoch.load_atomic() == seen) & (n < _PATIENCE)):
            pass
        with function.when(epoch.load_atomic() == seen):
            asleep.exchange(1)
            # If work came meanwhile, take the flag back. Whoever clears it decides: if the caller
            # did, it releases the lock, and that release must be used up.
            must_wait = Variable(epoch.load_atomic() == seen)
            with function.when(~must_wait.value, [must_wait]):
                must_wait.value = asleep.exchange(0) == 0
            with function.when(must_wait.value):
                lock = _thread(pool, me).load_pointer(abi.LOCK)
                function.call(pool.load_pointer(abi.ACQUIRE), lock, function.constant(1, int32))
    return function


@contextlib.contextmanager
def _spinning(
    function: Function, target: Target, waiting: Callable[[Value], Value]
) -> Iterator[None]:
    """Spin for as long as `waiting`, and run the block each time that the core is offered."""
    spins = Variable(function.index(0))
    with (
        function.when(waiting(spins.value)),
        function.repeat(lambda: waiting(spins.value), [spins]),
    ):
        processor.pause(function, target)
        spins.value = spins.value + 1
        with function.when(spins.value % _SPINS == 0):
            outside.yield_core(function)
            yield
