"""Code for machines other than this one."""

import re

import numpy as np
import pytest

import loopwright as lw
from loopwright.lowering import lower
from loopwright.lowering.llvm import codegen
from loopwright.lowering.native import llvm_text
from loopwright.scheduler.rules.space import Space
from loopwright.target import host_target, resolve_target
from loopwright.target.host import _quota_cores
from loopwright.tools.workloads import named_workload
from tests.support import qemu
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


@pytest.mark.slow
@qemu.needed
@pytest.mark.parametrize("seed", range(2000, 2040))
def test_aarch64_code_under_qemu(seed, tmp_path):
    case, target = Case(seed), resolve_target("cpu:neoverse-n1@aarch64-unknown-linux-gnu")
    dag, arrays = case.dag, case.sample()
    sizes = dag.bind_sizes({t: a.shape for t, a in zip(dag.inputs, arrays, strict=True)})
    schedule = Space(dag, target, 2, sizes).realize({}).schedule
    agree(qemu.run(schedule, target, arrays, tmp_path), case, arrays)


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
