import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright.cuda.runtime.arrays import _tensor_in
from loopwright.cuda.runtime.device import the_device
from tests.support.gpu.samples import Foreign, matmul
from tests.support.graph.running import floats

pytestmark = pytest.mark.usefixtures("gpu")
A, B = floats(5, 24), floats(24, 20)


def build(dag, **options):
    return lw.build(dag, target="cuda", records=False, **options)


@pytest.mark.parametrize("constant", [False, True])
def test_a_kernel_takes_every_size(constant):
    kernel = build(matmul(constant), constants={"B": B} if constant else None)
    assert ".entry" in kernel.text("asm") and "nvptx" in kernel.text("llvm")
    for rows in (0, 1, 37, 130):
        a = floats(rows, 24)
        assert_allclose(kernel(a, *[B] * (not constant)), a @ B, atol=1e-4)


@pytest.mark.parametrize(("offset", "copies"), [(0, 0), (4, 1)])
def test_tensors_on_the_gpu_are_copied_only_to_align_them(calls, offset, copies):
    kernel, a, b = build(matmul()), Foreign(A, offset), Foreign(B)
    calls.clear()
    result = kernel(a, b)
    assert sum(count for name, count in calls.items() if "Memcpy" in name) == copies
    tensor = _tensor_in(capsule := result.__dlpack__(stream=1))
    assert (tensor.data, tensor.device_type, tensor.shape[:2]) == (
        result.pointer.address,
        2,
        [5, 20],
    )
    assert_allclose(result.numpy(), A @ B, atol=1e-4)
    assert_array_equal(np.from_dlpack(result, device="cpu"), result.numpy())
    del capsule


def test_lent_memory_is_reused_only_after_the_borrower_and_its_streams_are_done(calls):
    kernel, a, b = build(matmul()), Foreign(A), Foreign(B)
    result = kernel(a, b)
    address, capsule = result.pointer.address, result.__dlpack__()
    del result
    gc.collect()
    assert kernel(a, b).pointer.address != address
    calls.clear()
    del capsule
    assert kernel(a, b).pointer.address == address
    assert calls["cuCtxSynchronize"] == 1


def test_a_tensor_is_read_only_after_the_work_that_makes_it():
    """The producer orders that work before whatever follows on the stream that it is told of."""
    unready, driver = Foreign(np.zeros_like(A)), the_device().driver

    def export(stream):
        assert type(stream) is int and stream == int(driver.stream) > 2  # 1 and 2 are defaults
        driver.upload(unready._array.pointer.address, A)
        return unready._array.__dlpack__()

    unready.__dlpack__ = export
    assert_allclose(build(matmul())(unready, B), A @ B, atol=1e-4)


def test_unfit_tensors_are_refused_by_name():
    kernel, elsewhere, strided = build(matmul()), Foreign(A), Foreign(A)
    elsewhere.__dlpack_device__ = lambda: (2, 1)
    capsule = np.asfortranarray(A).__dlpack__()
    strided.__dlpack__ = lambda stream: capsule
    for value, cause in (
        (Foreign(A.astype(np.float64)), "must be float32, but it is float64"),
        (Foreign(B), "24"),
        (elsewhere, "is on cuda:1"),
        (strided, "not contiguous"),
    ):
        with pytest.raises(lw.InputError, match=cause):
            kernel(value, B)


@pytest.mark.gpu  # PyTorch cannot use the mock driver
def test_pytorch_shares_memory_both_ways(gpu):
    torch = pytest.importorskip("torch")
    result = build(matmul())(torch.from_numpy(A).cuda() * 2, torch.from_numpy(B).cuda())
    shared = torch.from_dlpack(result)
    assert shared.data_ptr() == result.pointer.address
    assert_allclose(shared.cpu().numpy(), 2 * A @ B, atol=1e-4)


def test_threads_take_turns():
    kernel, inputs = build(matmul()), [floats(rows, 24) for rows in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for a, result in zip(inputs, pool.map(lambda a: kernel(a, B), inputs), strict=True):
            assert_allclose(result, a @ B, atol=1e-4)


def test_the_pool_gives_way_before_memory_runs_out(mock):
    mock.capacity = 1 << 20
    with (device := the_device()).locked():
        device.allocate(600_000)
        kept = device.allocate(700_000)
        with pytest.raises(lw.ResourceError, match="no room for 600000"):
            device.allocate(600_000)
        assert kept.nbytes >= 700_000


def test_code_for_a_later_gpu_is_refused(mock):
    mock.capability = 8, 6
    with pytest.raises(lw.UnsupportedError, match=r"later GPU.*sm_86"):
        lw.build(matmul(), target="cuda:sm_90", records=False)(A, B)


def test_a_driver_that_is_too_old_is_named(mock):
    mock.ptx_version = 7, 4
    with pytest.raises(lw.UnsupportedError, match="driver is too old"):
        lw.build(matmul(), target="cuda:sm_90", records=False)(A, B)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_its_parent_goes_on():
    kernel = build(matmul())
    kernel(A, B)
    if not (child := os.fork()):
        try:
            kernel(A, B)
        except lw.UnsupportedError as error:
            os._exit("spawn the process" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_allclose(kernel(A, B), A @ B, atol=1e-4)


WITHOUT_A_GPU = """
import sys
if sys.argv[2] == "extra":
    sys.modules["cuda"] = None
import numpy as np, pytest, loopwright as lw
from loopwright import service
from tests.support.gpu.samples import matmul, on_gpu
from tests.support.graph.running import floats

x, dag = floats(3, 24), matmul()
kernel = lw.build(dag, target="cuda:sm_90", records=False)
model = on_gpu(lambda x: x * 2, lw.graph.TensorType(("n", 24)))
model.save(sys.argv[1])
for attempt in (
    lambda: kernel(x, floats(24, 20)),
    lambda: model.run([x]),
    lambda: lw.load(sys.argv[1]),
    lambda: lw.tune(dag, target="cuda", trials=1),
    lambda: service.work(target="cuda"),
    lambda: lw.measure(dag, kernel.schedule, target="cuda"),
):
    with pytest.raises(lw.UnsupportedError, match="needs an NVIDIA GPU.*" + sys.argv[2]):
        attempt()
both = on_gpu(lambda x: x * 2, lw.graph.TensorType(("n", 24)), target=["cuda", "cpu"])
np.testing.assert_array_equal(lw.load(both.to_bytes()).run([x])[0], x * 2)
"""


@pytest.mark.parametrize("missing", ["driver", "extra"])
def test_building_needs_no_gpu_and_running_says_what_is_missing(missing, tmp_path, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_GPU, tmp_path / "model.lwx", missing],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
