"""A schedule as machine code. `build` runs in a worker process."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

from loopwright.compute_dag.evaluate import size_of
from loopwright.loop_state import Schedule
from loopwright.records.record import decode_dag
from loopwright.target import Target, host_target
from loopwright.target.backend import CompiledFunction, backend_of

Packing = tuple[tuple[str, tuple[int, ...]], ...]  # the dtype and shape of each prepared constant


@dataclass(frozen=True, slots=True)
class Binary:
    main: CompiledFunction = field(compare=False)
    packing: Packing
    unused: frozenset[int]
    schedule_json: str = field(compare=False)
    digest: bytes  # equal for schedules that give the same code
    target: Target = field(default_factory=host_target, compare=False)


def build(dag_json: str, schedule_json: str, target: Target) -> Binary:
    """The code that prepares the constants is left out: only a correctness check needs it."""
    backend = backend_of(target)
    lowered = backend.lower(Schedule.from_json(decode_dag(dag_json), schedule_json))
    main = backend.compile(lowered.main)
    packing = tuple((b.dtype, tuple(size_of(e, {}) for e in b.shape)) for b in lowered.prepared)
    digest = hashlib.sha256(main.code + repr(packing).encode()).digest()[:16]
    return Binary(main, packing, lowered.unused, schedule_json, digest, target)
