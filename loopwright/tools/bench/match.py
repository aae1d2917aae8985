"""Compiled models against libraries, for agreement and for speed."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from loopwright.errors import InputError, UnsupportedError, suggest
from loopwright.tools.bench.engine_process import EngineProcess, Feeds
from loopwright.tools.bench.rounds import Timings, interleave, relative_error

if TYPE_CHECKING:
    from loopwright.vm.model import Model

OURS = "loopwright"
PEERS = {"onnxruntime": "pip install onnxruntime", "openvino": "pip install --no-deps openvino"}


def installed_peers() -> list[str]:
    return [name for name in PEERS if importlib.util.find_spec(name)]


def check_peers(names: Iterable[str]) -> None:
    for name in names:
        if name not in PEERS:
            raise InputError(f"unknown library {name!r}; {suggest(name, PEERS)}")
        if name not in installed_peers():
            raise UnsupportedError(f"{name} is not installed; `{PEERS[name]}` adds it")


@dataclass(frozen=True, slots=True)
class Outcome:
    """How each engine did on one set of inputs."""

    timings: Timings
    peers: tuple[str, ...]
    errors: dict[str, float]  # `relative_error` of each other engine against the first peer

    @property
    def faster_peer(self) -> str:
        return self.timings.fastest(self.peers)

    def speedup(self, name: str = OURS) -> float:
        return self.timings.speedup(name, self.faster_peer)

    def to_json(self) -> dict[str, Any]:
        names = list(self.timings.rounds)
        ours = [name for name in names if name not in self.peers] if self.peers else []
        return {
            "seconds": {name: self.timings.seconds(name) for name in names},
            "faster_library": self.faster_peer if self.peers else None,
            "speedup": {name: self.speedup(name) for name in ours},
            "speedup_quartiles": {
                name: self.timings.spread(name, self.faster_peer) for name in ours
            },
            "error": self.errors,
            "rounds": self.timings.rounds,
        }


class Match:
    """Opens each of `models`, and `onnx_file` in each of `peers`, for a `with` block."""

    def __init__(
        self,
        onnx_file: str | os.PathLike[str],
        models: Mapping[str, Model],
        peers: Sequence[str],
        threads: int,
    ) -> None:
        check_peers(peers)
        self.peers = tuple(dict.fromkeys(peers))
        self.engines: dict[str, EngineProcess] = {}
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="loopwright-bench-"))
            for place, (name, model) in enumerate(models.items()):
                model.save(saved := Path(folder, f"{place}.lwx"))
                self.engines[name] = stack.enter_context(EngineProcess(OURS, saved, threads))
            for name in self.peers:
                self.engines[name] = stack.enter_context(EngineProcess(name, onnx_file, threads))
            self._stack = stack.pop_all()

    def feed(self, cases: Sequence[Feeds]) -> None:
        for engine in self.engines.values():
            engine.feed(cases)

    def errors(self, feeds: Feeds) -> dict[str, float]:
        self.feed([feeds])
        if not self.peers:
            return {}
        outputs = {name: engine.outputs() for name, engine in self.engines.items()}
        expected = outputs.pop(self.peers[0])
        return {name: relative_error(found, expected) for name, found in outputs.items()}

    def compare(self, feeds: Feeds, *, rounds: int = 9, seconds: float = 0.2) -> Outcome:
        errors = self.errors(feeds)
        timings = interleave(self.engines, rounds=rounds, seconds=seconds)
        return Outcome(timings, self.peers, errors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
