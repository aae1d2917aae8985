"""RapidOCR on the stand-in, untuned, against onnxruntime: compiling, opening and reading a page.

python benchmarks/adoption.py
python benchmarks/adoption.py --seconds 60      # also after tuning on that page
"""

import importlib
import os
import statistics
import sys
import time
import warnings
from contextlib import ExitStack, closing

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from report import Report, milliseconds, parser_for, verdict, workspace

from loopwright.system.processes import ChildProcess

OURS, PEER = "loopwright", "onnxruntime"
WORDS = ["a", "tensor", "compiler", "that", "tunes", "itself", "reads", "this", "page", "2048"]

reader = None


def page() -> np.ndarray:
    image, random = Image.new("RGB", (900, 1200), "white"), np.random.default_rng(0)
    for top in range(60, 1120, 70):
        line = " ".join(random.choice(WORDS, random.integers(3, 9)))
        ImageDraw.Draw(image).text((60, top), line, "black", ImageFont.load_default(28))
    return np.asarray(image)


def open_models(engine: str, threads: int) -> tuple[float, float]:
    """The seconds to import the runtime, and to make RapidOCR's three sessions."""
    global reader
    started = time.perf_counter()
    runtime = importlib.import_module(PEER if engine == PEER else "loopwright.onnxruntime")
    if engine == OURS:
        runtime.install()
        warnings.simplefilter("error", runtime.FallbackWarning)
    importing, opening = time.perf_counter() - started, []
    session = sys.modules[PEER].InferenceSession
    sessions = {session, runtime.InferenceSession}

    def timed(self, *arguments, make=session.__init__, **keywords):
        started = time.perf_counter()
        make(self, *arguments, **keywords)
        opening.append(time.perf_counter() - started)

    for each in sessions:
        each.__init__ = timed
    from rapidocr import RapidOCR

    settings = {"EngineConfig.onnxruntime.intra_op_num_threads": threads}
    reader = RapidOCR(params=settings | {"Global.log_level": "error"})
    read_page()  # some versions make their sessions on first use
    assert len(opening) == 3
    return importing, sum(opening)


def read_page() -> tuple[float, tuple[str, ...]]:
    image, started = page(), time.perf_counter()
    texts = reader(image).txts
    return time.perf_counter() - started, texts


def tune_on_page(seconds: float) -> None:
    with sys.modules["loopwright.onnxruntime"].tuning(seconds):
        read_page()


def compare(report: Report, case: str, times: dict[str, list[float]], bar: float | None) -> None:
    speed = statistics.median(b / a for a, b in zip(times[OURS], times[PEER], strict=True))
    medians = {name: milliseconds(statistics.median(found)) for name, found in times.items()}
    outcome = f"{bar}x {verdict(speed >= bar)}" if bar else ""
    report.row({"case": case, **medians, "speed": f"{speed:.2f}x", "bar": outcome}, rounds=times)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0, help="of tuning; 0 only times")
    parser.add_argument("--records", help="the records to use (default: a temporary file)")
    args = parser.parse_args()
    report, this = Report(args), importlib.import_module("adoption")  # by a name that children know
    with workspace(args) as folder, ExitStack() as children:
        environment = {
            "LOOPWRIGHT_CACHE": str(folder / "cache"),
            "LOOPWRIGHT_RECORDS": args.records,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        engines = {
            name: children.enter_context(
                closing(ChildProcess(environment=environment, suspend_idle=True))
            )
            for name in (OURS, PEER)
        }

        def start(name: str) -> tuple[float, float]:
            engines[name].close()
            return engines[name].call(this.open_models, (name, args.threads))

        def read(case: str, bar: float | None) -> None:
            rounds = [
                {name: child.call(this.read_page) for name, child in engines.items()}
                for _ in range(args.rounds)
            ]
            if any(found[OURS][1] != found[PEER][1] for found in rounds):
                sys.exit(f"the text differs from {PEER}'s")
            compare(report, case, {name: [r[name][0] for r in rounds] for name in engines}, bar)

        report.table("The first compile of the three models")
        seconds = start(OURS)[1]
        report.row({"seconds": f"{seconds:.1f}", "bar": f"10 {verdict(seconds <= 10)}"})
        report.table("After it, in new processes (ms)")
        starts = [{name: start(name) for name in engines} for _ in range(args.rounds)]
        for place, case, bar in ((0, "import", None), (1, "open the models", 0.5)):
            compare(report, case, {name: [s[name][place] for s in starts] for name in engines}, bar)
        read("read a page", 1.2)
        if args.seconds:
            engines[OURS].call(this.tune_on_page, (args.seconds,))
            read("read a page, tuned", None)


if __name__ == "__main__":
    main()
