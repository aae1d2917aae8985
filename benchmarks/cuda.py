"""The CUDA back end against PyTorch on this machine's GPU: float32, with TF32 off.

python benchmarks/cuda.py                      # tunes each of four cases for 60 s
python benchmarks/cuda.py softmax --seconds 0  # only to see that it works

`make peers-gpu` installs PyTorch. MiniLM is downloaded unless --models and --checkpoint
say where it is. Both sides take tensors that are on the GPU. A "whole call" is timed by the clock
until its result is complete. An operator is also timed "on the device", by events around a CUDA
graph, which leaves out both sides' Python.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import report as reporting
import zoo

import loopwright as lw
from loopwright import graph as g
from loopwright.api.tuning import work_of
from loopwright.cuda.timing import GpuBench
from loopwright.scheduler.measure import binary
from loopwright.scheduler.measure.bench import Problem
from loopwright.scheduler.measure.timing import TimingLimits
from loopwright.target import resolve_target
from loopwright.target.backend import backend_of

SIDE, ROWS, WIDTH = 4096, 8192, 1024
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TIMED_LENGTHS, LONGEST = (16, 128), 512
IN_A_GRAPH = 10  # calls of PyTorch's
TOLERANCE = 1e-4  # of the largest element


def records_of(args):
    return args.records if args.seconds or Path(args.records).exists() else False


def tuned(what, args, dims=None):
    settings = {"target": "cuda", "dims": dims, "records": records_of(args)}
    if args.seconds:
        reporting.note(str(lw.tune(what, seconds=args.seconds, **settings)))
    return lw.compile(what, **settings)


def require_same(torch, ours, theirs, case):
    error = float((torch.from_dlpack(ours) - theirs).abs().max() / theirs.abs().max())
    if not error <= TOLERANCE:
        sys.exit(f"{case}: the result differs from PyTorch's by {error:.2g}")


def median_of(sample, turn):
    samples, deadline = [], time.perf_counter() + turn
    while len(samples) < 5 or time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)


def by_clock(torch, call):
    """Like the two below, a function from the seconds of a turn to the seconds of one call."""

    def sample():
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return partial(median_of, sample)


def theirs_by_events(torch, call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(IN_A_GRAPH):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample():
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / IN_A_GRAPH

    return partial(median_of, sample)


def ours_by_events(module, args):
    (task,) = work_of(module).tasks
    schedule = lw.build(task.dag, target="cuda", records=records_of(args)).schedule
    code = binary.build(task.dag.to_json(), schedule.to_json(), resolve_target("cuda"))
    bench = GpuBench(Problem(task.dag.to_json(), (), 1))
    return lambda turn: bench.time_interleaved([code], TimingLimits(turn)).seconds


def compare_calls(torch, report, args, case, bar, ours, theirs):
    compare(
        report, args, f"{case}, whole call", bar, by_clock(torch, ours), by_clock(torch, theirs)
    )
    require_same(torch, ours(), theirs(), case)  # last, so that it is a replay that is checked


def compare(report, args, case, bar, *timers):
    rounds = [[timer(args.turn) for timer in timers] for _ in range(args.rounds)]
    speed = statistics.median(b / a for a, b in rounds)
    times = (reporting.milliseconds(statistics.median(side)) for side in zip(*rounds, strict=True))
    cells = {"case": case, **dict(zip(("Loopwright", "PyTorch"), times, strict=True))}
    verdict = f"{bar}x {reporting.verdict(speed >= bar)}"
    report.row(cells | {"speed": f"{speed:.2f}x", "bar": verdict}, rounds=rounds)


def operators(torch):
    """By name: the bar, the shapes of the operands, our function and PyTorch's."""
    rows, row = (ROWS, WIDTH), (WIDTH,)
    return {
        "matmul": (0.85, [(SIDE, SIDE)] * 2, lambda a, b: a @ b, torch.matmul),
        "softmax": (1.0, [rows], lambda x: g.softmax(x, axis=-1), lambda x: x.softmax(-1)),
        "layer_norm": (
            1.0,
            [rows, row, row],
            lambda x, scale, bias: g.layer_norm(x, scale, bias),
            lambda x, scale, bias: torch.nn.functional.layer_norm(x, row, scale, bias),
        ),
    }


def run_operator(torch, report, args, name):
    bar, shapes, ours, theirs = operators(torch)[name]
    model = tuned(module := g.trace(ours, *map(g.TensorType, shapes)), args)
    operands = [torch.randn(shape, device="cuda") for shape in shapes]
    case, peer = f"{name} {shapes[0]}", partial(theirs, *operands)
    compare_calls(torch, report, args, case, bar, lambda: model.run(operands)[0], peer)
    timers = ours_by_events(module, args), theirs_by_events(torch, peer)
    compare(report, args, f"{case}, on the device", bar, *timers)


def run_minilm(torch, report, args, folder):
    from transformers import AutoModel

    peer = AutoModel.from_pretrained(args.checkpoint).float().eval().cuda()
    dims = {"batch_size": 1, "sequence_length": list(TIMED_LENGTHS)}
    model = tuned(zoo.locate("minilm", args.models or folder), args, dims)

    def calls(batch, length):
        feeds = {k: torch.from_numpy(v).cuda() for k, v in zoo.sentence(batch, length).items()}
        return lambda: model.run(feeds)[0], lambda: peer(**feeds).last_hidden_state

    for length in TIMED_LENGTHS:
        compare_calls(torch, report, args, f"MiniLM, {length} tokens", 1.5, *calls(1, length))
    for batch, length in [*((1, n) for n in range(1, LONGEST + 1)), (3, 37), (8, 128)]:
        ours, theirs = calls(batch, length)
        require_same(torch, ours(), theirs(), f"MiniLM, {batch} x {length} tokens")
    print(f"\nMiniLM agrees with PyTorch at every length from 1 to {LONGEST}.")


def main() -> None:
    # This file would hide NVIDIA's `cuda` package, here and in the measuring processes.
    sys.path[:] = [entry for entry in sys.path if not Path(entry, "cuda.py").exists()]
    parser = reporting.parser_for(__doc__)
    parser.add_argument("cases", nargs="*", help="matmul, softmax, layer_norm, minilm")
    parser.add_argument("--seconds", type=float, default=60, help="of tuning for each")
    parser.add_argument("--records", help="the file that tuning resumes from and writes to")
    parser.add_argument("--models", type=Path, help="a folder that has minilm.onnx")
    parser.add_argument("--checkpoint", default=MINILM, help="or a folder that holds a copy of it")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--turn", type=float, default=0.2, help="seconds in a turn")
    args = parser.parse_args()
    cases = reporting.choose(parser, args.cases, ["matmul", "softmax", "layer_norm", "minilm"])
    if reason := backend_of(resolve_target("cuda")).why_unrunnable():
        sys.exit(reason)
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    report = reporting.Report(args)
    report.table(f"Milliseconds on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with reporting.workspace(args) as folder, torch.no_grad():
        for case in cases:
            if case == "minilm":
                run_minilm(torch, report, args, folder)
            else:
                run_operator(torch, report, args, case)


if __name__ == "__main__":
    main()
