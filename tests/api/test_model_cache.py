"""Compiling an ONNX file again takes it from the cache, unless anything that matters changed."""

import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import loopwright as lw
from loopwright.api import compiling, model_cache
from loopwright.graph.ops import custom
from loopwright.records import Record, open_records
from loopwright.records.stamps import stamp_of
from loopwright.target import host_target
from loopwright.vm.compiler import compile_pool, object_cache
from loopwright.vm.compiler.kernel_code import Job
from loopwright.vm.executable.c_export import export_c
from tests.support import networks
from tests.support.peer import model_of, values

X = values((3, 8))


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An entry for each compile that the cache did not answer."""
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path / "cache"))
    made, original = [], compiling.prepare
    monkeypatch.setattr(compiling, "prepare", lambda *a, **k: made.append(1) or original(*a, **k))
    return made


def write(path, seed=0, **options):
    weights = values((8, 48), seed=seed)
    model = model_of("h = MatMul(x, w) y = Relu(h)", "float[n, 8] x", w=weights)
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path, location=path.with_suffix(".data").name, **options)
    return np.maximum(X @ weights, 0)


def check(path, expected, **options):
    model = lw.compile(path, **{"records": False, "threads": 1} | options)
    assert_allclose(model.run([X])[0], expected, atol=1e-5)
    return model


def test_the_second_model_is_the_first_and_needs_neither_file(compiles, tmp_path):
    expected = write(path := tmp_path / "m.onnx")
    first, second = check(path, expected), check(path, expected)
    assert len(compiles) == 1
    assert first.to_bytes() == second.to_bytes()
    exports = [export_c(model, tmp_path / "m")[0].read_bytes() for model in (first, second)]
    assert exports[0] == exports[1]
    for file in (tmp_path / "cache" / "models").iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert_allclose(second.run([X])[0], expected, atol=1e-5)


def test_a_process_whose_source_was_replaced_uses_no_cache(compiles, tmp_path, monkeypatch):
    """It would file what the old compiler makes under the digest of the new one."""
    monkeypatch.setattr(object_cache, "_IMPORTED", 0.0)
    monkeypatch.setattr(object_cache, "_was_replaced", object_cache._was_replaced.__wrapped__)
    check(path := tmp_path / "m.onnx", write(path))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_are_seen(compiles, tmp_path, external):
    path = tmp_path / "m.onnx"
    for seed in (0, 0, 1, 1):
        check(path, write(path, seed, save_as_external_data=external))
    assert len(compiles) == 2
    assert len(list((tmp_path / "cache").rglob("*.lwx"))) == 1


def test_external_data_that_has_left_the_folder_is_still_refused(compiles, tmp_path):
    (tmp_path / "home").mkdir()
    path = tmp_path / "home" / "m.onnx"
    check(path, write(path, save_as_external_data=True))
    path.with_suffix(".data").symlink_to(path.with_suffix(".data").rename(tmp_path / "away"))
    with pytest.raises(lw.InputError, match="outside the model's folder"):
        lw.compile(path, records=False, threads=1)


def test_new_records_and_options_are_seen(compiles, tmp_path):
    expected = write(path := tmp_path / "m.onnx")
    (kernel,) = check(path, expected, records=None).kernels
    with pytest.raises(lw.InputError, match="no record"):
        check(path, expected, records=None, require="tuned")
    with pytest.raises(lw.InputError, match="there are no records"):
        check(path, expected, records=tmp_path / "none.db")
    dag = lw.ComputeDAG.from_json(kernel.notes["dag"])
    slot = {"target": host_target().name, "threads": 1, "dims": {dag.dims[0].name: 3}}
    with open_records() as store:
        store.add([Record.of(lw.Schedule(dag), **slot, latency_seconds=1e-3, status="checked")])
    assert check(path, expected, records=None).kernels[0].source == "tuned"
    assert len(check(path, expected, records=None, opt_level=0).kernels) == 2
    with pytest.raises(lw.ResourceError):
        check(path, expected, records=None, memory_limit=8)


def test_bytes_are_found_by_their_content(compiles, tmp_path):
    for seed in (0, 1, 0, 1):
        expected = write(path := tmp_path / "m.onnx", seed)
        model = check(path.read_bytes(), expected)
    assert len(compiles) == 2
    assert export_c(model, tmp_path / "m")[0].stat().st_size


def test_a_default_can_be_fed_to_cached_bytes(compiles):
    data = model_of("y = Mul(x, w)", "float[2] x, float[2] w", w=[2.0, 2.0]).SerializeToString()
    lw.compile(data, records=False)
    model, x = lw.compile(data, records=False), np.float32([1, 2])
    assert len(compiles) == 1
    assert model.run({"x": x, "w": x})[0].tolist() == [1, 4]


def test_records_are_opened_only_after_they_were_written_to(compiles, tmp_path, monkeypatch):
    expected = write(path := tmp_path / "m.onnx")
    (kernel,) = check(path, expected, records=None).kernels
    opened = []
    monkeypatch.setattr(model_cache, "open_records", lambda r: opened.append(r) or open_records(r))
    dag = lw.ComputeDAG.from_json(kernel.notes["dag"])
    slot = {"target": host_target().name, "threads": 1, "dims": {dag.dims[0].name: 3}}
    record = Record.of(lw.Schedule(dag), **slot, latency_seconds=1e-3, status="checked")
    with open_records() as store:
        while stamp_of(None) is None:  # until the file is old enough for its time to be trusted
            time.sleep(0.02)
        check(path, expected, records=None)
        opened.clear()
        assert check(path, expected, records=None).kernels[0].source == "default"
        assert not opened
        store.add([record])  # it stays in SQLite's log while the store is open
        assert check(path, expected, records=None).kernels[0].source == "tuned"
    with open_records() as store:
        store.delete(origin="local")
    assert check(path, expected, records=None).kernels[0].source == "default"


def test_a_hit_imports_no_compiler(compiles, tmp_path):
    check(path := tmp_path / "m.onnx", write(path))
    program = (
        "import sys, loopwright as lw; lw.compile(sys.argv[1], records=False, threads=1); "
        "print({'onnx', 'loopwright.graph', 'loopwright.api.compiling'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "set()\n"


def test_the_cache_keeps_to_its_size(compiles, tmp_path, monkeypatch):
    check(path := tmp_path / "m.onnx", write(path))
    limit = 2.5 * next((tmp_path / "cache").rglob("*.lwx")).stat().st_size
    monkeypatch.setattr(model_cache, "MAX_BYTES", limit)
    for seed in range(1, 5):
        expected = write(path, seed)
        check(path.read_bytes(), expected)
    assert sum(file.stat().st_size for file in (tmp_path / "cache/models").iterdir()) <= limit
    check(path.read_bytes(), expected)
    assert len(compiles) == 5


def test_a_users_operator_is_seen(compiles, tmp_path):
    expected = write(path := tmp_path / "m.onnx")
    check(path, expected)
    lw.register_op(lambda x: lw.compute(x.shape, lambda *i: lw.maximum(x[i], 1.0)), name="relu")
    try:
        check(path, np.maximum(expected, 1))
    finally:
        custom.unregister("relu")


@pytest.mark.parametrize("pattern", ["*.lwx", "*.lwobj"])
def test_a_damaged_entry_is_compiled_again(compiles, tmp_path, pattern):
    expected = write(path := tmp_path / "m.onnx")
    check(path, expected)
    (file,) = (tmp_path / "cache" / "models").glob(pattern)
    file.write_bytes(file.read_bytes()[:-9] + b"123456789")
    check(path, expected)
    check(path, expected)
    assert len(compiles) == 2


@pytest.mark.slow
def test_helper_processes_build_the_same_bytes(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    monkeypatch.setenv("LOOPWRIGHT_THREADS", "1")
    model = networks.decoder(layers=1)
    alone = lw.compile(model, records=False, threads=2).to_bytes()

    def only_watch(self, build):
        """The main thread leaves every job to the helper."""
        if build is not Job.build:
            return work(self, lambda job: helped.append(job) or build(job))
        deadline = time.monotonic() + 120
        while self._waiting and time.monotonic() < deadline:
            time.sleep(0.05)
        return None

    helped, work = [], compile_pool._Pool.work
    monkeypatch.setenv("LOOPWRIGHT_THREADS", "2")
    monkeypatch.setattr(compile_pool._Pool, "work", only_watch)
    compiled = lw.compile(model, records=False, threads=2)
    assert len(helped) == len(compiled.kernels)
    assert compiled.to_bytes() == alone
