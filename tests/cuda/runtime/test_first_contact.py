"""Set-ups that real machines have, and that only the mock can be made to show."""

import pickle

import pytest
from numpy.testing import assert_allclose

import loopwright as lw
from loopwright import graph as g
from loopwright.errors import InternalError
from loopwright.records import open_records
from tests.support.gpu.samples import matmul, on_gpu
from tests.support.graph.running import floats

X = floats(9)


def doubling(*targets):
    return on_gpu(lambda x: x * 2, g.TensorType(("n",)), target=list(targets))


def refuse(mock, monkeypatch, function, code):
    from tests.support.gpu.mock_driver import require

    monkeypatch.setattr(mock, function, lambda *_: require(False, code))


def test_tuning_in_exclusive_process_mode_outlives_the_watchdog(mock, monkeypatch, tmp_path):
    from tests.support.gpu.mock_driver import EXCLUSIVE_FILE, FAULT_FILE

    (fault := tmp_path / "fault").write_text("LAUNCH_TIMEOUT")
    monkeypatch.setenv(FAULT_FILE, str(fault))
    monkeypatch.setenv(EXCLUSIVE_FILE, str(tmp_path / "exclusive"))
    result = lw.tune(matmul(), dims={"n": 8}, target="cuda", trials=4)
    assert ["watchdog" in failure for failure in result.failures] == [True]
    assert result.schedule is not None and not mock.calls["cuDevicePrimaryCtxRetain"]
    with open_records() as store:
        assert [record.status for record in store.find()].count("failed") == 1


@pytest.mark.parametrize(
    "code", ["UNSUPPORTED_PTX_VERSION", "INVALID_PTX", "JIT_COMPILATION_DISABLED", "OUT_OF_MEMORY"]
)
def test_the_cpu_runs_a_file_whose_ptx_does_not_load(mock, monkeypatch, caplog, code):
    both, alone = doubling("cuda:sm_90", "cpu").to_bytes(), doubling("cuda:sm_90").to_bytes()
    refuse(mock, monkeypatch, "cuModuleLoadData", code)
    model = lw.load(both)
    assert model.target.name.startswith("cpu") and code in caplog.text
    assert_allclose(model.run([X])[0], X * 2)
    assert model.to_bytes() == both
    assert doubling("cuda:sm_90", "cpu").target == model.target
    assert pickle.loads(pickle.dumps(model)).target == model.target
    with pytest.raises((lw.LoopwrightError, InternalError), match=code):
        lw.load(alone)


def test_older_ptx_runs_where_the_latest_does_not_load(mock):
    data = doubling("cuda:sm_80", "cuda:sm_90", "cpu").to_bytes()
    mock.ptx_version = 7, 4
    model = lw.load(data)
    assert model.target.name == "cuda:sm_80"
    assert_allclose(model.run([X])[0], X * 2)


def test_the_cpu_runs_while_another_process_has_the_gpu(mock, monkeypatch):
    refuse(mock, monkeypatch, "cuDevicePrimaryCtxRetain", "DEVICE_UNAVAILABLE")
    model = pickle.loads(pickle.dumps(doubling("cuda:sm_90", "cpu")))
    assert model.target.name.startswith("cpu")
    assert_allclose(model.run([X])[0], X * 2)
