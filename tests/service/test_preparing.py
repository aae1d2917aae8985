"""Running a model on its samples happens in a worker, and ends in a failed job at worst."""

import numpy as np
import onnx.parser
import pytest

from tests.support.peer import model_of, values
from tests.support.service.harness import SCRIPTED, Server, Worker
from tests.support.service.samples import npz

pytestmark = pytest.mark.slow

LOOP = """<ir_version: 9, opset_import: ["" : 20]>
g (int64 n, float[4] x) => (float[4] y) {
    y = Loop(n, , x) <body = b (int64 i, bool c, float[4] h) => (bool d, float[4] k) {
        d = Identity(c)
        k = Sin(h)
    }>
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("preparing") / "records.db") as running:
        yield running


def job_for(server, proto, **sample):
    model = server.upload(proto)["id"]
    server.add_sample(model, npz(**sample))
    return server.submit(model=model, trials=1)


def test_a_run_that_takes_too_long_fails_its_job(server):
    job = job_for(server, onnx.parser.parse_model(LOOP), n=np.int64(2**60), x=values((4,)))
    with Worker(server.records, SCRIPTED, LOOPWRIGHT_MAX_SAMPLE_SECONDS="2"):
        assert "LOOPWRIGHT_MAX_SAMPLE_SECONDS" in server.finished(job)["error"]


def test_bad_samples_fail_their_jobs_and_the_worker_goes_on(server):
    filling = model_of("z = ConstantOfShape(size)  y = Sin(z)", "int64[1] size")
    looking_up = model_of("y = Gather(w, i)", "int64[n] i", w=values((4, 4)))
    counting = model_of("z = NonZero(x)  f = Cast<to=1>(z)  y = Sin(f)", "float[n] x")
    large = job_for(server, filling, size=np.array([2**30]))
    stray = job_for(server, looking_up, i=np.array([90210]))
    gone = job_for(server, model_of("y = Sin(x)", "float[n] x"), x=values((3,)))
    server.http.delete(f"/v1/models/{server.job(gone)['model']}/samples")
    good = job_for(server, counting, x=np.array([0, 1, 1, 0, 1], "float32"))
    with Worker(server.records, SCRIPTED, LOOPWRIGHT_MAX_MEMORY_BYTES=str(3 << 30)):
        for job, cause in [(large, "memory"), (stray, "index"), (gone, "deleted")]:
            assert cause in server.finished(job)["error"]
        assert "90210" not in server.finished(stray)["error"]  # any token can read it
        job = server.finished(good)
    assert job["state"] == "succeeded"
    assert [3] in [[*t["dims"].values()] for kernel in job["kernels"] for t in kernel["timings"]]
