"""Native glue between NumPy arrays and a program, so that a call costs Python next to nothing.

It reads arrays as NumPy's C macros do, and makes them through NumPy's C API. It is compiled once
in a process, with the addresses of that process in it.

    run(table, values)        a list of arrays; a status; or REFUSED, if an input needs converting
    export(session, tensor, port)        the array for a result

`table` holds the words named below, then a port for each input and each output.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from loopwright.lowering.llvm.text import ModuleText
from loopwright.runtime.buffers import DATA_OFFSET
from loopwright.runtime.ir_builder import WORD, IRBuilder, Local, Operand, Word
from loopwright.runtime.library import Library
from loopwright.target import host_target
from loopwright.vm.native import layout as at

REFUSED = -1

SESSION, INPUTS, START, FINISH, INPUT_COUNT, OUTPUT_COUNT, PORTS = range(7)
DESCRIPTOR, ITEM_BYTES, RANK, FIXED_SIZES, PORT_WORDS = range(5)  # a size of -1 is free

# The words of a PyArrayObject, counted from its data pointer.
_TYPE, _DATA, _RANK, _SHAPE, _DESCRIPTOR, _FLAGS = -1, 0, 1, 2, 5, 6
_CONTIGUOUS_AND_ALIGNED, _WRITABLE = 0x101, 0x400
_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282  # places in NumPy's table of functions

_COPIED_BYTES = 4096  # up to here, copying a result is quicker than adopting its memory
_RECYCLED_BYTES = 16 << 20


class Bridge(NamedTuple):
    run: Any
    export: Any


@cache
def bridge() -> Bridge:
    module = ModuleText(host_target())
    _emit_free_adopted(IRBuilder(module, "lw_free_adopted", 1, "internal"))
    _emit_export(IRBuilder(module, "lw_export", 3))
    _emit_run(IRBuilder(module, "lw_run", 2))
    library = Library.of_glue(module, ["lw_run", "lw_export"])
    # glibc unmaps freed blocks above a threshold, which rises to the largest that it has seen
    # freed. Raising it now spares every call the page faults of fresh results.
    with contextlib.suppress(MemoryError):
        np.empty(_RECYCLED_BYTES, np.uint8)
    word, item = ctypes.c_int64, ctypes.py_object
    return Bridge(
        ctypes.PYFUNCTYPE(item, word, item)(library["lw_run"]),
        ctypes.PYFUNCTYPE(item, word, word, word)(library["lw_export"]),
    )


def _address_in_python(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def _python(code: IRBuilder, name: str, *arguments: Operand) -> Word:
    return code.call(code.word(_address_in_python(name)), *arguments)


def _numpy(code: IRBuilder, place: int, *arguments: Operand) -> Word:
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)
    table = signature(_address_in_python("PyCapsule_GetPointer"))(capsule, None)
    address = ctypes.c_int64.from_address(table + place * WORD).value
    return code.call(code.word(address), *arguments)


def _emit_free_adopted(code: IRBuilder) -> None:
    """The session is the last to let go if an error or Ctrl-C drops the array before it is done."""
    owner = _python(code, "PyCapsule_GetPointer", *code.parameters, 0)
    owner[at.REFS] = count = owner[at.REFS] - 1
    with code.when(count.equals(0)):
        code.call("free", owner)
    code.ret()


def _emit_export(code: IRBuilder) -> None:
    """An array adopts memory that nothing else refers to and that it mostly fills."""
    session, tensor, port = code.parameters
    rank, shape, data = port[RANK], tensor.at(at.SHAPE), tensor[at.DATA]
    size = Local(code, port[ITEM_BYTES])
    with code.each(0, rank) as axis:
        size.set(size.get() * shape[axis])
    nbytes = size.get()

    def new_array(memory: Operand, flags: int) -> Word:
        _python(code, "Py_IncRef", port[DESCRIPTOR])
        form = id(np.ndarray), port[DESCRIPTOR], rank, shape, 0
        array = _numpy(code, _NEW_FROM_DESCR, *form, memory, flags, 0)
        code.return_if(array.equals(0))
        return array

    owner = code.select(tensor[at.OWNER], tensor[at.OWNER], tensor)
    is_alone = tensor[at.REFS].equals(1) & owner[at.REFS].equals(1)
    is_worthwhile = (nbytes > _COPIED_BYTES) & (nbytes * 2 > owner[at.BYTES])
    with code.when(owner[at.TAG].equals(at.OWNED) & is_alone & is_worthwhile):
        array = new_array(data, _CONTIGUOUS_AND_ALIGNED | _WRITABLE)
        capsule = _python(code, "PyCapsule_New", owner, 0, code.address_of("lw_free_adopted"))
        with code.when(capsule.equals(0)):
            _python(code, "Py_DecRef", array)
            code.ret(0)
        owner[at.REFS] = 2  # the session's and the array's
        session[at.USED_BYTES] = session[at.USED_BYTES] - owner[at.BYTES]
        owner[at.BYTES] = 0
        _numpy(code, _SET_BASE_OBJECT, array, capsule)
        code.ret(array)
    array = new_array(0, 0)
    code.call("memcpy", (array + DATA_OFFSET)[_DATA], data, nbytes)
    code.ret(array)


def _emit_run(code: IRBuilder) -> None:
    table, values = code.parameters
    session, inputs, count = table[SESSION], table[INPUTS], table[INPUT_COUNT]
    with code.each(0, count) as place:
        array = _python(code, "PyList_GetItem", values, place) + DATA_OFFSET
        _bind(code, array, inputs[place], table.at(place * PORT_WORDS + PORTS))
    thread = _python(code, "PyEval_SaveThread")
    status = code.call(table[START], session, inputs)
    _python(code, "PyEval_RestoreThread", thread)
    with code.when(status):
        code.ret(_python(code, "PyLong_FromLongLong", status))
    outputs = _python(code, "PyList_New", table[OUTPUT_COUNT])
    code.return_if(outputs.equals(0))
    with code.each(0, table[OUTPUT_COUNT]) as place:
        port = table.at((count + place) * PORT_WORDS + PORTS)
        array = code.call("lw_export", session, session[at.RESULTS][place], port)
        with code.when(array.equals(0)):
            _python(code, "Py_DecRef", outputs)
            code.ret(0)
        _python(code, "PyList_SetItem", outputs, place, array)
    code.call(table[FINISH], session)
    code.ret(outputs)


def _bind(code: IRBuilder, array: Word, tensor: Word, port: Word) -> None:
    def refuse_if(condition: Word) -> None:
        with code.when(condition):
            code.ret(_python(code, "PyLong_FromLongLong", REFUSED))

    refuse_if(array[_TYPE].differs(id(np.ndarray)))
    flags = array.at(_FLAGS).read(32) & _CONTIGUOUS_AND_ALIGNED
    refuse_if(
        array[_DESCRIPTOR].differs(port[DESCRIPTOR])
        | array.at(_RANK).read(32).differs(port[RANK])
        | flags.differs(_CONTIGUOUS_AND_ALIGNED)
    )
    tensor[at.DATA] = array[_DATA]
    with code.each(0, port[RANK]) as axis:
        size, fixed = array[_SHAPE][axis], port[FIXED_SIZES][axis]
        refuse_if((fixed >= 0) & fixed.differs(size))
        tensor[axis + at.SHAPE] = size
