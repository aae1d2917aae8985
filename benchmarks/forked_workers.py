"""MiniLM behind several forked workers that all stay busy, against onnxruntime.

    python benchmarks/forked_workers.py --models DIR --records r.db

Loopwright's model is loaded once, before the fork. An onnxruntime session does not survive a fork,
so each worker opens its own. Memory is the sum of the workers' proportional set sizes (Linux).
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from report import Report, parser_for, workspace
from zoo import locate, sentence

import loopwright as lw
from loopwright.system.timing_lock import machine_lock
from loopwright.tools.bench import OURS
from loopwright.tools.bench.engines import open_loopwright, open_onnxruntime

PEER = "onnxruntime"
LENGTHS = (16, 32, 64, 128)


def work(run, file, threads, seconds, barrier, answers) -> None:
    run = run or open_onnxruntime(file, threads)
    requests = [sentence(1, length) for length in LENGTHS]
    for feeds in requests:
        run(feeds)
    barrier.wait(300)
    latencies, cpu, end = [], time.process_time(), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for feeds in requests:
            start = time.perf_counter()
            run(feeds)
            latencies.append(time.perf_counter() - start)
    cpu = time.process_time() - cpu
    barrier.wait(300)  # shared pages are divided among the workers that are still there
    memory = Path("/proc/self/smaps_rollup").read_text().partition("Pss:")[2].split()[0]
    barrier.wait(300)
    answers.put((latencies, cpu, int(memory) / 1024))


def serve(engine: str, file: str, threads: int, workers: int, seconds: float) -> dict[str, float]:
    forking = multiprocessing.get_context("fork")
    run = open_loopwright(file, threads) if engine == OURS else None
    barrier, answers = forking.Barrier(workers), forking.Queue()
    arguments = run, file, threads, seconds, barrier, answers
    children = [forking.Process(target=work, args=arguments) for _ in range(workers)]
    for child in children:
        child.start()
    each, cpu, memory = zip(*(answers.get(timeout=seconds + 300) for _ in children), strict=True)
    for child in children:
        child.join()
    latencies = np.concatenate(each)
    return {
        "median ms": np.median(latencies) * 1e3,
        "99th percentile ms": np.percentile(latencies, 99) * 1e3,
        "CPU ms a request": sum(cpu) / len(latencies) * 1e3,
        "memory MiB": sum(memory),
    }


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--models", type=Path, default=Path(), help="the folder of minilm.onnx, else it downloads")
    add("--records", help="tuned records (default: none)")
    add("--workers", type=int, default=4)
    add("--threads", type=int, nargs="+", default=[2, 1], help="of each worker")
    add("--rounds", type=int, default=3)
    add("--turn", type=float, default=3, help="seconds in a turn")
    args = parser.parse_args()
    records, onnx_file = args.records or False, locate("minilm", args.models)
    report = Report(args)
    report.table(f"MiniLM at {LENGTHS} tokens, {args.workers} workers")
    with workspace(args) as folder:
        for threads in args.threads:
            lw.compile(onnx_file, records=records, threads=threads).save(folder / "minilm.lwx")
            files = {OURS: folder / "minilm.lwx", PEER: onnx_file}
            found = {engine: [] for engine in files}
            for engine in list(files) * args.rounds:
                # A fresh parent each time, so that no worker inherits the compiler's memory.
                fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                with machine_lock(), fresh:
                    settings = engine, str(files[engine]), threads, args.workers, args.turn
                    found[engine].append(fresh.submit(serve, *settings).result())
            for engine, rounds in found.items():
                medians = {k: f"{statistics.median(r[k] for r in rounds):.1f}" for k in rounds[0]}
                report.row({"engine": engine, "threads each": threads, **medians}, rounds=rounds)


if __name__ == "__main__":
    main()
