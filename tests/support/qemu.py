"""Runs a schedule's AArch64 code under QEMU."""

import shutil
import subprocess

import numpy as np
import pytest

from loopwright.compute_dag.evaluate import size_of
from loopwright.lowering import lower
from loopwright.lowering.native import compile_function
from loopwright.runtime.kernel import prepare_constants

# Reads the slots, with buffers given as offsets into one block, runs, and writes the block back.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int kernel(long *slots, long *context);
typedef int Task(long *, void *, long, long, long);
static void serial(long *context, Task *task, void *closure, long n) {
    task(context, closure, 0, n, 0);
}
int main(void) {
    long head[3], slots[64], context[16] = {(long)serial, 1};
    if (fread(head, 8, 3, stdin) != 3 || fread(slots, 8, head[1], stdin) != head[1]) return 2;
    char *block = aligned_alloc(64, head[2]);
    if (fread(block, 1, head[2], stdin) != head[2]) return 2;
    for (long i = 0; i < head[1]; i++) if (i < head[0] || i == head[1] - 1) slots[i] += (long)block;
    int status = kernel(slots, context);
    fwrite(block, 1, head[2], stdout);
    return status;
}
"""
TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")
needed = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}")


def run(schedule, target, arrays, folder):
    dag = schedule.dag
    sizes = dag.bind_sizes({t: a.shape for t, a in zip(dag.inputs, arrays, strict=True)})
    lowered = lower(schedule, target)
    native = compile_function(lowered.main, target)
    (folder / "kernel.o").write_bytes(native.code)
    (folder / "driver.c").write_text(DRIVER)
    subprocess.run([TOOLS[0], "-static", "driver.c", "kernel.o", "-lm"], cwd=folder, check=True)

    constants = [a for a, t in zip(arrays, dag.inputs, strict=True) if t.constant]
    outputs = [np.zeros([size_of(e, sizes) for e in t.shape], t.dtype) for t in dag.outputs]
    workspace = bytes(size_of(native.shared_workspace + native.thread_workspace, sizes))
    pieces = [a.tobytes() for a in (*arrays, *prepare_constants(lowered, constants), *outputs)]
    pieces = [piece + bytes(64 - len(piece) % 64) for piece in (*pieces, workspace)]
    *starts, end = np.cumsum([0, *map(len, pieces)]).tolist()
    slots = [*starts[:-1], *(sizes[d.name] for d in dag.dims), starts[-1]]
    request = np.array([len(starts) - 1, len(slots), end, *slots]).tobytes() + b"".join(pieces)
    command = [TOOLS[1], "-cpu", "max", folder / "a.out"]
    block = subprocess.run(command, input=request, capture_output=True, check=True).stdout
    places = zip(outputs, starts[-1 - len(outputs) : -1], strict=True)
    return [np.ndarray(o.shape, o.dtype, block, at) for o, at in places]
