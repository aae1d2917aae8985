"""The thread pool behind `abi.parallel_for`, as generated code over pthreads.

The caller splits a loop into one contiguous range for each thread, so that a thread meets the same
data from one kernel to the next. Each claims shrinking chunks of its own range, then of the others.
The caller takes part, and waits only for workers that have joined: one that is asleep or has lost
its core delays nothing. The pool runs one loop at a time. A caller that finds it busy runs its loop
alone, since the cores are in use anyway.
"""

from loopwright.lowering import abi
from loopwright.lowering.llvm.text import ModuleText, i32
from loopwright.runtime.ir_builder import WORD, IRBuilder, Local, Word, as_int
from loopwright.target.host import MAX_THREADS

PARALLEL_FOR = "lw_parallel_for"
RESET = "lw_pool_reset"  # for the child of a fork, which inherits no workers

SPIN_NANOSECONDS = 1_000_000  # bridges a model's serial kernels, and the gap between two calls
_PAUSES_PER_YIELD = 128

# Words that different threads write lie 128 bytes apart.
_BUSY, _SPAWNED = 0, 1
_GATE, _TASK, _CLOSURE, _CONTEXT = range(16, 20)
_WORKERS = 32
_NEXT, _END, _ASLEEP, _MUTEX, _CONDITION, _WORKER_WORDS = 0, 1, 16, 24, 40, 64
_POOL_WORDS = _WORKERS + MAX_THREADS * _WORKER_WORDS

# The gate holds the loop's serial number, how many threads it admits (0 once it is closed), and
# how many workers are inside.
_FIELD = 0xFFF
_ADMITS_SHIFT, _SERIAL_SHIFT = 12, 24


def emit_pool(module: ModuleText) -> None:
    module.globals.append(
        f"@lw_pool = internal global [{_POOL_WORDS} x i64] zeroinitializer, align 128"
    )
    _emit_work(IRBuilder(module, "lw_pool_work", 2, "internal"))
    _emit_worker(IRBuilder(module, "lw_pool_worker", 1, "internal"))
    _emit_spawn(IRBuilder(module, "lw_pool_spawn", 1, "internal"))
    _emit_parallel_for(IRBuilder(module, PARALLEL_FOR, 4))
    code = IRBuilder(module, RESET, 0)
    code.call("memset", code.address_of("lw_pool"), 0, _POOL_WORDS * WORD)
    code.ret()


def _worker(pool: Word, number: Word) -> Word:
    return pool.at(number * _WORKER_WORDS + _WORKERS)


def _admits(gate: Word) -> Word:
    return (gate >> _ADMITS_SHIFT) & _FIELD


def _relax(code: IRBuilder, spins: Local) -> Word:
    """One turn of a busy wait; whether it offered the core to other threads."""
    if code.text.module.target.architecture == "x86_64":
        code.text.call("void", "llvm.x86.sse2.pause")
    else:
        code.text.call("void", "llvm.aarch64.hint", i32(1))
    spins.set(spins.get() + 1)
    yielded = (spins.get() & (_PAUSES_PER_YIELD - 1)).equals(0)
    with code.when(yielded):
        code.call("sched_yield")
    return yielded


def _emit_work(code: IRBuilder) -> None:
    """Run chunks until no range has any left."""
    me, threads = code.parameters
    pool = code.address_of("lw_pool")
    task, closure, context = pool[_TASK], pool[_CLOSURE], pool[_CONTEXT]
    with code.each(me, me + threads) as turn:
        owner = _worker(pool, code.select(turn < threads, turn, turn - threads))
        with code.forever():
            begin = owner.atomic_load(_NEXT)
            left = owner[_END] - begin
            code.leave_if(left <= 0)
            end = begin + ((left + 3) >> 2)
            with code.when(owner.compare_and_swap(_NEXT, begin, end)):
                code.return_if(as_int(code.call(task, context, closure, begin, end, me)))
    code.ret()


def _emit_worker(code: IRBuilder) -> None:
    (me,) = code.parameters
    pool = code.address_of("lw_pool")
    served, spins, deadline = Local(code, -1), Local(code, 0), Local(code, 0)

    def invited(gate: Word) -> Word:
        return (_admits(gate) > me) & (gate >> _SERIAL_SHIFT).differs(served.get())

    with code.forever():
        gate = pool.atomic_load(_GATE)
        with code.when(invited(gate)):
            with code.when(pool.compare_and_swap(_GATE, gate, gate + 1)):
                code.call("lw_pool_work", me, _admits(gate))
                pool.atomic("sub", _GATE, 1)
                served.set(gate >> _SERIAL_SHIFT)
                spins.set(0)
                deadline.set(0)
            code.again()
        with code.when(_relax(code, spins)):
            now = code.now()
            with code.when(deadline.get().equals(0)):
                deadline.set(now + SPIN_NANOSECONDS)
            with code.when(now > deadline.get()):
                own = _worker(pool, me)
                code.call("pthread_mutex_lock", own.at(_MUTEX))
                # The caller opens the gate and then reads this flag; here the order is the
                # reverse, so at least one of the two sees the other.
                own.atomic("xchg", _ASLEEP, 1)
                with code.when(invited(pool.atomic_load(_GATE)).equals(0)):
                    code.call("pthread_cond_wait", own.at(_CONDITION), own.at(_MUTEX))
                own.atomic("xchg", _ASLEEP, 0)
                code.call("pthread_mutex_unlock", own.at(_MUTEX))
                deadline.set(0)


def _emit_spawn(code: IRBuilder) -> None:
    """Start the workers that `threads` needs. The range of one that cannot start is stolen."""
    (threads,) = code.parameters
    pool, handle = code.address_of("lw_pool"), code.array(1)
    with code.each(pool[_SPAWNED] + 1, threads) as number:
        own = _worker(pool, number)
        code.call("pthread_mutex_init", own.at(_MUTEX), 0)
        code.call("pthread_cond_init", own.at(_CONDITION), 0)
        pool[_SPAWNED] = number
        code.call("pthread_create", handle, 0, code.address_of("lw_pool_worker"), number)
    code.ret()


def _emit_parallel_for(code: IRBuilder) -> None:
    context, task, closure, count = code.parameters
    pool = code.address_of("lw_pool")
    code.return_if(count <= 0)
    threads = code.minimum(code.minimum(count, context[abi.THREADS]), MAX_THREADS)
    with code.when(threads > 1), code.when(pool.compare_and_swap(_BUSY, 0, 1)):
        with code.when(pool[_SPAWNED] + 1 < threads):
            code.call("lw_pool_spawn", threads)
        pool[_TASK], pool[_CLOSURE], pool[_CONTEXT] = task, closure, context
        _open(code, pool, count, threads)
        code.call("lw_pool_work", 0, threads)
        _close(code, pool)
        pool.atomic("xchg", _BUSY, 0)
        code.ret()
    code.call(task, context, closure, 0, count, 0)
    code.ret()


def _open(code: IRBuilder, pool: Word, count: Word, threads: Word) -> None:
    share, extra = count // threads, count % threads
    with code.each(0, threads) as number:
        own, begin = _worker(pool, number), number * share + code.minimum(number, extra)
        own[_NEXT], own[_END] = begin, begin + share + (number < extra)
    pool.atomic("add", _GATE, (threads << _ADMITS_SHIFT) + (1 << _SERIAL_SHIFT))
    with code.each(1, threads) as number:
        own = _worker(pool, number)
        with code.when(own.atomic_load(_ASLEEP)):
            # Taking the mutex waits until the worker is inside its wait; clearing the flag spares
            # the loops that follow a second wake-up while it is getting up.
            code.call("pthread_mutex_lock", own.at(_MUTEX))
            own.atomic("xchg", _ASLEEP, 0)
            code.call("pthread_mutex_unlock", own.at(_MUTEX))
            code.call("pthread_cond_signal", own.at(_CONDITION))


def _close(code: IRBuilder, pool: Word) -> None:
    pool.atomic("and", _GATE, ~(_FIELD << _ADMITS_SHIFT))
    spins = Local(code, 0)
    with code.forever():
        code.leave_if((pool.atomic_load(_GATE) & _FIELD).equals(0))
        _relax(code, spins)
