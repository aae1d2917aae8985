"""Native functions written directly to the ABI, so that the runtime is tested on its own."""

from collections.abc import Callable

from loopwright.compute_dag import dim
from loopwright.lowering import abi
from loopwright.lowering.llvm import codegen
from loopwright.lowering.llvm.text import ModuleText
from loopwright.lowering.native import NativeFunction
from loopwright.runtime.ir_builder import IRBuilder, Word
from loopwright.target import host_target

N = dim("n")


def parallel_text(symbol: str, body: Callable[[IRBuilder, Word, Word, Word, Word], None]) -> str:
    """A kernel over two buffers and `n`: body(code, context, arguments, i, worker) for each i."""
    module = ModuleText(host_target())
    task = IRBuilder(module, f"{symbol}_task", 5, "internal")
    context, arguments, begin, end, worker = task.parameters
    with task.each(begin, end) as i:
        body(task, context, arguments, i, worker)
    task.ret()
    code = IRBuilder(module, symbol, 2)
    arguments, context = code.parameters
    address = code.address_of(f"{symbol}_task")
    code.call(context[abi.PARALLEL_FOR], context, address, arguments, arguments[2])
    code.ret(context[abi.STATUS])
    return module.render()


def native(symbol: str, text: str, shared=0, per_thread=0) -> NativeFunction:
    code = codegen.object_code(text, host_target())
    return NativeFunction(symbol, code, (N,), shared, per_thread)


def _visit(code, context, arguments, i, worker):
    arguments[0].atomic("add", i, 1)
    arguments[1][i] = worker


def _double(code, context, arguments, i, worker):
    value = arguments[0][i]
    with code.when(value < 0):
        code.fail(context, abi.Status.SHAPE, "element {} is {}", i, value)
        code.ret(abi.Status.SHAPE)
    arguments[3][i] = value
    arguments[1][i] = arguments[3][i] * 2


#: Counts the visits of each index in its first buffer, and notes the worker in its second.
VISIT = parallel_text("visit", _visit)
#: Doubles int64s by way of a workspace of 8n bytes, and fails on a negative one.
DOUBLE = parallel_text("twice", _double)
