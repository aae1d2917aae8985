"""The kernels of block-quantised products, on every instruction set, against NumPy in float64."""

import random
import re

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate
from loopwright.graph.ops import block_quantized as ops
from loopwright.graph.ops.storage16 import in_16_bits
from loopwright.lowering import lower
from loopwright.lowering.llvm import codegen
from loopwright.lowering.native import llvm_text
from loopwright.scheduler.rules.space import Space
from loopwright.target import host_target, resolve_target
from tests.support import qemu
from tests.support.execution import Runner

X86 = ("x86-64", "x86-64-v2", "x86-64-v3", "alderlake", "x86-64-v4", "cascadelake")
ARM = "@aarch64-unknown-linux-gnu"


class Product:
    """Random weights and an input. The seed walks through the bit widths and the zero points."""

    def __init__(self, seed, *, extreme=False, depth=None, columns=None):
        rng = np.random.default_rng(seed)
        bits, block = (4, 8, 2)[seed % 3], int(rng.choice([16, 32, 64, 128, 256]))
        block = 32 if depth else block
        depth = depth or int(rng.integers(1, 3 * block))
        self.columns = columns or int(rng.choice([1, 7, 32, 45, 64, 100]))
        blocks = self.columns, -(-depth // block)
        codes = rng.integers(2**bits, size=(self.columns, depth), dtype=np.uint8)
        zeros = rng.integers(2**bits, size=blocks, dtype=np.uint8) if seed % 2 else 2 ** (bits - 1)
        scales = rng.normal(size=blocks).astype(rng.choice(["float16", "float32"])).astype("f4")
        self.x = rng.normal(size=(int(rng.choice([1, 2, 7, 23])), depth)).astype("f4")
        if extreme:  # the largest products, which must not saturate
            codes[:], self.x[:] = 2**bits - 1, np.where(rng.random((len(self.x), 1)) < 0.5, 1, -1)
        spread = np.arange(depth) // block
        offsets = np.broadcast_to(zeros, blocks)[:, spread]
        self.dense = (codes.astype("f8") - offsets) * scales[:, spread]
        packed = ops.pack_codes(codes, bits)
        weights = ops.block_weights(packed, scales, zeros, bits=bits, block=block, depth=depth)
        self.coding = weights.coding
        self.stored = [None if w is None else w.array for w in weights[:3]]
        self.padded = np.pad(self.x, ((0, 0), (0, -depth % self.coding.group)))

    def kernel(self, int8):
        """The DAG, its inputs, and the activations that those stand for."""
        rows, options = lw.dim("m"), {"coding": self.coding, "columns": self.columns}
        arrays, meant = [self.padded], self.x.astype("f8")
        if int8:
            arrays = evaluate(quantizer(self.padded.shape[1], self.coding.group), arrays)
            meant = decoded(*arrays)[:, : self.x.shape[1]]
        inputs = [lw.placeholder((rows, *a.shape[1:]), a.dtype) for a in arrays]
        inputs += [
            a if a is None else lw.placeholder(a.shape, a.dtype, constant=True) for a in self.stored
        ]
        if int8:
            y = ops.block_matmul_int8.function(*inputs, **options)
        else:
            y = ops.block_matmul.function(*inputs, **options, int8=False)
        dag = lw.ComputeDAG([*(t for t in inputs if t is not None), y])
        return dag, [a for a in (*arrays, *self.stored) if a is not None], meant

    def check(self, got, meant):
        roundings = self.x.shape[1] + 3  # equal terms can all round one way
        bound = roundings * 2.0**-24 * (np.abs(meant) @ np.abs(self.dense).T)
        assert (np.abs(got - meant @ self.dense.T) <= bound).all()


def quantizer(depth, group):
    x = lw.placeholder((lw.dim("m"), depth))
    return lw.ComputeDAG([x, *ops.quantize_groups.function(x, group=group)])


def decoded(words, steps, offsets):
    levels = words.view(np.int8).reshape(*words.shape, 4).swapaxes(-1, -2).reshape(*steps.shape, -1)
    centered = levels + offsets.astype(np.int16)[..., None].astype(int)
    assert (centered.sum(-1) == -(offsets >> 16)).all()
    return (centered * steps[..., None].astype("f8")).reshape(len(words), -1)


def default(dag, target, rows=128):
    return Space(dag, target, 2, {"m": rows}).realize({}).schedule


def runnable_targets():
    """Those of the x86 instruction sets that this machine has, and its own."""
    host = host_target()
    others = (
        [resolve_target(f"cpu:{name}") for name in X86] if host.architecture == "x86_64" else []
    )
    found = {t.features: t for t in (host, *others) if set(t.features) <= set(host.features)}
    return list(found.values())


def check_default(seed, target, int8, extreme=False):
    product = Product(seed, extreme=extreme)
    dag, arrays, meant = product.kernel(int8)
    (got,) = Runner(default(dag, target, len(meant)), target=target)(*arrays)
    product.check(got, meant)


@pytest.mark.parametrize("target", runnable_targets(), ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_integer_products_are_exact_and_never_saturate(seed, target):
    check_default(seed + 3 * len(target.features), target, True, extreme=seed < 2)


@pytest.mark.slow
@pytest.mark.parametrize("target", runnable_targets(), ids=str)
@pytest.mark.parametrize("seed", range(100, 106))
def test_each_instruction_set(seed, target):
    for int8 in (False, True):
        check_default(seed + 6 * len(target.features), target, int8)


@pytest.mark.slow
@qemu.needed
@pytest.mark.parametrize(("cpu", "seed"), [("armv8-a", 1), *(("neoverse-n1", n) for n in range(7))])
def test_aarch64(cpu, seed, tmp_path):
    product, target = Product(seed, extreme=seed > 4), resolve_target(f"cpu:{cpu}{ARM}")
    for int8 in (False, True):
        dag, arrays, meant = product.kernel(int8)
        product.check(qemu.run(default(dag, target), target, arrays, tmp_path)[0], meant)


@pytest.mark.parametrize("seed", range(6))
def test_any_schedule_that_the_search_may_try(seed):
    product = Product(seed + 50)
    dag, arrays, meant = product.kernel(int8=seed > 1)
    candidate = Space(dag, host_target(), 2, {"m": 40}).realize({}, random.Random(seed))
    product.check(Runner(candidate.schedule)(*arrays)[0], meant)


def test_the_dag_means_the_same_in_numpy_and_after_json():
    product = Product(3)
    dag, arrays, meant = product.kernel(int8=True)
    again = lw.ComputeDAG.from_json(dag.to_json())
    assert again.workload_key == dag.workload_key
    product.check(evaluate(again, arrays)[0], meant)


@pytest.mark.parametrize("group", [16, 32])
def test_activations_round_to_the_nearest_of_256_levels(group):
    rng = np.random.default_rng(group)
    magnitudes = np.array([1, 1e-30, 1e-44, 0, 3e37, 1, 1, 1, 1, 1])[:, None]
    x = (rng.normal(size=(10, 96)) * magnitudes).astype("f4")
    x[5], x[6], x[7, 3], x[8, 40], x[9, 70] = abs(x[5]), -abs(x[6]), 1e4, np.nan, -np.inf
    dag = quantizer(96, group)
    words, steps, offsets = Runner(default(dag, host_target()))(x)
    groups = x.astype("f8").reshape(10, -1, group)
    assert (np.isnan(steps) == ~np.isfinite(groups).all(-1)).all()
    spans = np.maximum(groups.max(-1), 0) - np.minimum(groups.min(-1), 0)
    errors = np.abs(decoded(words[:8], steps[:8], offsets[:8]).reshape(8, -1, group) - groups[:8])
    assert (errors.max(-1) <= spans[:8] / 509 + 1e-38).all()


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("znver3", "vpmaddubsw"),
        ("alderlake", "vpdpbusd"),
        ("znver5", "vpdpbusd"),
        (f"neoverse-n1{ARM}", "sdot"),
    ],
)
def test_the_default_uses_dot_products_and_copies_no_weights(cpu, instruction):
    dag, target = Product(0, depth=512, columns=512).kernel(True)[0], resolve_target(f"cpu:{cpu}")
    lowered = lower(default(dag, target), target)
    assert not lowered.prepared
    assert re.search(instruction, codegen.assembly(llvm_text(lowered.main, target), target))


@pytest.mark.x86_64
def test_a_cpu_without_f16c_reads_every_float16():
    x = lw.placeholder((2**16,), "float16")
    dag = lw.ComputeDAG([x, lw.compute(x.shape, lambda i: x[i].astype("float32"))])
    target, values = resolve_target("cpu:x86-64"), np.arange(2**16, dtype="u2").view("f2")
    (got,) = Runner(Space(dag, target, 2, {}).realize({}).schedule, target=target)(values)
    np.testing.assert_array_equal(got, values.astype("f4"))
    assert (np.signbit(got) == np.signbit(values)).all()


def test_only_exact_values_are_narrowed():
    ones = np.ones(1000, "f4")
    for last, dtype in [(2.0**100, "uint16"), (1 + 2.0**-10, "float16"), (1 + 2.0**-11, "float32")]:
        ones[-1] = last
        assert in_16_bits(ones).dtype == dtype
