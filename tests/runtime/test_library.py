"""LLVM ends the process on errors that it does not expect. Loading must lead it into none."""

import subprocess
import sys
from pathlib import Path

import pytest

from loopwright.runtime.library import Library
from loopwright.vm.executable import file as executable
from loopwright.vm.native import layout

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the executable is for Linux")

RELEASED = Path(__file__).parents[1] / "vm" / "released" / "0.1.0.lwx"
PRELUDE = """
import ctypes, mmap, os, resource, sys
import numpy as np, psutil, pytest, loopwright as lw
load = lw.load

def load_and_run():
    model = load(sys.argv[1], threads=1)
    x = np.ones((1, 8), np.float32)
    expected = np.tanh(x @ np.cos(np.arange(64)).reshape(8, 8))
    np.testing.assert_allclose(model.run({"steps": 1, "x": x})[0], expected, atol=1e-5)
    return model
"""


def run(script):
    command = [sys.executable, "-c", PRELUDE + script, RELEASED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_code_loads_where_free_pages_lie_gigabytes_apart():
    """Once the nearer gaps are filled, successive mappings of a page land 3 GiB from each other."""
    run("""
load_and_run()
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_long

def reserve(nbytes):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_long(nbytes), 0, flags, -1, ctypes.c_long(0))

gap, count = 3 << 30, 64
start = reserve(gap * count)
assert start > 0
while reserve(mmap.PAGESIZE) > start:
    pass
for number in range(count):
    libc.munmap(ctypes.c_long(start + number * gap), ctypes.c_long(mmap.PAGESIZE))
models = [load_and_run() for _ in range(5)]
""")


def test_a_limit_on_memory_is_an_error_wherever_it_strikes():
    run("""
outcomes = set()
for spare in [*range(0, 2 << 20, 256 << 10), *range(16 << 20, 24 << 20, 2 << 20), 1 << 30]:
    if not (child := os.fork()):
        limit = psutil.Process().memory_info().vms + spare
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            load(sys.argv[1])
        except (lw.ResourceError, MemoryError):
            os._exit(7)
        os._exit(0)
    outcomes.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
assert outcomes == {0, 7}, outcomes
""")


@pytest.mark.slow  # some systems allow a million
def test_a_limit_on_mappings_is_an_error():
    run("""
load_and_run()
pages, models = [], []
with pytest.raises((OSError, MemoryError)):
    while len(pages) < 1 << 21:
        pages.append(mmap.mmap(-1, 1))
del pages[-90:]
with pytest.raises(lw.ResourceError, match="max_map_count"):
    for _ in range(90):
        models.append(load_and_run())
assert models
models.clear()
load_and_run()
""")


def test_a_ban_on_executable_memory_is_named():
    run("""
PR_SET_MDWE = 65  # since Linux 6.3
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0:
    with pytest.raises(lw.UnsupportedError, match="may not make memory executable"):
        load_and_run()
else:
    load_and_run()
""")


def test_the_released_code_of_both_architectures_links():
    """Linking runs none of it, so one machine can check the relocations of the other."""
    variants = executable.read(RELEASED)
    assert {v.program.target.architecture for v in variants} == {"x86_64", "aarch64"}
    for variant in variants:
        kernels = dict.fromkeys(kernel.machine_code.code for kernel in variant.program.kernels)
        assert Library([*variant.host_code, *kernels], layout.ENTRY_POINTS)[layout.START]
