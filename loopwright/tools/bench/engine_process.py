"""An engine in a process of its own, which is suspended whenever it is not being asked something.

Idle thread pools spin, so a peer that was merely waiting would slow the one being timed.
"""

import os
import runpy
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from loopwright.errors import InternalError, UnsupportedError
from loopwright.system.processes import CallError, ChildDiedError, ChildProcess
from loopwright.tools.bench import engines

Feeds = Mapping[str, np.ndarray]


class EngineProcess:
    """`engine` is a name in `engines.ENGINES`, or the path of a script with `open_model`."""

    def __init__(
        self,
        engine: str,
        path: str | os.PathLike[str],
        threads: int,
        *,
        python: str = sys.executable,
        **options: Any,
    ) -> None:
        self.engine = engine
        self._folder = tempfile.TemporaryDirectory(prefix="loopwright-bench-")
        self._child = ChildProcess(
            setup=partial(runpy.run_path, engines.__file__),
            environment={"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"},
            python=python,
            suspend_idle=True,
        )
        try:
            self.load_seconds = float(self._ask("open", engine, os.fspath(path), threads, options))
        except BaseException:
            self.close()
            raise

    def feed(self, cases: Sequence[Feeds]) -> None:
        """Hand over sets of inputs, which later requests name by their place."""
        file = Path(self._folder.name, "inputs.npz")
        arrays: dict[str, Any] = {
            f"{i}.{j}": np.asarray(array)
            for i, case in enumerate(cases)
            for j, array in enumerate(case.values())
        }
        np.savez(file, **{k: x.astype(str) if x.dtype == object else x for k, x in arrays.items()})
        self._ask("feed", str(file), [list(case) for case in cases])

    def outputs(self, case: int = 0) -> list[np.ndarray]:
        file = Path(self._folder.name, "outputs.npz")
        self._ask("outputs", case, str(file))
        with np.load(file) as arrays:
            return [arrays[f"arr_{place}"] for place in range(len(arrays))]

    def repeat(self, case: int, seconds: float) -> list[float]:
        """The time of each of many warm calls."""
        return list(self._ask("repeat", case, seconds))

    def once(self, cases: Sequence[int]) -> list[float]:
        """The time of one call on each case, with no warming up."""
        return list(self._ask("once", list(cases)))

    def peak_bytes(self) -> int:
        return int(self._ask("peak_bytes"))

    def _ask(self, request: str, *arguments: Any) -> Any:
        try:
            return self._child.call("answer", (request, *arguments))
        except CallError as error:
            kind, cause = error.nearest(), str(error)
        except ChildDiedError as error:
            kind, cause = InternalError, f"its process {error}"
        if self.engine != "loopwright":
            raise UnsupportedError(f"{self.engine} cannot run the model: {cause}")
        raise kind(cause)

    def close(self) -> None:
        self._child.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
