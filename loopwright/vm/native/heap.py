"""The native routines that make and release counted objects.

Those that make one return it with a count of 1, or record an error in the session and return 0.
"""

from loopwright.lowering import abi
from loopwright.lowering.llvm.text import ModuleText
from loopwright.runtime.ir_builder import WORD, IRBuilder, Local, Word
from loopwright.vm.native import layout as at

_MAX_BYTES = 2**60
_HUGE_PAGE_BYTES, _MADV_HUGEPAGE = 2 << 20, 14


def emit_heap(module: ModuleText) -> None:
    _emit_take_arena(IRBuilder(module, "lw_take_arena", 2, "internal"))
    _emit_allocate(IRBuilder(module, "lw_allocate", 3))
    _emit_release(IRBuilder(module, "lw_release", 2))
    _emit_assign(IRBuilder(module, "lw_assign", 3))
    _emit_count_bytes(IRBuilder(module, "lw_count_bytes", 4, "internal"))
    _emit_tensor(IRBuilder(module, "lw_tensor", 5))
    _emit_duplicate(IRBuilder(module, "lw_duplicate", 5))
    _emit_view(IRBuilder(module, "lw_view", 6))
    _emit_record(IRBuilder(module, "lw_record", 4))


def retain(item: Word) -> Word:
    item[at.REFS] = item[at.REFS] + 1
    return item


def free_idle_arenas(code: IRBuilder, session: Word) -> None:
    with code.forever():
        block = session[at.IDLE_ARENAS]
        code.leave_if(block.equals(0))
        session[at.IDLE_ARENAS] = block[at.REFS]
        code.call("free", block)


def _emit_take_arena(code: IRBuilder) -> None:
    """The smallest idle arena that is large enough.

    If there is none, all of them go and a larger one takes their place. So calls of one size soon
    allocate nothing, and calls of many sizes keep no more than the largest needs.
    """
    session, nbytes = code.parameters
    link = Local(code, session.at(at.IDLE_ARENAS))
    best, smallest = Local(code, 0), Local(code, at.NO_LIMIT)
    with code.forever():
        block = link.get()[0]
        code.leave_if(block.equals(0))
        capacity = block[at.CAPACITY]
        with code.when((capacity >= nbytes) & (capacity < smallest.get())):
            best.set(link.get())
            smallest.set(capacity)
        link.set(block.at(at.REFS))
    with code.when(best.get()):
        block = best.get()[0]
        best.get()[0] = block[at.REFS]
        code.ret(block)
    free_idle_arenas(code, session)
    code.ret(0)


def _emit_allocate(code: IRBuilder) -> None:
    session, nbytes, tag = code.parameters
    used, limit = session[at.USED_BYTES], session[at.LIMIT]
    with code.when(nbytes > limit - used):
        message = "the call needs {} more bytes on top of {}, which would pass memory_limit={}"
        code.fail(session, abi.Status.MEMORY, message, nbytes, used, limit)
        code.ret(0)
    found = Local(code, 0)
    with code.when(tag.equals(at.ARENA)):
        found.set(code.call("lw_take_arena", session, nbytes))
    with code.when(found.get().equals(0)):
        found.set(code.call("malloc", nbytes))
        with code.when(found.get().equals(0)):
            code.fail(session, abi.Status.MEMORY, "out of memory: cannot allocate {} bytes", nbytes)
            code.ret(0)
        with code.when(tag.equals(at.ARENA)):
            _ask_for_huge_pages(code, found.get(), nbytes)
        found.get()[at.CAPACITY] = nbytes
    item = found.get()
    item[at.REFS], item[at.BYTES], item[at.TAG] = 1, nbytes, tag
    session[at.USED_BYTES] = used + nbytes
    code.ret(item)


def _ask_for_huge_pages(code: IRBuilder, block: Word, nbytes: Word) -> None:
    if "linux" in code.text.module.target.triple:
        begin = (block + (_HUGE_PAGE_BYTES - 1)) & -_HUGE_PAGE_BYTES
        end = (block + nbytes) & -_HUGE_PAGE_BYTES
        with code.when(end > begin):
            code.call("madvise", begin, end - begin, _MADV_HUGEPAGE)


def _emit_release(code: IRBuilder) -> None:
    """Dead objects wait on a list that is linked through REFS, so a long chain needs no stack."""
    session, first = code.parameters
    dead = Local(code, 0)

    def let_go(item: Word) -> None:
        with code.when(item):
            count = item[at.REFS] - 1
            item[at.REFS] = count
            with code.when(count.equals(0)):
                item[at.REFS] = dead.get()
                dead.set(item)

    let_go(first)
    with code.forever():
        item = dead.get()
        code.return_if(item.equals(0))
        dead.set(item[at.REFS])
        with code.each(0, item[at.CHILDREN]) as place:
            let_go(item[place + at.BODY])
        session[at.USED_BYTES] = session[at.USED_BYTES] - item[at.BYTES]
        with code.when(item[at.TAG].equals(at.ARENA)):
            item[at.REFS] = session[at.IDLE_ARENAS]
            session[at.IDLE_ARENAS] = item
            code.again()
        code.call("free", item)


def _emit_assign(code: IRBuilder) -> None:
    """The slot takes over a reference, and lets go of the one that it held."""
    session, slot, item = code.parameters
    old = slot[0]
    slot[0] = item
    with code.when(old):
        code.call("lw_release", session, old)
    code.ret()


def _emit_count_bytes(code: IRBuilder) -> None:
    """The size of a tensor's elements, or -1 after an error."""
    session, item_bytes, rank, shape = code.parameters
    nbytes, is_empty = Local(code, item_bytes), Local(code, 0)
    with code.each(0, rank) as axis:
        extent = shape[axis]
        with code.when(extent < 0):
            message = "a tensor would have the negative size {} on axis {}"
            code.fail(session, abi.Status.SHAPE, message, extent, axis)
            code.ret(-1)
        is_empty.set(is_empty.get() | extent.equals(0))
        nbytes.set(code.saturating("mul", nbytes.get(), code.maximum(extent, 1)))
        with code.when(nbytes.get() > _MAX_BYTES):  # even if empty: its strides would overflow
            message = "a tensor is too large to address: it has size {} on axis {}"
            code.fail(session, abi.Status.MEMORY, message, extent, axis)
            code.ret(-1)
    code.ret(code.select(is_empty.get(), 0, nbytes.get()))


def _describe(code: IRBuilder, tensor: Word, owner: Word | int, rank: Word, shape: Word) -> None:
    tensor[at.CHILDREN], tensor[at.OWNER] = 1, owner
    with code.each(0, rank) as axis:
        tensor[axis + at.SHAPE] = shape[axis]


def _emit_tensor(code: IRBuilder) -> None:
    session, item_bytes, rank, shape, tag = code.parameters
    nbytes = code.call("lw_count_bytes", session, item_bytes, rank, shape)
    code.return_if(nbytes < 0)
    header = (rank + at.SHAPE) * WORD + (abi.ALIGNMENT - 1)
    tensor = code.call("lw_allocate", session, header + nbytes, tag)
    code.return_if(tensor.equals(0))
    _describe(code, tensor, 0, rank, shape)
    tensor[at.DATA] = (tensor + header) & -abi.ALIGNMENT
    code.ret(tensor)


def _emit_duplicate(code: IRBuilder) -> None:
    """A new tensor with a copy of the elements at an address."""
    session, item_bytes, rank, shape, data = code.parameters
    tensor = code.call("lw_tensor", session, item_bytes, rank, shape, at.OWNED)
    with code.when(tensor):
        nbytes = code.call("lw_count_bytes", session, item_bytes, rank, shape)
        code.call("memcpy", tensor[at.DATA], data, nbytes)
    code.ret(tensor)


def _emit_view(code: IRBuilder) -> None:
    """`source` is 0 for a constant. A view of a view refers to the owner, so no chain grows."""
    session, item_bytes, rank, shape, source, data = code.parameters
    code.return_if(code.call("lw_count_bytes", session, item_bytes, rank, shape) < 0)
    view = code.call("lw_allocate", session, (rank + at.SHAPE) * WORD, at.VIEW)
    code.return_if(view.equals(0))
    _describe(code, view, 0, rank, shape)
    view[at.DATA] = data
    with code.when(source):
        owner = code.select(source[at.TAG].equals(at.VIEW), source[at.OWNER], source)
        with code.when(owner):
            view[at.OWNER] = retain(owner)
    code.ret(view)


def _emit_record(code: IRBuilder) -> None:
    session, tag, count, fields = code.parameters
    record = code.call("lw_allocate", session, (count + at.BODY) * WORD, tag)
    code.return_if(record.equals(0))
    record[at.CHILDREN] = count
    with code.each(0, count) as place:
        record[place + at.BODY] = retain(fields[place])
    code.ret(record)
