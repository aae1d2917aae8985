"""Code for machines other than this one."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import size_of
from loopwright.lowering import lower
from loopwright.lowering.llvm import codegen
from loopwright.lowering.native import compile_function, llvm_text
from loopwright.runtime.kernel import prepare_constants
from loopwright.scheduler.rules.space import Space
from loopwright.target import host_target, resolve_target
from loopwright.target.host import _quota_cores
from loopwright.tools.workloads import named_workload
from tests.support.execution import Runner
from tests.support.random_dags import Case


def default_assembly(dag, name):
    target = resolve_target(name)
    schedule = Space(dag, target, 2, {}).realize({}).schedule
    return codegen.assembly(llvm_text(lower(schedule, target).main, target), target)


def test_avx512_uses_its_32_registers():
    text = default_assembly(
        named_workload("matmul", {"m": 512, "n": 512, "k": 512}), "cpu:skylake-avx512"
    )
    sums = set(re.findall(r"vfmadd231ps.*%(zmm\d+)$", text, re.MULTILINE))
    assert len(sums) >= 24 and len(set(re.findall(r"zmm\d+", text))) >= 28


@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("cpu:x86-64-v3", "uint8", "vpmaddwd"),
        ("cpu:cascadelake", "uint8", "vpdpbusd"),
        ("cpu:alderlake", "uint8", "vpdpbusd"),
        ("cpu:neoverse-n1", "int8", "sdot"),
    ],
)
def test_narrow_integers_use_the_dot_product_instruction(name, dtype, instruction):
    a, b = lw.placeholder((24, 64), dtype), lw.placeholder((64, 64), "int8", constant=True)
    k = lw.reduce_axis(64)
    c = lw.compute(
        (24, 64), lambda i, j: lw.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k)
    )
    assert instruction in default_assembly(lw.ComputeDAG([a, b, c]), name)


def test_offsets_are_64_bit():
    huge = named_workload("matmul", {"m": 8192, "n": 8192, "k": 14336})
    assert "vfmadd" in default_assembly(huge, "cpu:x86-64-v3")
    x = lw.placeholder((2**32 + 1,), "uint8")
    assert str(2**32) in default_assembly(
        lw.ComputeDAG([x, lw.compute((), lambda: x[2**32])]), "cpu:x86-64"
    )


def agree(outputs, case, arrays):
    for got, want in zip(outputs, case.expected(arrays), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * max(np.abs(want).max(), 1), rtol=0)


@pytest.mark.x86_64
@pytest.mark.parametrize("seed", range(1000, 1008))
def test_baseline_x86_code(seed):
    case, target = Case(seed), resolve_target("cpu:x86-64")
    schedule = Space(case.dag, target, 2, {d.name: 16 for d in case.dag.dims}).realize({}).schedule
    arrays = case.sample()
    agree(Runner(schedule, target=target)(*arrays), case, arrays)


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


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}")
@pytest.mark.parametrize("seed", range(2000, 2040))
def test_aarch64_code_under_qemu(seed, tmp_path):
    case, target = Case(seed), resolve_target("cpu:neoverse-n1@aarch64-unknown-linux-gnu")
    dag, arrays = case.dag, case.sample()
    sizes = dag.bind_sizes({t: a.shape for t, a in zip(dag.inputs, arrays, strict=True)})
    lowered = lower(Space(dag, target, 2, sizes).realize({}).schedule, target)
    native = compile_function(lowered.main, target)
    (tmp_path / "kernel.o").write_bytes(native.code)
    (tmp_path / "driver.c").write_text(DRIVER)
    subprocess.run([TOOLS[0], "-static", "driver.c", "kernel.o", "-lm"], cwd=tmp_path, check=True)

    constants = [a for a, t in zip(arrays, dag.inputs, strict=True) if t.constant]
    outputs = [np.zeros([size_of(e, sizes) for e in t.shape], t.dtype) for t in dag.outputs]
    workspace = bytes(size_of(native.shared_workspace + native.thread_workspace, sizes))
    pieces = [a.tobytes() for a in (*arrays, *prepare_constants(lowered, constants), *outputs)]
    pieces = [piece + bytes(64 - len(piece) % 64) for piece in (*pieces, workspace)]
    *starts, end = np.cumsum([0, *map(len, pieces)]).tolist()
    slots = [*starts[:-1], *(sizes[d.name] for d in dag.dims), starts[-1]]
    request = np.array([len(starts) - 1, len(slots), end, *slots]).tobytes() + b"".join(pieces)
    command = [TOOLS[1], "-cpu", "max", tmp_path / "a.out"]
    block = subprocess.run(command, input=request, capture_output=True, check=True).stdout
    places = zip(outputs, starts[-1 - len(outputs) : -1], strict=True)
    agree([np.ndarray(o.shape, o.dtype, block, at) for o, at in places], case, arrays)


def test_target_names():
    assert resolve_target(host_target().full_name) == resolve_target(None)
    assert resolve_target("cpu:apple-m2@arm64-apple-darwin").lanes(4) == 4
    with pytest.raises(lw.InputError, match="did you mean 'cpu:skylake-avx512'"):
        resolve_target("cpu:skylake-avx521")
    with pytest.raises(lw.InputError, match="needs a triple"):
        resolve_target('cpu:znver3@x86_64-"-linux')


@pytest.mark.parametrize(("text", "cores"), [("150000 100000", 2), ("max 100000", 256)])
def test_a_container_quota_limits_the_threads(tmp_path, text, cores):
    (tmp_path / "cpu.max").write_text(text)
    assert _quota_cores(tmp_path) == cores
