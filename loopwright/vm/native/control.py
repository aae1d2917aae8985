"""The native routines that drive a program: sessions, frames and kernel calls.

A bytecode function becomes *pieces*, `next = piece(session, frame)`. One loop calls whichever comes
next, until that is 0. Frames are on the heap and no piece calls another, so recursion of any depth
uses no machine stack, and a call can pause between any two pieces.
"""

from loopwright.lowering import abi
from loopwright.lowering.llvm.text import ModuleText
from loopwright.runtime.ir_builder import WORD, IRBuilder, Local, Word, as_int
from loopwright.vm.native import layout as at
from loopwright.vm.native.heap import free_idle_arenas, retain

# A row of a program's table of functions.
FIRST_PIECE, REGISTERS, FRAME_WORDS, ROW_WORDS = range(4)

_PAUSE_NANOSECONDS = 100_000_000
_MAX_STACK_BYTES = 2**30  # endless recursion is an error, not a visit from the OOM killer


def emit_control(module: ModuleText) -> None:
    _emit_new_session(IRBuilder(module, "lw_new_session", 6))
    _emit_push(IRBuilder(module, "lw_push", 6))
    _emit_pop(IRBuilder(module, "lw_pop", 1))
    _emit_replace(IRBuilder(module, "lw_replace", 5))
    _emit_invoke(IRBuilder(module, "lw_invoke", 7))
    _emit_resume(IRBuilder(module, at.RESUME, 1))
    _emit_finish(IRBuilder(module, at.FINISH, 1))
    _emit_reset(IRBuilder(module, at.RESET, 1))
    code = IRBuilder(module, at.CLOSE, 1)
    code.call(at.RESET, *code.parameters)
    code.call("free", *code.parameters)
    code.ret()


def _emit_new_session(code: IRBuilder) -> None:
    parallel_for, threads, constants, limit, states, results = code.parameters
    session = code.call("calloc", states + results + at.SESSION_WORDS, WORD)
    code.return_if(session.equals(0))
    session[abi.PARALLEL_FOR], session[abi.THREADS] = parallel_for, threads
    session[at.CONSTANTS], session[at.LIMIT] = constants, limit
    session[at.STATE_COUNT], session[at.RESULT_COUNT] = states, results
    session[at.STATES] = session.at(at.SESSION_WORDS)
    session[at.RESULTS] = session.at(states + at.SESSION_WORDS)
    code.ret(session)


def _emit_push(code: IRBuilder) -> None:
    """Enter the function of a table row; its first piece, or 0 after an error."""
    session, function, count, arguments, closure, return_to = code.parameters
    nbytes = function[FRAME_WORDS] * WORD
    with code.when(session[at.STACK_BYTES] > _MAX_STACK_BYTES):
        message = "recursion is too deep: the stack of calls has passed {} bytes"
        code.fail(session, abi.Status.MEMORY, message, _MAX_STACK_BYTES)
        code.ret(0)
    frame = code.call("lw_allocate", session, nbytes, 0)
    code.return_if(frame.equals(0))
    code.call("memset", frame.at(at.BODY), 0, nbytes - at.BODY * WORD)
    frame[at.CHILDREN] = function[REGISTERS]
    frame[at.CALLER], frame[at.RETURN_TO] = session[at.FRAME], return_to
    with code.each(0, count) as place:
        frame[place + at.BODY] = retain(arguments[place])
    with code.when(closure), code.each(0, closure[at.CHILDREN]) as place:
        frame[count + place + at.BODY] = retain(closure[place + at.BODY])
    session[at.FRAME], session[at.STACK_BYTES] = frame, session[at.STACK_BYTES] + nbytes
    code.ret(function[FIRST_PIECE])


def _discard(code: IRBuilder, session: Word, frame: Word) -> None:
    session[at.STACK_BYTES] = session[at.STACK_BYTES] - frame[at.BYTES]
    code.call("lw_release", session, frame)


def _emit_pop(code: IRBuilder) -> None:
    """Leave the running function; the piece with which its caller goes on."""
    (session,) = code.parameters
    frame = session[at.FRAME]
    session[at.FRAME], return_to = frame[at.CALLER], frame[at.RETURN_TO]
    _discard(code, session, frame)
    code.ret(return_to)


def _emit_replace(code: IRBuilder) -> None:
    """A tail call."""
    session = code.parameters[0]
    old = session[at.FRAME]
    piece = code.call("lw_push", *code.parameters, old[at.RETURN_TO])
    with code.when(piece):
        session[at.FRAME][at.CALLER] = old[at.CALLER]
        _discard(code, session, old)
    code.ret(piece)


def _emit_invoke(code: IRBuilder) -> None:
    """Run a kernel, whose arguments lack only the workspace; non-zero after an error."""
    session, entry, arguments, count, workspace_bytes, profile_row, dims = code.parameters
    workspace, began = Local(code, 0), Local(code, 0)
    arguments[count] = 0
    with code.when(workspace_bytes > 0):
        shape = code.array(1)
        shape[0] = workspace_bytes
        workspace.set(code.call("lw_tensor", session, 1, 1, shape, at.ARENA))
        code.return_if(workspace.get().equals(0), 1)
        arguments[count] = workspace.get()[at.DATA]
    profile = session[at.PROFILE]
    with code.when(profile):
        began.set(code.now())
    status = as_int(code.call(entry, arguments, session))
    with code.when(profile):
        row = profile.at(profile_row)
        row[at.NANOSECONDS] = row[at.NANOSECONDS] + code.now() - began.get()
        row[at.CALLS] = row[at.CALLS] + 1
        code.call("memcpy", row.at(at.SIZES), arguments.at(count - dims), dims * WORD)
    code.call("lw_release", session, workspace.get())
    code.ret(status)


def _emit_resume(code: IRBuilder) -> None:
    (session,) = code.parameters
    piece, deadline = Local(code, session[at.NEXT_PIECE]), Local(code, 0)
    with code.forever():
        code.leave_if(piece.get().equals(0))
        piece.set(code.call(piece.get(), session, session[at.FRAME]))
        code.leave_if(piece.get().equals(0))
        now = code.now()
        with code.when(deadline.get().equals(0)):
            deadline.set(now + _PAUSE_NANOSECONDS)
        with code.when(now > deadline.get()):
            session[at.NEXT_PIECE] = piece.get()
            code.ret(at.PAUSED)
    session[at.NEXT_PIECE] = 0
    code.ret(session[abi.STATUS])


def _release_table(code: IRBuilder, session: Word, table: int, count: int) -> None:
    with code.each(0, session[count]) as place:
        code.call("lw_assign", session, session[table].at(place), 0)


def _emit_finish(code: IRBuilder) -> None:
    (session,) = code.parameters
    with code.forever():
        code.leave_if(session[at.FRAME].equals(0))
        code.call("lw_pop", session)
    _release_table(code, session, at.RESULTS, at.RESULT_COUNT)
    session[abi.STATUS], session[at.NEXT_PIECE] = 0, 0
    code.ret()


def _emit_reset(code: IRBuilder) -> None:
    (session,) = code.parameters
    code.call(at.FINISH, session)
    _release_table(code, session, at.STATES, at.STATE_COUNT)
    free_idle_arenas(code, session)
    code.ret()
