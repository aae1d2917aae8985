"""From a schedule to loop IR, LLVM IR and object code."""

from loopwright.lowering.kernel import Lowered, lower, refusing_depth

__all__ = ["Lowered", "lower", "refusing_depth"]
