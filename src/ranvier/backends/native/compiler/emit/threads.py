"""The thread pool's machine code. No step of a region makes one thread visit all the others.

Every chunk that the pool ever runs has a *ticket*, one more than the last. To start a region, the
caller writes its first and last ticket in one cache line. From those each thread works out its own
range, so it meets the same data from one region to the next. A range has one word, the next ticket
to claim. Whatever an older region left there counts as the range's start, so nothing is reset, and
a thread that comes late finds only tickets that are gone.

Threads wake one another along a tree, help with a few other ranges once their own is empty, and
count finished chunks along a tree. One that has no range does none of this, and soon sleeps.

The caller is thread 0 and can do all the work alone: it never waits for a thread that is asleep or
has no core, only for a chunk that has been started.
"""

from typing import NamedTuple

from ranvier.backends.native import abi
from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit import outside, processor
from ranvier.backends.native.compiler.ir import Function, Index, Module, Pointer, Value, Variable
from ranvier.backends.native.target import Target
from ranvier.core.dtypes import bool_, int32, int64

# A waiting thread offers its core to others every `_SPINS` pauses, which is a few microseconds.
_SPINS = 256
# A worker sleeps after this long without work. That outlasts the Python between two steps of
# training, or two tokens of a language model.
_PATIENCE_NANOSECONDS = 2_000_000
_WOKEN_BY_EACH = 4


def pool_module(target: Target) -> Module:
    """The functions `share(pool, task, wait, table, chunks, scratch, size)` and `serve(pool, n)`.

    `task(table, chunk, scratch)` runs a chunk. `wait(table)` runs now and then on the calling
    thread, while others finish theirs.
    """
    module = Module()
    drain = module.define(_drain(module, target), "drain")
    module.define(_share(module, target, drain), "share", exported=True)
    module.define(_serve(module, target, drain), "serve", exported=True)
    return module


class _Tickets(NamedTuple):
    """A region's tickets, in one range for each of the `busy` threads that it needs."""

    first: Value
    chunks: Value
    busy: Value

    @classmethod
    def of(cls, first: Value, chunks: Value, target: Target) -> "_Tickets":
        return cls(first, chunks, ir.minimum(chunks, target.threads))

    def start(self, thread: Value) -> Value:
        """The first ticket of a thread's range, which ends where that of the next starts."""
        return self.first + self.chunks * ir.minimum(thread, self.busy) // self.busy


def _word(pool: Pointer, word: int) -> Pointer:
    return pool.at(word, int64)


def _thread(pool: Pointer, thread: Index) -> Pointer:
    return pool.at(abi.THREADS + thread * abi.THREAD_WORDS, int64)


def _drain(module: Module, target: Target) -> Function:
    """The function of `(pool, me, first, chunks, owner)` that runs what is left of a range."""
    function = Function(module)
    pool = function.pointer_parameter()
    me, first, chunks, owner = (function.index_parameter() for _ in range(4))
    tickets = _Tickets.of(first, chunks, target)
    start, end = tickets.start(owner), tickets.start(owner + 1)
    next_ticket = _word(_thread(pool, owner), abi.NEXT_TICKET)
    count, some_left = Variable(function.index(0)), Variable(function.constant(True, bool_))
    with function.repeat(lambda: some_left.value, [count]):
        seen = next_ticket.load_atomic()
        ticket = ir.select(seen < start, start, seen)
        some_left.value = ticket < end
        with (
            function.when(some_left.value, [count]),
            function.when(next_ticket.compare_exchange(seen, ticket + 1), [count]),
        ):
            # The task is read only after the claim, which keeps it from being replaced.
            size = _word(pool, abi.SCRATCH_SIZE).load(int64)
            scratch = pool.load_pointer(abi.SCRATCH).at(me * size)
            task, table = pool.load_pointer(abi.TASK), pool.load_pointer(abi.TABLE)
            function.call(task, table, ticket - first, scratch)
            count.value = count.value + 1
    function.return_if(count.value == 0)
    _count_done(pool, tickets, owner, count, target)
    return function


def _count_done(
    pool: Pointer, tickets: _Tickets, owner: Value, count: Variable, target: Target
) -> None:
    """Add chunks of a range to its team's count. Whoever completes a count passes it up."""
    function = pool.function
    for level, size in enumerate(abi.team_sizes(target.threads)):
        with function.when(tickets.busy > size, [count]):
            leader = owner - owner % size
            done = _word(_thread(pool, leader), abi.TEAM_DONE + level)
            count.value = count.value + done.fetch_add(count.value)
            function.return_if(count.value < tickets.start(leader + size) - tickets.start(leader))
            done.store_atomic(0)
    _word(pool, abi.DONE).fetch_add(count.value)


def _wake_children(pool: Pointer, me: Value, busy: Value) -> None:
    function, eldest = pool.function, me * _WOKEN_BY_EACH + 1
    with (
        function.when(eldest < busy),
        function.loop(ir.minimum(eldest + _WOKEN_BY_EACH, busy), start=eldest) as child,
    ):
        asleep = _word(_thread(pool, child), abi.ASLEEP)
        with function.when(asleep.load_atomic() != 0), function.when(asleep.exchange(0) != 0):
            lock = _thread(pool, child).load_pointer(abi.LOCK)
            function.call(pool.load_pointer(abi.RELEASE), lock)


def _share(module: Module, target: Target, drain: str) -> Function:
    function = Function(module)
    pool, task, wait, table = (function.pointer_parameter() for _ in range(4))
    chunks, scratch = function.index_parameter(), function.pointer_parameter()
    size = function.index_parameter()
    is_free = _word(pool, abi.OWNER).compare_exchange(0, 1)
    with function.when(~is_free), function.loop(chunks) as chunk:
        function.call(task, table, chunk, scratch)
    function.return_if(~is_free)

    done = _word(pool, abi.DONE)
    first, _, busy = _Tickets.of(done.load_atomic(), chunks, target)
    for word, pointer in ((abi.TASK, task), (abi.TABLE, table), (abi.SCRATCH, scratch)):
        pool.store_pointer(word, pointer)
    _word(pool, abi.SCRATCH_SIZE).store(size)
    _word(pool, abi.FIRST).store_atomic(first)
    _word(pool, abi.END).exchange(first + chunks)
    _wake_children(pool, function.index(0), busy)
    # It goes through the other ranges only in the time that it would otherwise spend waiting.
    turn = Variable(function.index(0))
    with function.repeat(lambda: done.load_atomic() < first + chunks, [turn]):
        with function.when(turn.value < busy):
            function.call(drain, pool, 0, first, chunks, turn.value)
        with function.when(turn.value >= busy):
            processor.pause(function, target)
            with function.when((turn.value - busy) % _SPINS == _SPINS - 1):
                outside.yield_core(function)
                function.call(wait, table)
        turn.value = turn.value + 1
    _word(pool, abi.OWNER).store_atomic(0)
    return function


def _serve(module: Module, target: Target, drain: str) -> Function:
    function = Function(module)
    pool, me = function.pointer_parameter(), function.index_parameter()
    processor.enter_ieee_mode(function, target)
    seen, spins, idle_since = (Variable(function.index(0)) for _ in range(3))
    with function.repeat(lambda: function.constant(True, bool_), [seen, spins, idle_since]):
        end = _word(pool, abi.END).load_atomic()
        with function.when(end != seen.value, [spins]):
            # If a later region has replaced the first ticket, this finds no chunks.
            first = _word(pool, abi.FIRST).load_atomic()
            tickets = _Tickets.of(first, end - first, target)
            with function.when(me < tickets.busy, [spins]):
                _take_part(pool, me, tickets, drain)
                spins.value = function.index(0)
        seen.value, spins.value = end, spins.value + 1
        processor.pause(function, target)
        with function.when(spins.value % _SPINS == 0, [spins, idle_since]):
            outside.yield_core(function)
            time = outside.now(function)
            idle_since.value = ir.select(spins.value == _SPINS, time, idle_since.value)
            with function.when(time - idle_since.value > _PATIENCE_NANOSECONDS, [spins]):
                _sleep(pool, me, end)
                spins.value = function.index(0)
    return function


def _take_part(pool: Pointer, me: Value, tickets: _Tickets, drain: str) -> None:
    """Run this worker's range, and then help with those that lie 1, 2, 4, ... further on."""
    function, (first, chunks, busy) = pool.function, tickets
    _wake_children(pool, me, busy)
    distance = Variable(function.index(0))
    with function.repeat(lambda: distance.value < busy, [distance]):
        function.call(drain, pool, me, first, chunks, (me + distance.value) % busy)
        distance.value = ir.select(distance.value == 0, 1, distance.value * 2)


def _sleep(pool: Pointer, me: Value, seen: Value) -> None:
    """Wait to be woken, unless there is a region later than the one that ended at `seen`."""
    function, asleep = pool.function, _word(_thread(pool, me), abi.ASLEEP)
    asleep.exchange(1)
    # If work came meanwhile, take the flag back. Whoever clears it decides: if the parent did, it
    # releases the lock, and that release must be used up.
    must_wait = Variable(_word(pool, abi.END).load_atomic() == seen)
    with function.when(~must_wait.value, [must_wait]):
        must_wait.value = asleep.exchange(0) == 0
    with function.when(must_wait.value):
        lock = _thread(pool, me).load_pointer(abi.LOCK)
        function.call(pool.load_pointer(abi.ACQUIRE), lock, function.constant(1, int32))
