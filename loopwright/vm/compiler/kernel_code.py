"""From a kernel's schedules to machine code, in the plain form that is cached."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from loopwright import lowering
from loopwright.compute_dag import ComputeDAG, Dim
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.rewrite import substitute_extent
from loopwright.compute_dag.serialize import decode_expr, encode_expr
from loopwright.errors import InternalError
from loopwright.loop_state import Schedule
from loopwright.loop_state.choice import Choice, Variant
from loopwright.lowering.native import NativeFunction, compile_function, llvm_text
from loopwright.target import Target, host_target
from loopwright.target.description import BFLOAT16

Built: TypeAlias = tuple[Any, list[bytes]]  # a description as JSON, and the code of each function


def notes_of(dag: ComputeDAG, choice: Choice) -> dict[str, str]:
    variants = [(v.schedule.to_json(), encode_expr(v.when)) for v in choice.variants]
    notes = {"dag": dag.to_json(), "variants": json.dumps(variants)}
    if any(variant.schedule.multiplies_bfloat16 for variant in choice.variants):
        notes["needs"] = BFLOAT16
    return notes


@dataclass(frozen=True, eq=False)
class Job:
    """One kernel to build. It can be sent to another process."""

    key: str  # in the cache
    choice: Choice
    notes: Mapping[str, str]
    target: Target

    @property
    def symbol(self) -> str:
        return f"lw_{self.key}"

    def build(self) -> Built:
        with lowering.refusing_depth(self.choice.variants[0].schedule.dag):
            return self._build()

    def _build(self) -> Built:
        lowered = lowering.lower(self.choice, self.target)
        natives = [compile_function(lowered.main, self.target, self.symbol)]
        if lowered.prepare is not None:
            natives.append(compile_function(lowered.prepare, host_target(), "prepare"))
        description = {
            "unused": sorted(lowered.unused),
            "prepared": [(b.dtype, list(map(index.as_extent, b.shape))) for b in lowered.prepared],
            "workspaces": list(map(workspaces_of, natives)),
        }
        return description, [native.code for native in natives]

    def llvm(self) -> str:
        return llvm_text(lowering.lower(self.choice, self.target).main, self.target, self.symbol)

    def __reduce__(self) -> tuple[Any, ...]:
        workload = self.choice.variants[0].schedule.dag.workload_key
        return _job_from_notes, (self.key, workload, self.notes, self.target)


def _job_from_notes(key: str, workload: str, notes: Mapping[str, str], target: Target) -> Job:
    dag = ComputeDAG.from_json(notes["dag"])
    if dag.workload_key != workload:  # its code could take the sizes in another order
        raise InternalError(f"the workload {workload} was read back as {dag.workload_key}")
    variants = [
        Variant(Schedule.from_json(dag, schedule), index.as_index(decode_expr(when)))
        for schedule, when in json.loads(notes["variants"])
    ]
    return Job(key, Choice(tuple(variants), "given"), notes, target)


def by_place(dims: tuple[Dim, ...]) -> dict[Dim, Dim]:
    return {dim: Dim(str(place)) for place, dim in enumerate(dims)}


def workspaces_of(native: NativeFunction) -> list[Any]:
    """Its two workspace sizes, with each dimension named by its place."""
    places = by_place(native.dims)
    sizes = native.shared_workspace, native.thread_workspace
    return [encode_expr(substitute_extent(size, places)) for size in sizes]


def native_of(symbol: str, code: bytes, dims: tuple[Dim, ...], workspaces: Any) -> NativeFunction:
    named = {place: dim for dim, place in by_place(dims).items()}
    shared, each = (substitute_extent(decode_expr(size), named) for size in workspaces)
    return NativeFunction(symbol, code, dims, shared, each)
