"""What a compiled GPU kernel is, and how it is launched. Stored executables depend on all of it.

A call makes the launches in order, on one stream. Every entry takes the same 64-bit parameters:

    the address of each buffer, each dimension's size, the workspace's address, the status' address

Buffers and the workspace are device memory, aligned to ALIGNMENT. A buffer that is unused or
empty may be null, as may an empty workspace, and the status where `checks` is false.

The status is STATUS_WORDS int64s of device memory, zero before the call. The first thread whose
index is out of range sets them to (1, the index, the axis' size). It skips the read and goes on,
so the context survives; the outputs are then meaningless. Nothing ever clears the status, so one
may serve many kernels and be read once at the end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loopwright.compute_dag import Dim, Expr, Extent
from loopwright.compute_dag.evaluate import evaluate_expr, size_of
from loopwright.errors import ResourceError, ShapeError
from loopwright.target.cuda import MAX_BLOCKS

ALIGNMENT = 16
STATUS_WORDS = 3


@dataclass(frozen=True, slots=True)
class Launch:
    """A one-dimensional grid of one-dimensional blocks."""

    entry: str
    blocks: Extent  # in terms of dims
    threads: int
    shared_bytes: int  # declared in the PTX: ask the driver for no dynamic shared memory
    when: Expr  # a condition on dims; the launch is skipped unless it holds


@dataclass(frozen=True, slots=True)
class GpuFunction:
    symbol: str  # the entries are named SYMBOL_0, SYMBOL_1, ...
    ptx: str
    dims: tuple[Dim, ...]
    launches: tuple[Launch, ...]
    workspace: Extent  # in bytes, in terms of dims
    checks: bool  # whether it can set the status

    @property
    def code(self) -> bytes:
        """All that decides what a call does."""
        return (self.ptx + repr(self.launches)).encode()

    def plan(self, sizes: Sequence[int]) -> list[tuple[Launch, int]]:
        """The launches to make for these sizes of `dims`, each with its number of blocks."""
        named, values = self._named(sizes), dict(zip(self.dims, sizes, strict=True))
        chosen = [launch for launch in self.launches if evaluate_expr(launch.when, values)]
        counted = [(launch, size_of(launch.blocks, named)) for launch in chosen]
        if (most := max((blocks for _, blocks in counted), default=0)) > MAX_BLOCKS:
            raise ResourceError(f"a launch needs {most} blocks; a GPU takes {MAX_BLOCKS}")
        return [(launch, blocks) for launch, blocks in counted if blocks > 0]

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return size_of(self.workspace, self._named(sizes))

    def _named(self, sizes: Sequence[int]) -> Mapping[str, int]:
        return {dim.name: int(size) for dim, size in zip(self.dims, sizes, strict=True)}


def status_error(status: Sequence[int]) -> ShapeError | None:
    """What a status that was copied back from the device reports."""
    failed, position, size = map(int, status)
    message = f"index {position} is out of range for an axis of size {size}"
    return ShapeError(message) if failed else None
