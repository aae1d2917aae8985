"""Loops, and the splits and fusions that relate them to a stage's axes."""

from enum import StrEnum
from typing import NamedTuple


class LoopKind(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTOR = "vector"
    UNROLLED = "unrolled"
    BLOCK = "block"  # on a GPU
    THREAD = "thread"


class Loop(NamedTuple):
    name: str  # unique within its stage
    reduces: bool
    kind: LoopKind = LoopKind.SERIAL


class Split(NamedTuple):
    """parent = outer * factor + inner; the last tile may be short."""

    parent: str
    outer: str
    inner: str
    factor: int


class Fuse(NamedTuple):
    """fused = outer * extent(inner) + inner."""

    outer: str
    inner: str
    fused: str
