"""`torch.compile` with our back end, against Inductor with freezing. Both start with empty caches.

python benchmarks/against_inductor.py [--seconds 20] [minilm16 minilm128 resnet18]

It needs torch, transformers, and for Inductor a C++ compiler. Each engine has a process of its own,
which runs this file's `open_model`.
"""

import argparse
import contextlib
import os
import runpy
import tempfile
from pathlib import Path

import numpy as np

import loopwright as lw
from loopwright.tools.bench.engine_process import EngineProcess
from loopwright.tools.bench.rounds import interleave

CASES = ("minilm16", "minilm128", "resnet18")
COLUMNS = (
    *("Model", "Ours, ms", "Inductor", "Eager", "Speed-up over Inductor"),
    *("Our compile, s", "Inductor's", "Largest difference from eager"),
)


def feeds_of(case: str) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    if case == "resnet18":
        return {"pixels": random.standard_normal((1, 3, 224, 224), np.float32)}
    tokens = random.integers(1000, 20000, (1, int(case.removeprefix("minilm"))))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def module_of(case: str):
    exports = runpy.run_path(str(Path(__file__).with_name("export_models.py")))
    if case == "resnet18":
        return exports["ResNet18"]().eval()
    transformers = exports["transformers"]
    transformers.logging.disable_progress_bar()
    encoder = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return exports["FirstOutput"](encoder).eval()


def shapes_of(feeds: dict[str, np.ndarray]) -> tuple:
    return tuple(array.shape for array in feeds.values())


def open_model(folder: str, threads: int, cases: list[str], backend: str, seconds: float):
    """Each case is compiled, for its own shape, on its first call. Tuning comes before that."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["LOOPWRIGHT_CACHE"] = f"{folder}/cache"
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int(backend == "inductor"))
    import torch  # only now, since it reads those variables

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    records, runs = f"{folder}/records.db" if seconds else False, {}
    options = {"records": records} if backend == "loopwright" else None
    for case in cases:
        module, feeds = module_of(case), feeds_of(case)
        if options and seconds:
            program = torch.export.export(module, tuple(map(torch.from_numpy, feeds.values())))
            lw.tune(program, seconds=seconds, threads=threads, records=records)
        if backend != "eager":
            module = torch.compile(module, backend=backend, options=options, dynamic=False)
        runs[shapes_of(feeds)] = module
    return lambda feeds: [runs[shapes_of(feeds)](*map(torch.from_numpy, feeds.values())).numpy()]


def row(engines: dict, place: int, rounds: int) -> list[str]:
    first_call, outputs = {}, {}
    for name, engine in engines.items():
        (first_call[name],) = engine.once([place])
        (outputs[name],) = engine.outputs(place)
    timings = interleave(engines, place, rounds=rounds, seconds=0.15)
    return [
        *(f"{timings.seconds(name) * 1e3:.2f}" for name in engines),
        f"{timings.speedup('loopwright', 'inductor'):.2f}x",
        *(f"{first_call[name]:.1f}" for name in ("loopwright", "inductor")),
        f"{np.abs(outputs['loopwright'] - outputs['eager']).max():.1e}",
    ]


def compare(cases: list[str], threads: int, seconds: float, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        engines = {}
        for backend in ("loopwright", "inductor", "eager"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            settings = {"cases": cases, "backend": backend, "seconds": seconds}
            engine = stack.enter_context(EngineProcess(__file__, folder, threads, **settings))
            engine.feed(list(map(feeds_of, cases)))
            engines[backend] = engine
        print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|")
        for place, case in enumerate(cases):
            print(f"| {case} | {' | '.join(row(engines, place, rounds))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=0, help="of tuning, for each case")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not set(args.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    compare(args.cases or list(CASES), args.threads, args.seconds, args.rounds)
