"""From a schedule to loop IR, LLVM IR and object code."""

from loopwright.lowering.kernel import Lowered, lower

__all__ = ["Lowered", "lower"]
