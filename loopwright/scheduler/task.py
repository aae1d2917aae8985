"""What there is to tune, and how far tuning has come."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from loopwright.compute_dag import ComputeDAG
from loopwright.compute_dag.evaluate import size_of

if TYPE_CHECKING:
    from loopwright.loop_state import Schedule
    from loopwright.plan import Plan

Stop: TypeAlias = Literal["running", "seconds", "trials", "exhausted", "converged", "cancelled"]


@dataclass(frozen=True, slots=True)
class Use:
    """How one run of the model calls a kernel. `scenario` numbers the model's own sizes."""

    scenario: int
    sizes: tuple[int, ...]  # of `dag.dims`, by position
    calls: int = 1


@dataclass(frozen=True, eq=False)
class Task:
    """One kernel to tune."""

    dag: ComputeDAG
    name: str
    uses: tuple[Use, ...]
    footprint: int = 0  # bytes of all the model's weights, which pass through the caches each run
    winograd: bool = True  # whether the model's weights and later layers allow it
    # For people: the model's names for the nodes that call it, and for each of the DAG's dims.
    layers: tuple[str, ...] = ()
    dim_names: tuple[str, ...] = ()

    @staticmethod
    def of(dag: ComputeDAG, combinations: Sequence[Mapping[str, int]]) -> Task:
        """A DAG on its own, at each combination of its sizes."""
        for sizes in combinations:
            dag.bind_sizes({}, sizes)  # refuses sizes that break its requirements
        points = [tuple(sizes[dim.name] for dim in dag.dims) for sizes in combinations]
        return Task(dag, dag.outputs[-1].name, tuple(Use(*pair) for pair in enumerate(points)))

    @cached_property
    def points(self) -> tuple[tuple[int, ...], ...]:
        """The distinct sizes, from the least work to the most."""
        distinct = {use.sizes for use in self.uses}
        return tuple(sorted(distinct, key=lambda sizes: (self.flops(sizes), sizes)))

    def named(self, sizes: tuple[int, ...]) -> dict[str, int]:
        return {dim.name: size for dim, size in zip(self.dag.dims, sizes, strict=True)}

    def flops(self, sizes: tuple[int, ...]) -> int:
        return size_of(self.dag.flops, self.named(sizes))

    def to_json(self) -> dict[str, Any]:
        uses = [[use.scenario, list(use.sizes), use.calls] for use in self.uses]
        dag = json.loads(self.dag.to_json())
        rest = {"name": self.name, "footprint": self.footprint, "winograd": self.winograd}
        return {"dag": dag, "uses": uses, **rest}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Task:
        uses = tuple(Use(scenario, tuple(sizes), calls) for scenario, sizes, calls in data["uses"])
        dag = ComputeDAG.from_json(data["dag"])
        return Task(dag, data["name"], uses, data["footprint"], data.get("winograd", True))


@dataclass(frozen=True, slots=True)
class KernelResult:
    """One kernel at one combination of its sizes. Times are None until they are measured."""

    name: str
    workload_key: str
    dims: dict[str, int]
    weight: int  # calls in one run of the model
    flops: int
    trials: int  # of the kernel: each candidate is timed at all of its sizes
    first_seconds: float | None  # of the default schedule, or of the stored best when resuming
    best_seconds: float | None
    schedule: Schedule | None = field(default=None, repr=False)
    exhausted: bool = False
    error: str | None = None  # why there is no best


@dataclass(frozen=True, slots=True)
class TuneResult:
    """What `tune` returns; `progress` gets one after every batch of measurements."""

    trials: int  # candidates measured by this call
    seconds: float
    kernels: tuple[KernelResult, ...]
    stopped: Stop = "running"
    estimated_seconds: tuple[float | None, ...] = ()  # one run, for each of `dims`
    first_estimated_seconds: tuple[float | None, ...] = ()  # the same, before this tuning
    dims: tuple[dict[str, int], ...] = ()
    defaulted_dims: Mapping[str, int | list[int]] = field(default_factory=dict)
    failures: tuple[str, ...] = ()  # distinct causes of failed trials
    notes: tuple[str, ...] = ()  # what else held the search back
    plan: Plan | None = None  # with a tolerance

    @property
    def exhausted(self) -> bool:
        """Whether no schedule is left to try."""
        return self.stopped == "exhausted"

    @property
    def schedule(self) -> Schedule | None:
        """For a single DAG: the best schedule at its largest sizes."""
        return self.kernels[-1].schedule if self.kernels else None

    @property
    def latency_seconds(self) -> float | None:
        """One run at the last combination of sizes."""
        return self.estimated_seconds[-1] if self.estimated_seconds else None

    def __str__(self) -> str:
        lines = [f"{self.trials} trials in {self.seconds:.1f} s; {_STOPPED[self.stopped]}"]
        for kernel in self.kernels:
            at = "".join(f" {name}={size}" for name, size in kernel.dims.items())
            if kernel.best_seconds is None:
                lines.append(f"  {kernel.name}{at}: {kernel.error or 'not measured'}")
                continue
            before = f"{kernel.first_seconds * 1e6:.2f} -> " if kernel.first_seconds else ""
            lines.append(f"  {kernel.name}{at}: {before}{kernel.best_seconds * 1e6:.2f} us")
        lines += [f"  {name} was not given: {size}" for name, size in self.defaulted_dims.items()]
        lines += [f"  {self.plan.summary()}"] if self.plan else []
        lines += [f"  a trial failed: {failure}" for failure in self.failures]
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


Progress: TypeAlias = Callable[[TuneResult], object]

_STOPPED: dict[Stop, str] = {
    "running": "still running",
    "seconds": "the time is spent",
    "trials": "the trials are spent",
    "exhausted": "the search space is exhausted",
    "converged": "nothing improves any more",
    "cancelled": "cancelled",
}
