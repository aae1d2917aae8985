"""Schemathesis against the OpenAPI document of a real server."""

import json
import subprocess
import sys

import pytest

from tests.support.service.harness import Server
from tests.support.service.samples import doubling, lines, npz, perceptron, record, rows

pytest.importorskip("schemathesis")

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)


@pytest.mark.slow
def test_no_request_gets_a_5xx_or_an_answer_that_is_not_documented(postgres_url, tmp_path):
    with Server(postgres_url) as server:  # the stricter of the two databases
        dag = doubling(4)
        server.http.post("/v1/records", content=lines(record(dag, 1, m=2)))
        model = server.http.post("/v1/models", content=perceptron().SerializeToString()).json()
        server.add_sample(model["id"], npz(x=rows(2)))
        job = server.submit(trials=1)
        server.http.post(f"/v1/jobs/{job}/cancel")  # or its events would never end
        known = {"/jobs/": ("id", job), "/models/": ("id", model["id"])}
        known["/workloads/"] = ("key", dag.workload_key)
        (tmp_path / "schemathesis.toml").write_text(
            "".join(
                f"[[operations]]\ninclude-path-regex = {json.dumps(path)}\n"
                f'parameters = {{ "path.{name}" = "{value}" }}\n'
                for path, (name, value) in known.items()
            )
        )
        options = f"--checks {CHECKS} --seed 1 --max-examples 25 --request-timeout 180"
        options += " --phases examples,coverage,fuzzing --suppress-health-check all"
        options += " --exclude-operation-id delete_model"  # the others need that model
        program = "from schemathesis.cli import schemathesis; schemathesis()"
        done = subprocess.run(
            [sys.executable, "-c", program, "run", f"{server.url}/openapi.json", *options.split()],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        print(done.stdout)
