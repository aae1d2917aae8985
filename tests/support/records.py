"""Real records with made-up timings."""

import io

import loopwright as lw
from loopwright.records import Record
from loopwright.tools.workloads import matmul

AVX2, AVX512, NEON = "cpu:znver3", "cpu:skylake-avx512", "cpu:neoverse-n1"
DAG = matmul(lw.dim("m"), 24, 16)
STATIC = matmul(8, 8, 8)
KEY = DAG.workload_key


def record(milliseconds, *, dag=DAG, tile=4, target=AVX2, threads=2, m=16, **fields):
    """None for `milliseconds` makes a failure."""
    outcome = {"error": "it crashed"}
    if milliseconds is not None:
        outcome = {"latency_seconds": milliseconds / 1000, "status": "checked"}
    schedule = lw.Schedule(dag).split("c", "j", tile)
    dims = {dim.name: m for dim in dag.dims}
    return Record.of(schedule, target=target, threads=threads, dims=dims, **outcome | fields)


def file_of(*lines):
    texts = (line if isinstance(line, str) else line.to_line() for line in lines)
    return io.BytesIO("".join(text + "\n" for text in texts).encode())
