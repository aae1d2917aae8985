"""How a translated program is called, and how its memory is laid out, in 64-bit words.

Stored executables depend on every name and number here.

    session = lw_open(parallel_for, threads, constants, memory_limit)    0 if out of memory
    status = lw_start(session, inputs)
    status = lw_resume(session)      while the status is PAUSED
    lw_finish(session)               releases the results, or abandons a paused call
    lw_reset(session)                also forgets state and frees the kept arenas
    lw_close(session)

`constants` is a table of addresses and `inputs` a table of objects. After a status of 0, the table
at the session's RESULTS holds the outputs. A session serves one call at a time.
"""

from loopwright.lowering import abi

OPEN, START, RESUME, FINISH, RESET, CLOSE = ENTRY_POINTS = tuple(
    f"lw_{name}" for name in ("open", "start", "resume", "finish", "reset", "close")
)

# A long call pauses now and then, which is when Python notices Ctrl-C.
PAUSED = int(abi.Status.INTERRUPTED)
NO_LIMIT = 2**62

# A session is a context of the kernel ABI, followed by these.
(
    CONSTANTS,
    STATES,  # a table of tensors; 0 for a variable that still has its initial value
    RESULTS,  # a table of the objects that a function is returning
    STATE_COUNT,
    RESULT_COUNT,
    FRAME,  # of the running function
    NEXT_PIECE,  # where a paused call goes on
    STACK_BYTES,
    USED_BYTES,
    LIMIT,
    IDLE_ARENAS,  # a list, linked through REFS
    PROFILE,  # 0, or a row for each Invoke, in the program's order
    SESSION_WORDS,
) = range(abi.CONTEXT_SLOTS, abi.CONTEXT_SLOTS + 13)

# A row of the profile. It ends with the sizes of the instruction's last call.
CALLS, NANOSECONDS, SIZES = range(3)

# An object is this header, then CHILDREN references, which may be 0.
REFS, CHILDREN, BYTES, TAG, DATA, CAPACITY, BODY = range(7)
IMMORTAL = 2**40  # the REFS of an object in memory that its caller owns

# A tensor has one child, the tensor that owns its elements if that is another, and then its shape.
OWNER, SHAPE = BODY, BODY + 1
OWNED, ARENA, VIEW = -1, -2, -3  # its TAG; the elements of the first two follow the shape

# A frame is an object whose children are the registers. The function's sizes come after them.
CALLER, RETURN_TO = DATA, CAPACITY
