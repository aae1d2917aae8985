"""The least time that this machine needs for some arithmetic and some memory traffic."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from loopwright.compute_dag import Axis, ComputeDAG, Expr, Tensor
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import ir
from loopwright.lowering.native import compile_function
from loopwright.runtime import buffers
from loopwright.runtime.function import LoadedFunction
from loopwright.target import Target, host_target

_MAX_SWEEP_BYTES = 2**28


@dataclass(frozen=True, slots=True)
class Work:
    """What a kernel cannot avoid: its arithmetic, and touching each input and output once."""

    flops: int = 0
    weight_bytes: int = 0
    other_bytes: int = 0

    def plus(self, other: "Work", times: int = 1) -> "Work":
        return Work(
            self.flops + other.flops * times,
            self.weight_bytes + other.weight_bytes * times,
            self.other_bytes + other.other_bytes * times,
        )

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.other_bytes


@dataclass(frozen=True, slots=True)
class Roofline:
    flops_per_second: float  # in float32
    cache_bytes_per_second: float
    memory_bytes_per_second: float

    def limits(self, work: Work, *, cold_weights: bool) -> dict[str, float]:
        """The seconds that each resource needs. Only weights are assumed to miss the cache."""
        weights = self.memory_bytes_per_second if cold_weights else self.cache_bytes_per_second
        traffic = work.weight_bytes / weights + work.other_bytes / self.cache_bytes_per_second
        return {"arithmetic": work.flops / self.flops_per_second, "memory": traffic}


def work_of(dag: ComputeDAG, sizes: Mapping[str, int]) -> Work:
    def whole(tensor: Tensor) -> int:
        return size_of(index.product(tensor.shape), sizes) * ITEM_BYTES[tensor.dtype]

    def touched(tensor: Tensor) -> int:
        if tensor.body is not None:
            return whole(tensor)
        loads = sum(len(at) * points(reader) for reader, at in dag.access.read_by[tensor].items())
        return min(whole(tensor), loads * ITEM_BYTES[tensor.dtype])

    def points(tensor: Tensor) -> int:
        return size_of(index.product(a.extent for a in tensor.axes + tensor.reduce_axes), sizes)

    found = {tensor: touched(tensor) for tensor in dag.inputs + dag.outputs}
    # The rows that a lookup reads may well be cached, so only whole constants count as weights.
    weights = sum(size for t, size in found.items() if t.constant and size == whole(t))
    return Work(size_of(dag.flops, sizes), weights, sum(found.values()) - weights)


def measure_roofline(threads: int) -> Roofline:
    target = host_target()
    beyond_cache = min(8 * target.l3_bytes, _MAX_SWEEP_BYTES) // threads
    return Roofline(
        peak_flops(threads),
        _read_speed(target, threads, target.l2_bytes // 2),
        _read_speed(target, threads, beyond_cache),
    )


@cache
def peak_flops(threads: int = 1) -> float:
    """Float32 operations a second, from independent multiply-adds that stay in registers."""
    target = host_target()
    chains, lanes, steps = target.vector_registers * 3 // 4, target.lanes(4), 200_000
    function = _sweep(threads, chains, lanes, rows=None, steps=steps)
    return 2 * threads * chains * lanes * steps / _best_seconds(function, target, threads)


@cache
def _read_speed(target: Target, threads: int, bytes_per_thread: int) -> float:
    streams, lanes = 8, target.lanes(4)
    row_bytes = streams * lanes * 4
    rows = bytes_per_thread // row_bytes | 1  # odd, so that the streams use different cache sets
    steps = max(2**25 // bytes_per_thread, 1)
    function = _sweep(threads, streams, lanes, rows, steps)
    return threads * rows * row_bytes * steps / _best_seconds(function, target, threads)


def _sweep(threads: int, chains: int, lanes: int, rows: int | None, steps: int) -> ir.Function:
    """Each thread sums `chains` streams of `rows` vectors, or with no rows only multiplies."""
    data = ir.Buffer("data", "float32", (threads, chains, rows or 1, lanes))
    result = ir.Buffer("result", "float32", (threads, chains, lanes))
    held = ir.Buffer("held", "float32", (chains, lanes))
    thread, step = Axis.fresh("thread", threads), Axis.fresh("step", steps)
    row = Axis.fresh("row", rows or 1)

    def each(into: ir.Buffer, value: Callable[[Axis, Axis], Expr], *outer: Axis) -> ir.For:
        chain, lane = Axis.fresh("chain", chains), Axis.fresh("lane", lanes)
        store = ir.Store(into, (*outer, chain, lane), value(chain, lane))
        vector = ir.For(lane, lane.extent, (store,), LoopKind.VECTOR)
        return ir.For(chain, chain.extent, (vector,), LoopKind.UNROLLED)

    if rows is None:
        update = each(held, lambda c, i: held[c, i] * 0.75 + 0.5)
    else:
        add = each(held, lambda c, i: held[c, i] + data[thread, c, row, i])
        update = ir.For(row, row.extent, (add,))
    work = (
        each(held, lambda c, i: data[thread, c, 0, i]),
        ir.For(step, step.extent, (update,)),
        each(result, lambda c, i: held[c, i], thread),
    )
    loop = ir.For(thread, thread.extent, (ir.Allocate(held, work),), LoopKind.PARALLEL)
    return ir.Function("sweep", (data, result), (), (loop,))


def _best_seconds(function: ir.Function, target: Target, threads: int) -> float:
    arrays = [buffers.empty([size_of(e, {}) for e in b.shape], b.dtype) for b in function.buffers]
    for array in arrays:
        array.fill(1)
    loaded = LoadedFunction(compile_function(function, target), threads)
    call = loaded.bind(arrays, [])
    return min(call.time(1) for _ in range(20))
