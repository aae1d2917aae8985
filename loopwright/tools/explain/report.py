"""What `explain` finds out."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from loopwright import lowering
from loopwright.compute_dag import ComputeDAG
from loopwright.compute_dag.access import FLAGS
from loopwright.loop_state import Schedule
from loopwright.plan import Plan
from loopwright.runtime.kernel import code_text
from loopwright.scheduler.rules.derivation import explain_rules
from loopwright.target import Target
from loopwright.target.backend import backend_of
from loopwright.tools.roofline import Roofline, Work
from loopwright.tools.units import duration, gigaflops, percent

LEVELS = {
    "dag": "Computation",
    "access": "Access analysis",
    "rules": "Sketch rules",
    "schedule": "Loop nest",
    "loops": "Loop IR",
    "llvm": "LLVM",
    "asm": "Assembly",
}


@dataclass(frozen=True, eq=False)
class Code:
    """A scheduled kernel at each level. Each text is made when it is first asked for."""

    schedule: Schedule
    target: Target
    threads: int
    sizes: dict[str, int]

    def text(self, level: str) -> str:
        match level:
            case "dag":
                return str(self.schedule.dag)
            case "access":
                return _access_text(self.schedule.dag)
            case "rules":
                return explain_rules(self.schedule, self.target, self.threads, self.sizes)
            case "schedule":
                return str(self.schedule)
        return code_text(self._lowered.main, self.target, level)

    @cached_property
    def _lowered(self) -> lowering.Lowered:
        return backend_of(self.target).lower(self.schedule)


def _access_text(dag: ComputeDAG) -> str:
    lines = []
    for tensor in dag.tensors:
        flags = [words for name, words in FLAGS.items() if getattr(dag.access, name)(tensor)]
        lines.append(f"{dag.names[tensor]}: {', '.join(flags) or 'none of the properties'}")
        for source, reads in dag.access.read_from[tensor].items():
            lines += [f"  reads {dag.names[source]}[{', '.join(map(str, at))}]" for at in reads]
    return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class KernelReport:
    """One kernel's part in one run. A routine has no key, no schedule and no known work."""

    name: str
    source: str  # "tuned", "borrowed", "default" or "routine"
    calls: int
    seconds: float | None  # of all the calls; None where the code is for another machine
    work: Work
    code: Code | None = None

    @property
    def workload_key(self) -> str | None:
        return self.code.schedule.dag.workload_key if self.code else None


@dataclass(frozen=True, eq=False)
class Explanation:
    title: str
    target: Target
    threads: int
    dims: dict[str, int]
    seconds: float | None  # of one whole run
    kernels: list[KernelReport]  # the slowest first
    roofline: Roofline | None
    plan: Plan | None = None

    @cached_property
    def cold_weights(self) -> bool:
        """Whether the weights are too many to stay in the cache from one run to the next."""
        return sum(kernel.work.weight_bytes for kernel in self.kernels) > self.target.l3_bytes

    def share(self, kernel: KernelReport) -> float | None:
        total = sum(each.seconds or 0 for each in self.kernels)
        return None if kernel.seconds is None or not total else kernel.seconds / total

    def bound(self, kernel: KernelReport) -> tuple[str, float] | tuple[None, None]:
        """The resource that limits a kernel, and how much of that limit it reaches."""
        if self.roofline is None or not kernel.seconds or kernel.work == Work():
            return None, None
        limits = self.roofline.limits(kernel.work, cold_weights=self.cold_weights)
        resource = max(limits, key=limits.__getitem__)
        return resource, limits[resource] / kernel.seconds

    def to_json(self, kernels: list[KernelReport], levels: list[str]) -> dict[str, Any]:
        return {
            "title": self.title,
            "target": self.target.name,
            "threads": self.threads,
            "dims": self.dims,
            "seconds": self.seconds,
            "roofline": self.roofline and asdict(self.roofline),
            "plan": self.plan and self.plan.to_json(),
            "kernels": [self._kernel_json(kernel, levels) for kernel in kernels],
        }

    def _kernel_json(self, kernel: KernelReport, levels: list[str]) -> dict[str, Any]:
        resource, reached = self.bound(kernel)
        return {
            "name": kernel.name,
            "workload_key": kernel.workload_key,
            "source": kernel.source,
            "calls": kernel.calls,
            "seconds": kernel.seconds,
            "share": self.share(kernel),
            "flops": kernel.work.flops,
            "bytes": kernel.work.nbytes,
            "bound_by": resource,
            "share_of_roofline": reached,
            **{level: kernel.code and kernel.code.text(level) for level in levels},
        }

    def table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        """Headers, where ">" marks a column of numbers, and a row for each kernel."""
        headers = ("kernel", "key", "schedule", ">calls", ">time", ">share", ">GFLOP/s")
        return (*headers, ">roofline", "bound by"), list(map(self._row, self.kernels))

    def _row(self, k: KernelReport) -> tuple[str, ...]:
        resource, reached = self.bound(k)
        calls = "-" if k.seconds is None else str(k.calls)
        what = k.name, (k.workload_key or "-")[:8], k.source, calls
        time = duration(k.seconds), percent(self.share(k)), gigaflops(k.work.flops, k.seconds)
        return *what, *time, percent(reached), resource or "-"
