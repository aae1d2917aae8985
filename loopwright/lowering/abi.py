"""How generated code is called. Stored executables depend on every number here.

    i32 function(ptr arguments, ptr context)

`arguments` is an array of 64-bit slots: the address of each buffer, then each dimension's size,
then the address of the workspace. Buffers need only their element's alignment. The workspace is
aligned to ALIGNMENT and holds `shared_workspace + threads * thread_workspace` bytes. The result
is 0, or the status that the context also holds.

`context` is an array of CONTEXT_SLOTS 64-bit slots, owned by one call. A runtime may keep more of
its own after them. Its PARALLEL_FOR slot holds

    void parallel_for(ptr context, ptr task, ptr closure, i64 count)
    i32 task(ptr context, ptr closure, i64 begin, i64 end, i64 worker)

which covers [0, count) with disjoint calls of `task` and returns when all have ended. No two calls
that overlap in time have the same `worker`, which is below the context's THREADS. Parallel loops
do not nest. A task that fails has set the status; the remaining ranges may be skipped.

To fail, code swaps STATUS from 0 atomically and, if it was first, sets MESSAGE to a NUL-terminated
UTF-8 text whose `{}` marks stand for the VALUES in order.
"""

from enum import IntEnum

ALIGNMENT = 64

PARALLEL_FOR, THREADS, STATUS, MESSAGE, VALUES = range(5)
MAX_VALUES = 11
CONTEXT_SLOTS = VALUES + MAX_VALUES


class Status(IntEnum):
    OK = 0
    SHAPE = 1  # sizes disagree, an index is out of range, or an assertion failed
    MEMORY = 2
    INTERRUPTED = 3
