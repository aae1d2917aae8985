"""The JSON that the API takes and gives. OpenAPI, and so /docs, is derived from it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from loopwright.service.queue import MAX_PRIORITY
from loopwright.target.host import MAX_THREADS

NAME = r"^[A-Za-z0-9_-]{1,64}$"  # of a job, model or workload
LABEL = r"^[^\x00-\x1f\x7f]{1,255}$"

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Sort = Literal["key", "-key", "name", "-name", "added", "-added", "time", "-time"]
Size = Annotated[int, Field(ge=0, le=2**62)]
Dims = dict[str, Size | list[Size]] | list[dict[str, Size]]
Threads = Annotated[int, Field(ge=1, le=MAX_THREADS)]
TargetName = Annotated[str, Field(pattern=LABEL, examples=["cpu"])]
Tolerance = Annotated[float, Field(ge=0)]
Carry = bool | dict[Annotated[str, Field(pattern=LABEL)], Annotated[str, Field(pattern=LABEL)]]

_CARRY = "True for the usual names, or each carried input's name with its output's."


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Budget(_Request):
    seconds: float | None = Field(
        None, gt=0, description="Time to spend, added up over the workers that share the job."
    )
    trials: int | None = Field(None, ge=1, le=10**9, description="Candidates to measure.")


class JobRequest(Budget):
    """Give exactly one of `workload`, `dag` and `model`."""

    workload: dict[str, Any] | None = Field(
        None,
        description="A named operator and its sizes. A size that is text is a dimension.",
        examples=[{"op": "matmul", "m": 512, "n": 512, "k": 512}],
    )
    dag: dict[str, Any] | None = Field(None, description="What `ComputeDAG.to_json` gives.")
    model: str | None = Field(None, pattern=NAME, description="The id of an uploaded model.")
    samples: list[Annotated[str, Field(pattern=NAME)]] | None = Field(
        None, max_length=10_000, description="The model's samples to use. By default, all."
    )
    dims: Dims | None = Field(None, description="The sizes that matter; lists are crossed.")
    target: TargetName | None = Field(None, description="By default, the server's own.")
    threads: Threads | None = Field(None, description="By default, those of the first worker.")
    priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Higher goes first.")
    seed: int = Field(0, ge=0, lt=2**32)
    initial: list[Any] = Field([], max_length=64, description="Schedules to start from.")
    winograd: bool = Field(True, description="Whether Winograd's convolution may be tried.")
    tolerance: Tolerance | None = Field(
        None, description="The relative error that a plan may have. It needs two samples."
    )
    carry: Carry | None = Field(False, description=_CARRY)

    @model_validator(mode="after")
    def _has_one_subject(self) -> Self:
        if sum(given is not None for given in (self.workload, self.dag, self.model)) != 1:
            raise ValueError("give exactly one of 'workload', 'dag' and 'model'")
        for name in ("samples", "tolerance", "carry"):
            if self.model is None and getattr(self, name):
                raise ValueError(f"{name!r} goes with a model, not with a DAG or a workload")
        return self


class CompileRequest(_Request):
    """The options of `lw.compile`."""

    target: TargetName | list[TargetName] | None = None
    threads: Threads | None = None
    dims: Dims | None = None
    require: Literal["tuned"] | None = Field(None, description="Fail, listing each kernel missed.")
    executor: Literal["vm"] = Field("vm", description="The debug executor cannot be saved.")
    opt_level: int = Field(2, ge=0, le=2)
    winograd: bool = True
    memory_limit: Size | None = None
    tolerance: Tolerance | None = Field(None, description="Follow the fastest plan within it.")
    carry: Carry | None = Field(False, description=_CARRY)


class PruneRequest(_Request):
    keep: int = Field(1, ge=1, lt=2**31, description="Records to keep beside and with each best.")


class BestQuery(BaseModel):
    target: str | None = Field(None, description="By default, the server's own.")
    threads: Threads | None = Field(None, description="By default, any.")
    dims: str | None = Field(None, description="As in `m=16,n=3`. By default, the largest.")
    nearest: bool = Field(False, description="Without a record, borrow a schedule.")
    explain: bool = Field(False, description="Add the loop nest and the history.")


class Timing(BaseModel):
    """A kernel at one combination of its sizes."""

    dims: dict[str, int]
    scenarios: list[tuple[int, int]] = Field(description="Places in the job's `dims`, and calls.")
    weight: int = Field(description="Calls in one run of the model.")
    flops: int
    first_seconds: float | None = None
    best_seconds: float | None = None


class KernelLabels(BaseModel):
    """What a model calls the parts of one of its kernels."""

    layers: list[str] = Field([], description="The nodes that the kernel computes.")
    dim_names: dict[str, str] = Field({}, description="Its dimensions, in terms of the model's.")
    shapes: list[list[str]] = Field([], description="Of its inputs, over its own dimensions.")


class Kernel(KernelLabels):
    workload_key: str
    name: str
    trials: int
    settled: bool = Field(description="Its search has converged, or has nothing left to try.")
    worker: str | None = Field(description="The worker that is tuning it now.")
    error: str | None
    timings: list[Timing]


class Point(BaseModel):
    seconds: float
    trials: int
    speedup: float = Field(description="Over the schedules that the job began with.")


class Run(BaseModel):
    """One run at one combination of sizes: the sum of its kernels' times, once all are known."""

    dims: dict[str, int]
    first_seconds: float | None
    best_seconds: float | None
    speedup: float | None


class Measurements(BaseModel):
    target: str
    threads: int | None
    dims: list[dict[str, int]]
    defaulted_dims: dict[str, int | list[int]] = Field(description="The sizes that were assumed.")
    winograd: bool = True
    tolerance: float | None = None
    carry: bool | dict[str, str] | None = False
    plan: str | None = Field(description="The id of the plan that was made for the tolerance.")
    runs: list[Run] = Field(description="One for each of `dims`.")
    kernels_total: int
    kernels_measured: int = Field(description="Those that have a time at each of their sizes.")


class Profile(Measurements):
    """A model at the settings of one of its jobs. First times are from before its first job."""

    job: str
    kernels: list[Kernel]


class Job(Measurements):
    id: str
    state: State
    title: str
    model: str | None
    priority: int
    workload_keys: list[str]
    trials: int = Field(description="Candidates measured so far.")
    seconds: float = Field(description="Time spent so far, added up over the workers.")
    trials_limit: int | None
    seconds_limit: float | None
    error: str | None
    preparing: bool = Field(
        description="It has yet to run its samples, which may change its kernels and sizes."
    )
    waiting: str | None = Field(description="Why nothing is happening, while that is so.")
    created: float
    started: float | None
    finished: float | None
    curve: list[Point]


class JobDetail(Job):
    kernels: list[Kernel]


class JobPage(BaseModel):
    items: list[Job]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class Worker(BaseModel):
    id: str
    machine: str
    pid: int
    target: str
    threads: int
    version: str
    started: float
    silent_seconds: float
    job: str | None
    peak_flops: float | None


class WorkerPage(BaseModel):
    items: list[Worker]


class Port(BaseModel):
    """Null stands for what the file leaves open."""

    name: str
    dtype: str | None
    shape: list[int | str | None] | None


class Model(BaseModel):
    id: str = Field(description="The SHA-256 hash of the upload.")
    name: str
    file: str | None = Field(None, description="The ONNX file, if the upload is a zip file.")
    bytes: int
    created: float
    inputs: list[Port]
    outputs: list[Port]
    dims: list[str]
    workload_keys: list[str]
    plan_key: str | None = Field(None, exclude=True)


class ModelPage(BaseModel):
    items: list[Model]
    next: str | None


class Sample(BaseModel):
    id: str = Field(description="The SHA-256 hash of the upload.")
    bytes: int
    created: float
    inputs: list[Port]
    dims: dict[str, int] = Field(description="The sizes that it gives the model's dimensions.")


class SamplePage(BaseModel):
    items: list[Sample]


class Site(BaseModel):
    """A dense layer, a convolution or an attention, and the form that a plan gives it."""

    name: str
    kind: str
    weights: list[int]
    form: str
    error: float | None = Field(description="Of the whole model, with only this site in its form.")
    speedup: float | None = Field(description="Of this site alone.")


class Mixture(BaseModel):
    """A mixture of forms that the planner ran. Its speed-up is estimated from its sites'."""

    name: str
    error: float
    speedup: float


class Plan(BaseModel):
    id: str
    target: str
    threads: int
    tolerance: float
    metric: str
    error: float = Field(description="The worst over the samples.")
    speedup: float = Field(description="Over the exact model, both with default schedules.")
    samples: int
    created: float
    sites: list[Site]
    points: list[Mixture]


class PlanPage(BaseModel):
    items: list[Plan]
    chosen: str | None = Field(description="The plan that a compile with `tolerance` follows.")


class RecordSummary(BaseModel):
    id: str
    workload_key: str
    target: str
    threads: int
    dims: dict[str, int]
    flops: int
    status: str
    latency_seconds: float
    machine: str
    created: float
    peak_share: float | None = Field(None, description="Of the target's float32 peak, if known.")


class Best(BaseModel):
    workload_key: str
    target: str
    threads: int
    dims: dict[str, int]
    flops: int
    latency_seconds: float | None = Field(description="Null if the schedule is borrowed.")
    schedule: Any = Field(description="What `Schedule.from_json` takes.")
    borrowed: bool = Field(description="It was adapted from the record in `borrowed_from`.")
    borrowed_from: RecordSummary | None = None
    id: str | None = Field(None, description="Of the record.")
    loop_nest: str | None = Field(None, description="With `explain=true`.")
    rules: str | None = Field(None, description="With `explain=true`: the sketch rules that fired.")
    history: list[RecordSummary] | None = Field(
        None, description="With `explain=true`: each record that was the best so far, oldest first."
    )


class ModelUse(KernelLabels):
    id: str = Field(description="Of the model.")
    name: str


class WorkloadOutline(BaseModel):
    workload_key: str
    name: str | None = Field(description="What a job or a model called it.")
    models: list[ModelUse]
    inputs: list[str]
    outputs: list[str]
    dims: list[str]
    flops: int | str
    bests: list[RecordSummary]


class Access(BaseModel):
    """What the access analysis says of one tensor."""

    name: str
    dtype: str
    shape: list[int | str]
    kind: Literal["input", "constant", "computed"]
    is_injective: bool
    is_strictly_inlineable: bool
    needs_multi_level_tiling: bool
    is_output: bool
    read_from: dict[str, list[list[str]]] = Field(description="The indices of each read.")
    read_by: list[str]


class Workload(WorkloadOutline):
    dag: dict[str, Any] = Field(description="What `ComputeDAG.from_json` takes.")
    text: str
    access: list[Access] = Field(description="Producers come before their consumers.")


class WorkloadPage(BaseModel):
    items: list[WorkloadOutline]
    next: str | None


class Deleted(BaseModel):
    deleted: int


class Origins(BaseModel):
    origins: dict[str, int]


class Problem(BaseModel):
    title: str
    status: int
    detail: str
    error: str = Field(description="The exception that a Python client raises for it.")
