"""The real cuda-bindings, over a libcuda.so.1 that hands each call on to the mock.

Elsewhere the mock stands in for the bindings. This shows that they turn our arguments into what
cuda.h declares, and give back what we expect.
"""

import ctypes
import gc
import inspect
import re
import shutil
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

from loopwright import graph as g
from loopwright.cuda.runtime import driver
from tests.support.gpu.samples import Foreign, on_gpu
from tests.support.graph.running import floats

SHIM = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = find(name);
    if (status) *status = !*found;
    return 0;
}
"""
# A letter for each parameter in cuda.h; a capital is a pointer to a result.
TYPES = {
    "w": ctypes.c_uint64,  # a handle, an address or a size
    "i": ctypes.c_int,
    "b": ctypes.c_uint8,
    "s": ctypes.c_char_p,
    "W": ctypes.POINTER(ctypes.c_uint64),
    "I": ctypes.POINTER(ctypes.c_int),
    "F": ctypes.POINTER(ctypes.c_float),
}
PROTOTYPES = dict(
    pair.split(":")
    for pair in """
    cuInit:i cuDeviceGet:Ii cuDeviceGetAttribute:Iii cuDevicePrimaryCtxRetain:Wi
    cuCtxPushCurrent:w cuCtxPopCurrent:W cuCtxSynchronize: cuStreamCreate:Wi cuStreamSynchronize:w
    cuMemAlloc:Ww cuMemFree:w cuMemsetD8Async:wbww
    cuMemcpyHtoDAsync:wwww cuMemcpyDtoHAsync:wwww cuMemcpyDtoDAsync:wwww
    cuModuleLoadData:Ws cuModuleGetFunction:Wws cuModuleUnload:w cuLaunchKernel:wiiiiiiiwww
    cuStreamBeginCapture:wi cuStreamEndCapture:wW cuGraphInstantiate:Www cuGraphDestroy:w
    cuGraphUpload:ww cuGraphLaunch:ww cuGraphExecDestroy:w
    cuEventCreate:Wi cuEventRecord:ww cuEventSynchronize:w cuEventElapsedTime:Fww
    """.split()  # noqa: SIM905
)


def entry_point(mock, name):
    letters = PROTOTYPES[name]

    def call(*arguments):
        given = [value for value, kind in zip(arguments, letters, strict=True) if kind.islower()]
        if name == "cuModuleLoadData":
            given[0] += b"\0"  # ctypes has stopped at it
        status, *results = mock.answer(name, *given)
        for value, kind in zip(arguments, letters, strict=True):
            if kind.isupper() and results and results[0] is not None:
                value[0] = results[0] if kind == "F" else int(results[0])
        return int(status)

    return ctypes.CFUNCTYPE(ctypes.c_int, *map(TYPES.get, letters))(call)


def use_everything(library):
    from tests.support.gpu.mock_driver import MockDriver, carry_loop_ir

    mock = MockDriver()
    entries = {name: entry_point(mock, name) for name in PROTOTYPES}
    entries["cuGraphInstantiateWithFlags"] = entries["cuGraphInstantiate"]
    addresses = {n.encode(): ctypes.cast(f, ctypes.c_void_p).value for n, f in entries.items()}
    find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(addresses.get)
    shim = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(shim, "find").value = ctypes.cast(find, ctypes.c_void_p).value
    carry_loop_ir(setattr)

    model, x = on_gpu(lambda x: x * 2, g.TensorType(("n",)), target="cuda:sm_90"), floats(9)
    for given in (x, x, x, x, Foreign(x, offset=4)):
        assert_allclose(model.run([given])[0], x * 2)
    assert model.profile([x])[0].seconds == pytest.approx(2e-4, rel=0.01)
    model.run([Foreign(x)])[0].__dlpack__()  # what was lent is waited for
    model.reset()
    del model
    gc.collect()
    Foreign(x)  # the next turn releases the module
    assert set(mock.calls) == set(PROTOTYPES), set(PROTOTYPES) - set(mock.calls)


def test_every_function_that_we_call_is_listed():
    assert set(re.findall(r"\bcu[A-Z]\w+", inspect.getsource(driver))) == set(PROTOTYPES)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc on Linux")
def test_the_bindings_make_the_calls_that_the_header_declares(tmp_path, pytestconfig):
    pytest.importorskip("cuda.bindings")
    library = tmp_path / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=SHIM, text=True, check=True)
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.runtime.test_bindings", library],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    use_everything(sys.argv[1])
