"""Runs the LLVM IR that becomes PTX on this machine instead, with an OS thread for each GPU thread.

The emulator checks the loop IR. This checks what is emitted from it: narrow indices, shuffles,
alignments and all.
"""

import ctypes
import re
import threading

import numpy as np

from loopwright.cuda.lowering import abi
from loopwright.cuda.lowering.program import Launches
from loopwright.cuda.lowering.ptx import gpu_llvm_text
from loopwright.lowering.llvm import codegen
from loopwright.runtime.buffers import Guarded
from loopwright.runtime.library import Library
from loopwright.target import host_target
from tests.support.gpu.execution import TARGET

_SHIMS = """
@barrier = internal global [128 x i8] zeroinitializer, align 64
@slots = internal global [1024 x i32] zeroinitializer
@strays = internal global i64 0
define internal void @claim(ptr %address, i64 %alignment) {
  %number = ptrtoint ptr %address to i64
  %rest = urem i64 %number, %alignment
  atomicrmw or ptr @strays, i64 %rest monotonic
  ret void
}
define i64 @misaligned() {
  %bits = load i64, ptr @strays
  ret i64 %bits
}
declare i32 @pthread_barrier_init(ptr, ptr, i32)
declare i32 @pthread_barrier_wait(ptr)
define void @start(i32 %threads) {
  call i32 @pthread_barrier_init(ptr @barrier, ptr null, i32 %threads)
  ret void
}
define void @wait() {
  call i32 @pthread_barrier_wait(ptr @barrier)
  ret void
}
define internal i32 @exchange(i32 %tid, i32 %all, i32 %value, i32 %distance, i32 %last) {
  %mine = getelementptr i32, ptr @slots, i32 %tid
  store i32 %value, ptr %mine
  call void @wait()
  %other = xor i32 %tid, %distance
  %theirs = getelementptr i32, ptr @slots, i32 %other
  %result = load i32, ptr %theirs
  call void @wait()
  ret i32 %result
}
"""
_REWRITES = (
    (r"declare .*@llvm\.nvvm.*", ""),
    (r' addrspace\(\d\)| noalias| readonly| "nvvm\.\w+"="\d+"', ""),
    # A GPU faults where an access is less aligned than it claims; a CPU would not notice.
    (r".*\b(?:load|store) .*, (ptr \S+), align (\d+)", r"  call void @claim(\1, i64 \2)\n\g<0>"),
    (r"nvptx64-nvidia-cuda", host_target().triple),
    (r"ptx_kernel void (@\w+)\(", r"void \1(i32 %tid, i32 %ctaid, "),
    (r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)", r"add i32 %\1, 0"),
    (r"@llvm\.nvvm\.barrier[\w.]*\(i32 0\)", "@wait()"),
    (r"@llvm\.nvvm\.shfl\.sync\.bfly\.i32\(", "@exchange(i32 %tid, "),
)


class OnThreads:
    def __init__(self, function):
        text = gpu_llvm_text(function, TARGET)
        for pattern, replacement in _REWRITES:
            text = re.sub(pattern, replacement, text)
        self.function = Launches(function, TARGET, "kernel").compiled("")
        symbols = [
            "start",
            "wait",
            "misaligned",
            *(launch.entry for launch in self.function.launches),
        ]
        self.library = Library([codegen.object_code(text + _SHIMS, host_target())], symbols)

    def __call__(self, arrays, sizes):
        workspace = np.full(self.function.workspace_bytes(sizes), 0xFF, np.uint8)
        given = [np.zeros(0) if array is None else array for array in arrays]
        held = [Guarded.holding(a) for a in (*given, workspace, np.zeros(3, np.int64))]
        addresses = [guarded.array.ctypes.data for guarded in held]
        assert all(
            a % abi.ALIGNMENT == 0 for a, g in zip(addresses, held, strict=True) if g.array.size
        )
        for launch, blocks in self.function.plan(sizes):
            self._launch(launch, blocks, [*addresses[:-2], *sizes, *addresses[-2:]])
        assert all(guarded.intact() for guarded in held)
        assert not ctypes.CFUNCTYPE(ctypes.c_int64)(self.library["misaligned"])(), "misaligned"
        if error := abi.status_error(held[-1].array):
            raise error
        for array, guarded in zip(given, held, strict=False):
            array[...] = guarded.array

    def _launch(self, launch, blocks, words):
        def function(name, *types):
            return ctypes.CFUNCTYPE(None, *types)(self.library[name])

        types = [ctypes.c_int32] * 2 + [ctypes.c_int64] * len(words)
        entry, wait = function(launch.entry, *types), function("wait")
        function("start", ctypes.c_int32)(launch.threads)

        def run(thread):
            for block in range(blocks):
                entry(thread, block, *words)
                wait()  # the blocks take turns with the one shared memory

        threads = [threading.Thread(target=run, args=(n,)) for n in range(launch.threads)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
