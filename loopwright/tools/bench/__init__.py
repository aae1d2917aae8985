"""Timing a model beside other engines: same file, same threads, a process each, taking turns."""

from loopwright.tools.bench.engine_process import EngineProcess
from loopwright.tools.bench.match import OURS, PEERS, Match, Outcome, check_peers, installed_peers
from loopwright.tools.bench.rounds import Timings, interleave, relative_error, replay_traffic

__all__ = [
    "OURS",
    "PEERS",
    "EngineProcess",
    "Match",
    "Outcome",
    "Timings",
    "check_peers",
    "installed_peers",
    "interleave",
    "relative_error",
    "replay_traffic",
]
