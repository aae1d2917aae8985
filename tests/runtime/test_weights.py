"""A model holds its weights once, and they depend on no file."""

import gc
import os
import shutil
import sys
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import onnx
import psutil
import pytest
from numpy.testing import assert_allclose

import loopwright as lw
from tests.support.peer import model_of, values
from tests.system.test_forking import in_child

X = values((1, 512))
COLUMNS = 8192
WEIGHT_BYTES = X.nbytes * COLUMNS


class Saved:
    def __init__(self, folder, seed):
        weights = values((512, COLUMNS), seed=seed)
        self.onnx, self.lwx, self.expected = folder / "m.onnx", folder / "m.lwx", X @ weights
        onnx.save(model_of("y = MatMul(x, w)", "float[1, 512] x", w=weights), self.onnx)
        self.compile().save(self.lwx)

    def compile(self):
        return lw.compile(self.onnx, records=False, threads=1)

    def check(self, model):
        assert_allclose(model.run([X])[0], self.expected, atol=1e-3)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp("first"), 1)


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp("second"), 2)


@pytest.fixture(params=["cp", "truncate"])
def spoil(request, second):
    if request.param == "cp":
        return lambda path: shutil.copyfile(second.lwx, path)
    return lambda path: os.truncate(path, 0)


def test_a_loaded_model_outlives_its_file(first, spoil, tmp_path):
    model = lw.load(path := shutil.copy(first.lwx, tmp_path))
    spoil(path)
    first.check(model)
    assert model.to_bytes() == first.lwx.read_bytes()


def test_a_spoiled_cache_entry_changes_no_result(first, spoil, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path))
    models = [first.compile(), first.compile()]
    (entry,) = tmp_path.rglob("*.lwx")
    spoil(entry)
    for model in (*models, first.compile()):
        first.check(model)


def test_a_file_that_is_overwritten_while_it_is_read_is_refused(
    first, spoil, tmp_path, monkeypatch
):
    from loopwright.runtime import buffers

    path, empty = shutil.copy(first.lwx, tmp_path), buffers.empty
    monkeypatch.setattr(buffers, "empty", lambda *arguments: (spoil(path), empty(*arguments))[1])
    with pytest.raises(lw.InputError, match="is damaged"):
        lw.load(path)


def test_an_executable_loads_from_a_pipe(first, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(first.lwx.read_bytes(),), daemon=True).start()
    first.check(lw.load(pipe))


@contextmanager
def tracing_without_collections():
    gc.disable()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("source", ["file", "buffer", "cache"])
def test_weights_are_held_once_and_go_with_their_model(first, source):
    data = bytearray(first.lwx.read_bytes())
    make = {"file": lambda: lw.load(first.lwx), "buffer": lambda: lw.load(data)}
    first.compile()
    with tracing_without_collections():
        model = make.get(source, first.compile)()
        assert WEIGHT_BYTES < tracemalloc.get_traced_memory()[1] < 1.25 * WEIGHT_BYTES
        if sys.platform == "linux":
            assert not [m.path for m in psutil.Process().memory_maps() if ".lwx" in m.path]
        first.check(model)
        del model
        assert tracemalloc.get_traced_memory()[0] < 0.25 * WEIGHT_BYTES


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_worker_shares_the_weights(first):
    model = lw.load(first.lwx, threads=2)
    first.check(model)
    weights = max(model.program.constants, key=lambda array: array.nbytes)

    def check():
        first.check(model)
        page = os.sysconf("SC_PAGE_SIZE")
        with open("/proc/self/pagemap", "rb") as file:  # noqa: PTH123
            file.seek(weights.ctypes.data // page * 8)
            pages = np.frombuffer(file.read(weights.nbytes // page * 8), np.uint64)
        # A page that the kernel is moving at this moment shows as swapped, in bit 62.
        mapped, exclusive = pages >> 62, (pages >> 56) & 1
        assert mapped.all() and exclusive.mean() < 0.25

    assert in_child(check) == 0
