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
import time
from pathlib import Path

import numpy as np

CASES = ("minilm16", "minilm128", "resnet18")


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


def open_model(folder: str, threads: int, case: str, backend: str, seconds: float):
    """Nothing is compiled before the first call. With `seconds`, our kernels are tuned first."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["LOOPWRIGHT_CACHE"] = f"{folder}/cache"
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int(backend == "inductor"))
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module, options = module_of(case), None
    if backend == "loopwright":
        options = {"records": f"{folder}/records.db" if seconds else False}
        if seconds:
            import loopwright as lw

            example = tuple(map(torch.from_numpy, feeds_of(case).values()))
            lw.tune(
                torch.export.export(module, example), seconds=seconds, threads=threads, **options
            )
    run = module if backend == "eager" else torch.compile(module, backend=backend, options=options)
    return lambda feeds: [run(*map(torch.from_numpy, feeds.values())).numpy()]


def compare(case: str, threads: int, seconds: float, rounds: int) -> str:
    from loopwright.tools.bench.engine_process import EngineProcess
    from loopwright.tools.bench.rounds import interleave

    engines, first_call, outputs = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for backend in ("eager", "inductor", "loopwright"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            settings = {"case": case, "backend": backend, "seconds": seconds}
            engine = stack.enter_context(EngineProcess(__file__, folder, threads, **settings))
            engine.feed([feeds_of(case)])
            start = time.perf_counter()
            (outputs[backend],) = engine.outputs()
            engines[backend], first_call[backend] = engine, time.perf_counter() - start
        timings = interleave(engines, rounds=rounds, seconds=0.15)
    cells = [
        *(f"{timings.seconds(name) * 1e3:.2f}" for name in ("loopwright", "inductor", "eager")),
        f"{timings.speedup('loopwright', 'inductor'):.2f}x",
        *(f"{first_call[name]:.1f}" for name in ("loopwright", "inductor")),
        f"{np.abs(outputs['loopwright'] - outputs['eager']).max():.1e}",
    ]
    return f"| {case} | {' | '.join(cells)} |"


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
    print(
        "| Model | Ours, ms | Inductor | Eager | Speed-up | Our compile, s | Inductor's "
        "| Largest difference from eager |\n" + "|---" * 8 + "|"
    )
    for name in args.cases or CASES:
        print(compare(name, args.threads, args.seconds, args.rounds), flush=True)
