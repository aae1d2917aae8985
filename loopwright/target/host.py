"""Facts about the machine that this process runs on."""

import contextlib
import math
import os
from functools import cache
from numbers import Integral
from pathlib import Path

from loopwright.errors import InputError, UnsupportedError
from loopwright.system import cgroups
from loopwright.target.description import (
    GENERIC_LEVELS,
    MICROARCHITECTURES,
    Target,
    architecture_of,
    describe,
)

MAX_THREADS = 256


@cache
def host_triple() -> str:
    import llvmlite.binding as llvm

    return str(llvm.get_process_triple())


@cache
def host_features() -> frozenset[str]:
    import llvmlite.binding as llvm

    found: set[str] = set()
    with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every OS
        found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if architecture_of(host_triple()) == "aarch64":
        found.add("neon")
        if "apple" in host_triple():
            found.add("dotprod")
    return frozenset(found)


@cache
def host_target() -> Target:
    import llvmlite.binding as llvm

    for cpu in (llvm.get_host_cpu_name(), *GENERIC_LEVELS):
        if cpu in MICROARCHITECTURES and host_features() >= set(MICROARCHITECTURES[cpu][0]):
            return describe(cpu, host_triple())
    raise UnsupportedError(
        f"this machine is {host_triple()}; only x86-64 and AArch64 are supported"
    )


def default_threads() -> int:
    """LOOPWRIGHT_THREADS, else the cores that affinity and the CPU quota allow."""
    if setting := os.environ.get("LOOPWRIGHT_THREADS", "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            raise InputError(f"LOOPWRIGHT_THREADS must be 1 to {MAX_THREADS}, not {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, _quota_cores(), MAX_THREADS))


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return default_threads()
    is_whole = isinstance(threads, int | Integral) and not isinstance(threads, bool)  # NumPy's too
    if not is_whole or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def _quota_cores(root: Path = cgroups.ROOT) -> int:
    return math.ceil(min(cgroups.cpu_quotas(root), default=MAX_THREADS))
