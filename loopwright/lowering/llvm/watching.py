"""`watch(value, flag)`: the value, which also sets the flag if it is NaN, infinite or huge."""

from __future__ import annotations

import numpy as np

from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.lowering.llvm.arithmetic import literal
from loopwright.lowering.llvm.memory import Memory, Predicate
from loopwright.lowering.llvm.text import NULL, Value, i32, lanes_of

HUGE = 2.0**32  # above the values that a network computes, below those that stand for "missing"


class Watcher:
    """Straight-line code keeps the largest magnitude that it has seen, and tests it once.

    Magnitudes are compared by their bits, as integers, which puts NaN above infinity.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory, self.math, self.text = memory, memory.math, memory.text
        self.flag = NULL
        self._largest: dict[str, tuple[Value, Value]] = {}  # by type: a variable, and its limit

    def watch(self, value: Value, dtype: str, predicate: Predicate, flag: Value) -> None:
        text, integer = self.text, f"int{8 * ITEM_BYTES[dtype]}"
        bits = self.math.retype("bitcast", value, integer.replace("int", "i"))
        magnitude = text.binary("and", bits, literal(np.iinfo(integer).max, bits.type))
        zero, lanes = literal(0, bits.type), lanes_of(bits.type)
        if lanes is not None and predicate != Predicate(lanes):
            magnitude = text.select(self.memory.mask_of(predicate, lanes), magnitude, zero)
        elif lanes is None and (enabled := self.memory.any_of(predicate)) is not None:
            magnitude = text.select(enabled, magnitude, zero)
        if bits.type not in self._largest:
            limit = literal(int(np.array(HUGE, dtype).view(integer)), bits.type)
            self._largest[bits.type] = text.variable(zero), limit
        self.flag, (variable, _) = flag, self._largest[bits.type]
        text.store(self.math.intrinsic("smax", text.load(bits.type, variable), magnitude), variable)

    def report(self) -> None:
        """Sets the flag for what has been watched since the last report."""
        text = self.text
        for type_, (variable, limit) in self._largest.items():
            too_large = text.compare("icmp sgt", text.load(type_, variable), limit)
            text.store(literal(0, type_), variable)
            with text.when(self.math.any_lane(too_large)), text.region():
                text.store(i32(1), self.flag, 4)
        self._largest.clear()
