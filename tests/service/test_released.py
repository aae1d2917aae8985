"""Each release leaves a service's database, and what that release's API said about it.

The files never change. The database has a model, and a finished, a cancelled and a queued job.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.service.database import Database
from loopwright.service.rounds import Round, Rounds
from loopwright.service.settings import Limits
from tests.support.peer import session_of
from tests.support.service.harness import Server
from tests.support.service.samples import perceptron

RELEASED = sorted(Path(__file__).with_name("released").glob("*.db"))


def assert_holds(now, then):
    """Later versions may add fields."""
    if isinstance(then, dict):
        for name, value in then.items():
            assert_holds(now[name], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


@pytest.mark.parametrize("released", RELEASED, ids=lambda file: file.stem)
def test_it_opens_whole_and_its_work_goes_on(released, tmp_path):
    said, records = json.loads(released.with_suffix(".json").read_text()), tmp_path / "old.db"
    shutil.copy(released, records)
    with Server(records) as server:
        assert_holds(server.get("/v1/models")["items"], said["models"])
        assert_holds(server.get("/v1/workloads")["items"], said["workloads"])
        assert_holds([server.job(j["id"]) for j in server.get("/v1/jobs")["items"]], said["jobs"])

        (model,), (queued, _, finished) = said["models"], said["jobs"]
        found = server.get("/v1/workloads", search="tiny.onnx")["items"]
        assert {each["workload_key"] for each in found} == set(model["workload_keys"])
        profile = server.get(f"/v1/models/{model['id']}/profile")
        assert [run["speedup"] > 0 for run in profile["runs"]] == [True, True]
        assert server.get(f"/v1/models/{model['id']}/plans")["items"] == []
        assert server.http.post(f"/v1/jobs/{finished['id']}/continue").status_code == 202
        request = {"model": model["id"], "trials": 3, "target": "cpu:haswell"}
        again = server.http.post("/v1/jobs", json=request, headers={"Idempotency-Key": "once"})
        assert again.json()["id"] == queued["id"]
        executable = server.http.post(f"/v1/models/{model['id']}/compile").content

    (tmp_path / "tiny.lwx").write_bytes(executable)
    feeds = {"x": np.random.default_rng(0).standard_normal((3, 24), "float32")}
    (want,) = session_of(perceptron()).run(None, feeds)
    np.testing.assert_allclose(lw.load(tmp_path / "tiny.lwx").run(feeds)[0], want, atol=1e-5)
    with Database(records) as database:
        assert isinstance(Rounds(database, Limits()).begin(f"{queued['id']}-0", "w", 1), Round)
