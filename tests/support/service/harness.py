"""Real servers and workers in processes of their own, on loopback."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[3]
SCRIPTED = "tests.support.service.scripted"  # a tuner that measures nothing
PATIENCE = 180  # seconds; only a failing test waits this long


class Process:
    def __init__(self, code, environment):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115  closed by `stop`
        self.process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        )
        self.pid = self.process.pid

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def terminate(self):
        """Ask it to shut down; returns its exit status."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            self.terminate()
        finally:
            self.kill()
            print(self.log(), end="", file=sys.stderr)  # pytest shows it if the test failed
            self._log.close()
            self.process.stdout.close()


class Server(Process):
    def __init__(self, records, workers=0, port=0, **environment):
        call = f"serve({str(records)!r}, port={port}, workers={workers})"
        super().__init__(f"from loopwright.service import serve; {call}", environment)
        self.records = records
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"the server did not start:\n{self.log()}")
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def __exit__(self, *exception):
        self.http.close()
        super().__exit__(*exception)

    def get(self, path, **params):
        response = self.http.get(path, params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def upload(self, model, **params):
        content = model if isinstance(model, bytes) else model.SerializeToString()
        response = self.http.post("/v1/models", content=content, params=params)
        assert response.status_code == 201, response.text
        return response.json()

    def add_sample(self, model, content):
        response = self.http.post(f"/v1/models/{model}/samples", content=content)
        assert response.status_code == 201, response.text
        return response.json()

    def submit(self, **request):
        if not request.keys() & {"workload", "dag", "model"}:
            request["workload"] = {"op": "matmul", "m": 16, "n": 16, "k": 16}
        response = self.http.post("/v1/jobs", json=request)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job):
        return self.get(f"/v1/jobs/{job}")

    def job_when(self, job, condition):
        return wait_for(lambda: (found := self.job(job)) and condition(found) and found)

    def finished(self, job):
        return self.job_when(job, lambda found: found["state"] not in ("queued", "running"))

    def await_workers(self, count):
        return wait_for(
            lambda: len(found := self.get("/v1/workers")["items"]) == count and [found]
        )[0]


class Worker(Process):
    def __init__(self, records, tuning=None, target=None, **environment):
        arguments = (
            f"{str(records)!r}, 1" + (f", {tuning!r}" if tuning else "") + f", target={target!r}"
        )
        code = f"from loopwright.service.worker import run_worker; run_worker({arguments})"
        super().__init__(code, environment)


@contextmanager
def running_server(records, workers=0, **environment):
    with Server(records, workers, **environment) as server:
        yield server


def wait_for(probe, seconds=PATIENCE):
    """The first true value of `probe()`."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting after {seconds} s"
        time.sleep(0.1)
    return found
