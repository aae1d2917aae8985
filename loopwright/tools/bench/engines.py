"""The child's side of an `EngineProcess`: it opens a model, and times it when asked.

This file is loaded by its path and needs only NumPy, so a peer may live in another environment.
"""

import contextlib
import gc
import importlib
import resource
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], Sequence[np.ndarray]]


def _as_numbers(value: Any) -> np.ndarray:
    """An output as one array, so that strings, sequences, maps and optionals can be compared."""
    if isinstance(value, dict):
        return _as_numbers([value[key] for key in sorted(value)])
    if value is None or isinstance(value, list):
        return np.concatenate([np.zeros(0), *(_as_numbers(item).ravel() for item in value or ())])
    array = np.asarray(value)
    return np.frombuffer(array.astype(str).tobytes(), "u4") if array.dtype.kind in "OU" else array


def open_loopwright(path: str, threads: int) -> Run:
    from loopwright.api.loading import load

    run: Run = load(path, threads=threads).run
    return run


def open_onnxruntime(path: str, threads: int, optimize: bool = True) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: session.run(names, feeds)


def open_openvino(path: str, threads: int) -> Run:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    # Its fastest form of call, which copies neither inputs nor outputs.
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


# Each engine's opener, and the module whose import is not counted as loading the model.
ENGINES: dict[str, tuple[Callable[..., Run], str]] = {
    "loopwright": (open_loopwright, "loopwright.api.loading"),
    "onnxruntime": (open_onnxruntime, "onnxruntime"),
    "openvino": (open_openvino, "openvino"),
}


class Session:
    """Each public method is a request."""

    def open(self, engine: str, path: str, threads: int, options: dict[str, Any]) -> float:
        """Returns the seconds that it took. Another engine is a script with `open_model`."""
        if engine in ENGINES:
            opener, module = ENGINES[engine]
            importlib.import_module(module)
        else:
            opener = runpy.run_path(engine)["open_model"]
        start = time.perf_counter()
        self._run = opener(path, threads, **options)
        seconds = time.perf_counter() - start
        gc.collect()
        gc.freeze()
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        return seconds

    def feed(self, file: str, names: list[list[str]]) -> None:
        with np.load(file) as arrays:
            self._feeds = [
                {name: arrays[f"{i}.{j}"] for j, name in enumerate(inputs)}
                for i, inputs in enumerate(names)
            ]

    def outputs(self, case: int, file: str) -> None:
        np.savez(file, *map(_as_numbers, self._run(self._feeds[case])))

    def repeat(self, case: int, seconds: float) -> list[float]:
        """Each call's time. The first quarter is dropped: it refills caches and wakes threads."""
        self._calls(case, seconds / 4, at_least=1)
        return self._calls(case, seconds * 3 / 4, at_least=3)

    def once(self, cases: list[int]) -> list[float]:
        return [self._calls(case, 0, at_least=1)[0] for case in cases]

    def peak_bytes(self) -> int:
        """The most resident memory since the model was opened; on macOS, since the start."""
        if sys.platform == "darwin":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def _calls(self, case: int, seconds: float, at_least: int) -> list[float]:
        run, feeds, clock = self._run, self._feeds[case], time.perf_counter
        times: list[float] = []
        end = clock() + seconds
        while len(times) < at_least or clock() < end:
            start = clock()
            run(feeds)
            times.append(clock() - start)
        return times


_session = Session()


def answer(request: str, *arguments: Any) -> Any:
    return getattr(_session, request)(*arguments)
