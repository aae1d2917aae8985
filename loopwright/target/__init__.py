"""What a machine is: its instruction set, vector unit, registers, caches and cores."""

from loopwright.target.cuda import CudaTarget, threads_for
from loopwright.target.description import Target
from loopwright.target.host import default_threads, host_features, host_target, resolve_threads
from loopwright.target.names import resolve_target

__all__ = [
    "CudaTarget",
    "Target",
    "default_threads",
    "host_features",
    "host_target",
    "resolve_target",
    "resolve_threads",
    "threads_for",
]
