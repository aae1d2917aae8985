"""The passes between loop IR as it is written and loop IR as it is emitted."""

from __future__ import annotations

from loopwright.lowering.interior import split_interior
from loopwright.lowering.ir import Function
from loopwright.lowering.math import expand_math
from loopwright.lowering.storage import assign_storage, flatten_buffers
from loopwright.lowering.vectorize import split_vectors
from loopwright.lowering.verify import verify
from loopwright.target import Target

PASSES = (split_vectors, split_interior, flatten_buffers, expand_math, assign_storage)


def finish(function: Function, target: Target) -> Function:
    verify(function, after="it was built", flat=False)
    flat = False
    for step in PASSES:
        function = step(function, target)
        flat = flat or step is flatten_buffers
        verify(function, after=step.__name__, flat=flat)
    return function
