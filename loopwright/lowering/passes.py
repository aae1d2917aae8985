"""The passes between loop IR as it is written and loop IR as it is emitted."""

from __future__ import annotations

from loopwright.errors import InternalError
from loopwright.lowering.dot_chains import interleave_dot_chains
from loopwright.lowering.interior import split_interior
from loopwright.lowering.ir import Function
from loopwright.lowering.math import expand_math
from loopwright.lowering.storage import assign_storage, flatten_buffers
from loopwright.lowering.vectorize import split_vectors
from loopwright.lowering.verify import verify
from loopwright.target import Target

PASSES = (
    interleave_dot_chains,
    split_vectors,
    split_interior,
    flatten_buffers,
    expand_math,
    assign_storage,
)


def finish(function: Function, target: Target) -> Function:
    """Verifying is costly, so the steps between are looked at only if the result is bad."""
    verify(function, after="it was built", flat=False)
    results = []
    for step in PASSES:
        function = step(function, target)
        results.append(function)
    try:
        verify(function, after="its last pass", flat=True)
    except InternalError:
        for place, (step, result) in enumerate(zip(PASSES, results, strict=True)):
            verify(result, after=step.__name__, flat=place >= PASSES.index(flatten_buffers))
        raise
    return function
