"""Every call into NVIDIA's driver. Addresses are plain ints, and failures are our exceptions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from loopwright.errors import InternalError, ResourceError, ScheduleError, UnsupportedError
from loopwright.runtime import buffers

ORDINAL = 0  # CUDA_VISIBLE_DEVICES says which GPU that is

FORKED = "CUDA does not survive a fork; spawn the process"


class WatchdogError(ResourceError):
    """The driver has ended a kernel, and refuses all further work from this process."""


class _CaptureSpoiledError(InternalError):
    """Another thread waited for the whole device while our stream was being captured."""


_ERRORS: dict[str, tuple[type[Exception], str]] = {
    "OUT_OF_MEMORY": (ResourceError, "the GPU is out of memory"),
    "DEVICE_UNAVAILABLE": (ResourceError, "another process has the GPU to itself"),
    "LAUNCH_TIMEOUT": (
        WatchdogError,
        "a kernel ran longer than the GPU's watchdog allows, so its process has lost the GPU",
    ),
    "LAUNCH_OUT_OF_RESOURCES": (ScheduleError, "a block needs more registers than the GPU has"),
    "NO_DEVICE": (UnsupportedError, "NVIDIA's driver finds no GPU"),
    "NOT_INITIALIZED": (UnsupportedError, FORKED),
    "UNSUPPORTED_PTX_VERSION": (UnsupportedError, "NVIDIA's driver is too old for this target"),
    "STREAM_CAPTURE_UNSUPPORTED": (UnsupportedError, "another library is capturing a CUDA graph"),
    "STREAM_CAPTURE_INVALIDATED": (_CaptureSpoiledError, "a capture was spoiled"),
    "JIT_COMPILATION_DISABLED": (UnsupportedError, "CUDA_DISABLE_PTX_JIT is set"),
    "JIT_COMPILER_NOT_FOUND": (UnsupportedError, "NVIDIA's driver lacks its PTX compiler"),
}


class Driver:
    """One stream in the GPU's primary context, which PyTorch and other libraries share.

    It has no context until `open`. Its other methods must be called inside `current()`, by one
    thread at a time.
    """

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise UnsupportedError(
                "the extra that calls its driver is missing (pip install cuda-bindings)"
            ) from None
        self._api: Any = driver
        try:
            self._call("cuInit", 0)
        except InternalError as error:
            raise UnsupportedError(f"there is no working NVIDIA driver ({error})") from None
        self._device, kinds = self._call("cuDeviceGet", ORDINAL), self._api.CUdevice_attribute
        major, minor = (
            self._call("cuDeviceGetAttribute", kind, self._device)
            for kind in (
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: int = 10 * major + minor

    def open(self) -> None:
        """In exclusive-process mode, this keeps every other process off the GPU."""
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        with self.current():
            # While a blocking stream is captured, no other thread could use the default stream.
            flags = int(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = self._call("cuStreamCreate", flags)
            self._events = [self._call("cuEventCreate", 0) for _ in range(2)]

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self._api, name)(*arguments)
        except RuntimeError as error:  # the library, or this function of it, is not there
            cause = "NVIDIA's driver is missing, or older than cuda-bindings needs"
            raise UnsupportedError(f"{cause} ({error})") from None
        if status != 0:
            code = status.name.removeprefix("CUDA_ERROR_")
            kind, cause = _ERRORS.get(code, (InternalError, "the GPU's driver failed"))
            raise kind(f"{cause}: {name} gave {status.name}")
        return results[0] if results else None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Leaves the thread with whatever context it had before."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self.stream)

    def wait_for_all_streams(self) -> None:
        self._call("cuCtxSynchronize")

    def allocate(self, nbytes: int) -> int:
        return int(self._call("cuMemAlloc", nbytes))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def upload(self, address: int, array: np.ndarray) -> None:
        """The array is contiguous, and must stay as it is until `wait` returns."""
        if array.nbytes:
            source = buffers.address(array)
            self._call("cuMemcpyHtoDAsync", address, source, array.nbytes, self.stream)

    def download(self, array: np.ndarray, address: int) -> None:
        """The array is contiguous. This waits for the stream."""
        if array.nbytes:
            target = buffers.address(array)
            self._call("cuMemcpyDtoHAsync", target, address, array.nbytes, self.stream)
        self.wait()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """The two ranges must not overlap."""
        if nbytes:
            self._call("cuMemcpyDtoDAsync", target, source, nbytes, self.stream)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes:
            self._call("cuMemsetD8Async", address, byte, nbytes, self.stream)

    def load(self, ptx: str) -> Any:
        return self._call("cuModuleLoadData", ptx.encode() + b"\0")

    def unload(self, module: Any) -> None:
        self._call("cuModuleUnload", module)

    def entry(self, module: Any, name: str) -> Any:
        return self._call("cuModuleGetFunction", module, name.encode())

    def launch(self, entry: Any, blocks: int, threads: int, parameters: Sequence[int]) -> None:
        """The driver takes a pointer to each 64-bit parameter, and copies them before returning."""
        values = np.array(parameters, np.int64)
        pointers = buffers.address(values) + 8 * np.arange(len(values), dtype=np.int64)
        grid = blocks, 1, 1, threads, 1, 1
        self._call("cuLaunchKernel", entry, *grid, 0, self.stream, buffers.address(pointers), 0)

    def capture(self, work: Callable[[], None]) -> Any:
        """A graph of the launches and device copies that `work` makes, none of which runs yet.

        None if another thread got in the way. `work` must not allocate, load or wait.
        """
        try:
            template = self._captured(work)
        except _CaptureSpoiledError:
            return None
        try:
            graph = self._call("cuGraphInstantiate", template, 0)
        finally:
            self._call("cuGraphDestroy", template)
        self._call("cuGraphUpload", graph, self.stream)  # or its first launch would be slower
        return graph

    def _captured(self, work: Callable[[], None]) -> Any:
        # In the default mode, no other thread could allocate meanwhile.
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self.stream, mode)
        try:
            work()
        except BaseException:
            status, partial = self._api.cuStreamEndCapture(self.stream)
            if status == 0:
                self._call("cuGraphDestroy", partial)
            raise
        return self._call("cuStreamEndCapture", self.stream)

    def replay(self, graph: Any) -> None:
        self._call("cuGraphLaunch", graph, self.stream)

    def destroy(self, graph: Any) -> None:
        self._call("cuGraphExecDestroy", graph)

    def time(self, work: Callable[[], None]) -> float:
        """The seconds that pass on the device while it does what `work` asks of it."""
        start, end = self._events
        self._call("cuEventRecord", start, self.stream)
        work()
        self._call("cuEventRecord", end, self.stream)
        self._call("cuEventSynchronize", end)
        return float(self._call("cuEventElapsedTime", start, end)) / 1e3
