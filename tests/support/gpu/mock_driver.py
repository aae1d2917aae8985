"""NVIDIA's driver, mocked behind the functions of cuda-bindings, with the emulator as its GPU.

It is as strict as the documentation allows the real one to be. Device addresses mean nothing on the
host, new memory is poison, nothing on the stream happens until it is waited for, and a fault spoils
the context for good. The PTX carries its loop IR in a comment, so it reaches any process or file.
"""

import base64
import bisect
import ctypes
import fcntl
import itertools
import os
import pickle
import re
import threading
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from cuda.bindings import driver as api

from loopwright.cuda.lowering import abi, ptx
from loopwright.errors import InternalError
from tests.support.gpu.emulator import Emulator

# Names a file. The launch that finds it removes it, and faults with the error that it names.
FAULT_FILE = "LOOPWRIGHT_TEST_FAULT"
# Names a file that a context keeps locked, as in the GPU's exclusive-process mode.
EXCLUSIVE_FILE = "LOOPWRIGHT_TEST_EXCLUSIVE"

_MARK = "\n// loop IR: "
_NOT_IN_CAPTURE = re.compile("Synchronize|MemAlloc|MemFree|HtoD|DtoH|Module|Graph|Event")
_WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush", "cuCtxPop")
_REAL = {name: getattr(api, name) for name in dir(api) if name.startswith("cu")}


class Refused(Exception):
    pass


def require(condition, code="INVALID_VALUE"):
    if not condition:
        raise Refused(code)


@cache
def _has_real_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def _host(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class MockDriver:
    def __init__(self):
        self.calls, self.capability, self.capacity = Counter(), (9, 0), 1 << 30
        self.memory, self.objects = {}, {}
        self._starts, self._end = [], 0x7000_0000_0000_0000
        self._queue, self._capture, self._clock, self._fault = [], None, 0.0, None
        self._handles, self._thread = itertools.count(0x1000), threading.local()
        self.ptx_version = 8, 7  # of the oldest driver that the extra accepts, CUDA 12.8's
        self._bound, self._process, self._capturing, self._spoiled = set(), None, None, False

    def call(self, name, *arguments):
        self._check_binding(name, arguments)
        return self.answer(name, *arguments)

    def answer(self, name, *arguments):
        self.calls[name] += 1
        try:
            self._check_state(name)
            result = getattr(self, name)(*arguments)
        except Refused as refusal:
            return getattr(api.CUresult, f"CUDA_ERROR_{refusal}"), None
        return api.CUresult.CUDA_SUCCESS, *([] if result is None else [result])

    def _check_state(self, name):
        if name == "cuInit":
            self._process = self._process or os.getpid()
        require(self._process == os.getpid(), "NOT_INITIALIZED")
        if not name.startswith(_WITHOUT_CONTEXT):
            require(getattr(self._thread, "depth", 0), "INVALID_CONTEXT")
            require(not self._fault, self._fault)
        if self._capture is not None and _NOT_IN_CAPTURE.search(name):
            self._spoiled = True
            raise Refused("STREAM_CAPTURE_UNSUPPORTED")

    def _check_binding(self, name, arguments):
        """The real function converts its arguments first, and only then misses the library."""
        if name not in self._bound and not _has_real_driver():
            self._bound.add(name)
            try:
                _REAL[name](*arguments)
            except RuntimeError:
                return

    def view(self, address, nbytes=None):
        """From an address to the end of its allocation, or `nbytes` of that."""
        place = bisect.bisect(self._starts, address) - 1
        require(place >= 0 and self._starts[place] in self.memory)
        rest = self.memory[self._starts[place]][address - self._starts[place] :]
        require(len(rest) >= (nbytes or 0))
        return rest[:nbytes]

    def _new(self, kind, value):
        self.objects[number := next(self._handles)] = value
        return kind(number)

    def _get(self, handle):
        require(int(handle) in self.objects, "INVALID_HANDLE")
        return self.objects[int(handle)]

    def _drop(self, handle):
        self._get(handle)
        del self.objects[int(handle)]

    def _enqueue(self, stream, work):
        require(self._get(stream) == "stream", "INVALID_HANDLE")
        require(not self._spoiled, "STREAM_CAPTURE_INVALIDATED")
        (self._queue if self._capture is None else self._capture).append(work)

    def _drain(self, *_):
        queue, self._queue = self._queue, []
        try:
            for work in queue:
                work()
        except (InternalError, Refused) as fault:
            self._fault = "LAUNCH_TIMEOUT" if str(fault) == "LAUNCH_TIMEOUT" else "ILLEGAL_ADDRESS"
            print(f"the mock GPU faulted: {fault!r}")
            raise Refused(self._fault) from fault

    cuStreamSynchronize = cuCtxSynchronize = cuEventSynchronize = _drain
    cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _drop

    def cuInit(self, flags):
        require(flags == 0)
        require(self.capability, "NO_DEVICE")

    def cuDeviceGet(self, ordinal):
        return api.CUdevice(ordinal)

    def cuDeviceGetAttribute(self, attribute, device):
        name = api.CUdevice_attribute(attribute).name
        return self.capability[("MAJOR", "MINOR").index(name[-5:])]

    def cuDevicePrimaryCtxRetain(self, device):
        if path := os.environ.get(EXCLUSIVE_FILE):
            try:
                fcntl.lockf(os.open(path, os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise Refused("DEVICE_UNAVAILABLE") from None
        return self._new(api.CUcontext, "context")

    def cuCtxPushCurrent(self, context):
        require(self._get(context) == "context", "INVALID_CONTEXT")
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def cuCtxPopCurrent(self):
        require(self._thread.depth, "INVALID_CONTEXT")
        self._thread.depth -= 1

    def cuStreamCreate(self, flags):
        return self._new(api.CUstream, "stream")

    def cuMemAlloc(self, nbytes):
        require(nbytes > 0)
        require(nbytes + sum(map(len, self.memory.values())) <= self.capacity, "OUT_OF_MEMORY")
        self._starts.append(address := self._end)
        self._end += (nbytes // 256 + 2) * 256
        self.memory[address] = np.full(nbytes, 0xFF, np.uint8)
        return api.CUdeviceptr(address)

    def cuMemFree(self, address):
        require(self.memory.pop(address, None) is not None)

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._enqueue(stream, lambda: np.copyto(self.view(target, nbytes), _host(source, nbytes)))

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._enqueue(stream, lambda: np.copyto(_host(target, nbytes), self.view(source, nbytes)))

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        require(abs(target - source) >= nbytes)
        self._enqueue(stream, lambda: np.copyto(*(self.view(a, nbytes) for a in (target, source))))

    def cuMemsetD8Async(self, target, byte, nbytes, stream):
        self._enqueue(stream, lambda: self.view(target, nbytes).fill(byte))

    def cuModuleLoadData(self, image):
        require(image.endswith(b"\0"), "INVALID_PTX")
        text, _, loop_ir = image[:-1].decode().rpartition(_MARK)
        header = re.search(r"\.version (\d+)\.(\d)\s+\.target sm_(\d+)(\d)\s", text)
        numbers = tuple(map(int, header.groups()))
        require(numbers[:2] <= self.ptx_version, "UNSUPPORTED_PTX_VERSION")
        require(numbers[2:] <= self.capability, "INVALID_PTX")
        for entry in text.split(".entry")[1:]:  # more takes dynamic shared memory, and asking
            declared = re.findall(r"\.shared \.align \d+ \.b8 \S+\[(\d+)\]", entry)
            require(sum(map(int, declared)) <= 48 * 1024, "INVALID_PTX")
        main, function = pickle.loads(base64.b64decode(loop_ir))
        return self._new(api.CUmodule, (text, Emulator(main, function.symbol), function))

    def cuModuleGetFunction(self, module, name):
        require(f".entry {name.decode()}(" in self._get(module)[0], "NOT_FOUND")
        return self._new(api.CUfunction, (module, name.decode()))

    def cuLaunchKernel(self, handle, blocks, y, z, threads, v, w, shared, stream, pointers, extra):
        module, entry = self._get(handle)
        text, _, function = self._get(module)
        (expected,) = {launch.threads for launch in function.launches if launch.entry == entry}
        require((threads, y, z, v, w, shared, extra) == (expected, 1, 1, 1, 1, 0, 0))
        head = text.partition(f".entry {entry}(")[2].partition("{")[0]  # what the driver goes by
        most = re.search(r"\.maxntid (\d+)", head)
        require(0 < blocks < 2**31 and threads <= (int(most[1]) if most else 1024))
        require(head.count(".param") == head.count(".param .u64"))
        slots = (ctypes.c_int64 * head.count(".param")).from_address(pointers)
        values = [ctypes.c_int64.from_address(slot).value for slot in slots]
        self._enqueue(stream, partial(self._run, module, entry, blocks, values))

    def _run(self, module, entry, blocks, values):
        if (fault := os.environ.get(FAULT_FILE)) and Path(fault).exists():
            code = Path(fault).read_text()
            Path(fault).unlink()
            raise Refused(code or "ILLEGAL_ADDRESS")
        emulator = self._get(module)[1]
        count = len(emulator.buffers)
        addresses, sizes = values[:count] + values[-2:], values[count:-2]
        require(all(address % abi.ALIGNMENT == 0 for address in addresses))
        *arrays, workspace, status = [self.view(a) if a else None for a in addresses]
        workspace = np.empty(0, np.uint8) if workspace is None else workspace
        emulator.launch(entry, blocks, arrays, sizes, workspace, status.view(np.int64))
        self._clock += 0.2 + 1e-4 * blocks  # milliseconds, made up

    def cuEventCreate(self, flags):
        return self._new(api.CUevent, [None])

    def cuEventRecord(self, event, stream):
        (moment := self._get(event))[0] = None
        self._enqueue(stream, lambda: moment.__setitem__(0, self._clock))

    def cuEventElapsedTime(self, start, end):
        (first,), (last,) = self._get(start), self._get(end)
        require(None not in (first, last), "NOT_READY")
        return last - first

    def cuStreamBeginCapture(self, stream, mode):
        require(self._capture is None, "ILLEGAL_STATE")
        self._capture, self._capturing = [], threading.get_ident()

    def cuStreamEndCapture(self, stream):
        require(self._capture is not None, "ILLEGAL_STATE")
        require(self._capturing == threading.get_ident(), "STREAM_CAPTURE_WRONG_THREAD")
        work, spoiled, self._capture, self._spoiled = self._capture, self._spoiled, None, False
        require(not spoiled, "STREAM_CAPTURE_INVALIDATED")
        return self._new(api.CUgraph, work)

    def cuGraphInstantiate(self, graph, flags):
        return self._new(api.CUgraphExec, list(self._get(graph)))

    def cuGraphUpload(self, graph, stream):
        self._get(graph)

    def cuGraphLaunch(self, graph, stream):
        for work in self._get(graph):
            self._enqueue(stream, work)


def carry_loop_ir(patch):
    """`patch` is `setattr`, or a MonkeyPatch's."""
    compile_gpu = ptx.compile_gpu

    def with_loop_ir(main, target, symbol="kernel"):
        function = compile_gpu(main, target, symbol)
        carried = base64.b64encode(pickle.dumps((main, replace(function, ptx="")))).decode()
        return replace(function, ptx=function.ptx + _MARK + carried)

    patch(ptx, "compile_gpu", with_loop_ir)


def install(patch):
    mock = MockDriver()
    carry_loop_ir(patch)
    for name in dir(MockDriver):
        if name.startswith("cu"):
            patch(api, name, partial(mock.call, name))
    return mock
