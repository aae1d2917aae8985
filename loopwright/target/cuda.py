"""NVIDIA GPUs, by compute capability. Describing one needs neither the device nor its driver."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from loopwright.errors import InputError, UnsupportedError, suggest
from loopwright.target.description import KIB, Target

_Threads = TypeVar("_Threads", int, int | None)

TRIPLE = "nvptx64-nvidia-cuda"

# Limits that all the supported devices share.
WARP = 32
MAX_BLOCK_THREADS = 1024
MAX_BLOCKS = 2**31 - 1
MAX_SHARED_BYTES = 48 * KIB  # what a block may declare statically
MAX_THREAD_REGISTERS = 255
LEAST_RESIDENT_THREADS = 1024  # of one multiprocessor; most devices hold more
PROCESSOR_REGISTERS = 64 * KIB  # of one multiprocessor, and the most that one block can have

# Compute capability -> the first PTX version that has it; then, for its commonest device, the
# multiprocessors, the threads and KiB of shared memory of each, and the KiB of L2.
_DEVICES = {
    75: (63, 40, 1024, 64, 4096),
    80: (70, 108, 2048, 164, 40960),
    86: (71, 82, 1536, 100, 6144),
    89: (78, 128, 1536, 100, 73728),
    90: (78, 132, 2048, 228, 51200),
    100: (86, 148, 2048, 228, 129024),
    120: (87, 170, 1536, 100, 98304),
}
_WITHOUT_DEVICE = 80
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


@dataclass(frozen=True, slots=True)
class CudaTarget(Target):
    """An NVIDIA GPU. `cpu`, `triple` and `features` are LLVM's names for it, as for any target.

    Its code also runs on any later device, since the driver compiles PTX when it loads it.
    """

    multiprocessors: int
    resident_threads: int  # of one multiprocessor

    @property
    def name(self) -> str:
        return f"cuda:{self.cpu}"

    @property
    def full_name(self) -> str:
        return self.name

    @property
    def capability(self) -> int:
        """90 for compute capability 9.0."""
        return int(self.cpu.removeprefix("sm_"))

    @property
    def shared_bytes(self) -> int:
        """The shared memory of one multiprocessor."""
        return _DEVICES[self.capability][3] * KIB


def threads_for(target: Target, threads: _Threads) -> _Threads | int:
    """The thread count that schedules and records go by. A GPU's never depend on the host's."""
    return 1 if isinstance(target, CudaTarget) else threads


CUDA_TARGETS = {f"cuda:sm_{capability}": capability for capability in _DEVICES}


def cuda_target(name: str) -> CudaTarget:
    """From "cuda:sm_NN", or "cuda" for this machine's first device, and sm_80 where it has none."""
    if name == "cuda":
        return target_for_capability(_installed_capability() or _WITHOUT_DEVICE)
    if name not in CUDA_TARGETS:
        raise InputError(f"unknown target {name!r}; {suggest(name, ['cuda', *CUDA_TARGETS])}")
    return target_for_capability(CUDA_TARGETS[name])


def target_for_capability(capability: int) -> CudaTarget:
    """The latest target that a device of this compute capability can run."""
    usable = [known for known in _DEVICES if known <= capability]
    if not usable:
        raise UnsupportedError(
            f"the GPU is sm_{capability}; the oldest that is supported is sm_{min(_DEVICES)}"
        )
    ptx, processors, threads, shared, l2 = _DEVICES[usable[-1]]
    return CudaTarget(
        f"sm_{usable[-1]}", TRIPLE, (f"ptx{ptx}",), shared * KIB, l2 * KIB, 0, processors, threads
    )


@cache
def _installed_capability() -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    )
    return None if failed else 10 * major.value + minor.value
