"""Tuning as a job of a service, for a target that this machine is not."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import tempfile
import time
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from loopwright.api.accuracy import checked_samples
from loopwright.compute_dag import ComputeDAG
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.errors import InputError, LoopwrightError, ResourceError, UnsupportedError
from loopwright.options import DEFAULT_OPTIONS, Options
from loopwright.records.client import ServiceClient
from loopwright.records.remote import RemoteStore
from loopwright.runtime.arrays import as_array
from loopwright.scheduler.sizes import Dims, expand_dims
from loopwright.scheduler.task import KernelResult, Progress, Stop, TuneResult
from loopwright.vm.interface import STRING

if TYPE_CHECKING:
    import onnx

    from loopwright.loop_state import Schedule

log = logging.getLogger("loopwright")

RECONNECT_SECONDS = 60  # a job outlives a restart of the service, so its client should too

Json = Mapping[str, Any]


def tune_remotely(
    url: str,
    what: object,
    *,
    seconds: float | None = None,
    trials: int | None = None,
    dims: Dims = None,
    inputs: Any = None,
    initial: Iterable[Schedule] = (),
    target: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    options: Options = DEFAULT_OPTIONS,
    progress: Progress | None = None,
) -> TuneResult:
    """Submit a job and follow it to its end. Ctrl-C cancels it; what it measured is kept.

    With a tolerance, `inputs` become the model's samples on the service, and stay there.
    """
    samples = checked_samples(inputs) if options.tolerance else []
    with RemoteStore(url) as store:
        client = store.client
        subject, names = _send(client, what)
        if "model" in subject:
            subject["samples"] = _send_samples(client, subject["model"], samples, options)
        request = subject | {
            "seconds": seconds,
            "trials": trials,
            "dims": dims and _as_given(dims, names),
            "initial": [json.loads(schedule.to_json()) for schedule in initial],
            "target": target,
            "threads": threads,
            "seed": seed,
            "tolerance": options.tolerance,
            **options.to_job(),
        }
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        (job_id,) = client.json("POST", "/v1/jobs", "id", json=request, headers=headers)
        try:
            for job in _follow(client, job_id):
                result = _result(job)
                if progress is not None:
                    progress(result)
        except KeyboardInterrupt:
            with contextlib.suppress(LoopwrightError):
                client.request("POST", f"/v1/jobs/{job_id}/cancel", timeout=5)
            raise
        if job["state"] == "failed":
            raise ResourceError(f"the job {job_id} at {client.url} failed: {job['error']}")
        if job["plan"] is not None:
            plans = store.plans(origin=f"job:{job_id}")
            plan = next(each for each in plans if each.id == job["plan"])
            if plan.is_exact:
                log.warning("%s", plan.summary())
            result = replace(result, plan=plan)
        return _with_schedules(result, what, job, store) if isinstance(what, ComputeDAG) else result


def _as_given(dims: Dims, names: list[str]) -> list[dict[str, int]]:
    """The combinations, less the sizes that were left out: the service says what it assumed."""
    listed: Any = dims if isinstance(dims, list | tuple) else [dims]
    return [
        {name: size for name, size in sizes.items() if name in (given or {})}
        for given in listed
        for sizes in expand_dims(given, names)
    ]


def _send(client: ServiceClient, what: object) -> tuple[dict[str, Any], list[str]]:
    """How a request names `what`, and the names of its dimensions."""
    if isinstance(what, ComputeDAG):
        return {"dag": json.loads(what.to_json())}, [dim.name for dim in what.dims]
    import onnx

    if not isinstance(what, str | os.PathLike | bytes | onnx.ModelProto):
        raise UnsupportedError(
            f"a service tunes a DAG or an ONNX model, not a {type(what).__name__}; "
            "tune it on a machine of its target"
        )
    name = {"name": Path(what).name} if isinstance(what, str | os.PathLike) else {}
    with _as_upload(what) as file:
        chunks = iter(lambda: file.read(1 << 20), b"")
        model, names = client.json("POST", "/v1/models", "id", "dims", content=chunks, params=name)
    return {"model": model}, names


def _send_samples(
    client: ServiceClient, model: str, samples: Sequence[Json], options: Options
) -> list[str]:
    """Returns their ids."""
    carried = [] if isinstance(options.carry, bool) else list(dict(options.carry))
    path, ids = f"/v1/models/{model}/samples", []
    ports = client.json("GET", f"/v1/models/{model}", "inputs")[0] if samples else []
    dtypes = {port["name"]: port["dtype"] for port in ports}
    for place, sample in enumerate(samples, start=1):
        try:
            content = _as_npz(sample, dtypes)
            ids += client.json("POST", path, "id", content=content, params={"carried": carried})
        except InputError as error:
            raise type(error)(f"sample {place} does not fit the model: {error}") from None
    return ids


def _as_npz(sample: Json, dtypes: Mapping[str, str]) -> bytes:
    """Unlike `numpy.savez`, it takes any name. Equal samples give equal bytes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in sample.items():
            if (dtype := dtypes.get(name)) in ITEM_BYTES:
                array = as_array(value, dtype, f"input {name!r}")
            else:  # the service says so if it does not fit
                array = np.asarray(value, str if dtype == STRING else None)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array)
    return file.getvalue()


@contextlib.contextmanager
def _as_upload(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Iterator[BinaryIO]:
    """The model's bytes, or a zip of them with the files that they refer to."""
    from loopwright.frontend.onnx.source import external_tensors, folder_of, read_model
    from loopwright.frontend.onnx.tensors import external_file

    # A file goes as it is, since its plans are found by the hash of its bytes.
    read: list[bytes] = []
    model, folder = read_model(source, read.append), folder_of(source)
    data = read[0] if read else model.SerializeToString()
    entries = [entry for tensor in external_tensors(model) for entry in tensor.external_data]
    external = sorted({entry.value for entry in entries if entry.key == "location"})
    try:
        with tempfile.TemporaryFile() as file:
            if folder is None or not external:
                file.write(data)
            else:
                # Some package managers date their files 1970, which a zip file cannot say.
                with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                    archive.writestr(zipfile.ZipInfo(f"{Path(str(source)).stem}.onnx"), data)
                    for name in external:
                        # A model must not be able to make its user upload their other files.
                        what = f"the model keeps data in the file {name!r}"
                        archive.write(external_file(folder, name, what), name)
            file.seek(0)
            yield file
    except OSError as error:
        raise ResourceError(f"cannot pack the model for its upload: {error}") from error


def _follow(client: ServiceClient, job_id: str) -> Iterator[Json]:
    """Each state of the job, up to its last."""
    heard, told = time.monotonic(), None
    while True:
        try:
            with client.stream("GET", f"/v1/jobs/{job_id}/events") as response:
                for line in response.iter_lines():
                    heard = time.monotonic()
                    if not line.startswith("data: "):
                        continue
                    yield (job := json.loads(line.removeprefix("data: ")))
                    if job["state"] not in ("queued", "running"):
                        return
                    if job["waiting"] not in (None, told):
                        log.warning("job %s: %s", job_id, told := job["waiting"])
        except ResourceError as error:
            if time.monotonic() - heard > RECONNECT_SECONDS:
                raise ResourceError(f"lost sight of the job {job_id}: {error}") from error
        time.sleep(1)


def _result(job: Json) -> TuneResult:
    kernels = []
    for kernel in job["kernels"]:
        own = {name: kernel[name] for name in ("name", "workload_key", "trials", "error")}
        for timing in kernel["timings"]:
            measured = {name: value for name, value in timing.items() if name != "scenarios"}
            kernels.append(KernelResult(**own, **measured))
    return TuneResult(
        trials=job["trials"],
        seconds=job["seconds"],
        kernels=tuple(kernels),
        stopped=_why_stopped(job),
        estimated_seconds=tuple(run["best_seconds"] for run in job["runs"]),
        first_estimated_seconds=tuple(run["first_seconds"] for run in job["runs"]),
        dims=tuple(job["dims"]),
        defaulted_dims=job["defaulted_dims"],
    )


def _why_stopped(job: Json) -> Stop:
    if job["state"] != "succeeded":
        return "cancelled" if job["state"] == "cancelled" else "running"
    if job["trials_limit"] and job["trials"] >= job["trials_limit"]:
        return "trials"
    return "converged" if all(kernel["settled"] for kernel in job["kernels"]) else "seconds"


def _with_schedules(
    result: TuneResult, dag: ComputeDAG, job: Json, store: RemoteStore
) -> TuneResult:
    bests = store.bests([dag.workload_key], target=job["target"], threads=job["threads"])
    schedules = {record.sizes: record.replay(dag) for record in bests}
    kernels = [replace(k, schedule=schedules.get(tuple(k.dims.values()))) for k in result.kernels]
    return replace(result, kernels=tuple(kernels))
