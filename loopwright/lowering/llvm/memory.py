"""Loads and stores of scalars and vectors, under predicates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.lowering.ir import Buffer
from loopwright.lowering.llvm.arithmetic import Arithmetic, constant_vector, memory_type, suffix
from loopwright.lowering.llvm.text import Value, i32, lanes_of, vector_of

_ZEROS = "@.zeros = private constant [128 x i8] zeroinitializer, align 64"
_PER_MASKED_LANE = 6  # instructions, where LLVM makes a branch for each lane of a gather


class Predicate(NamedTuple):
    """The lanes that may touch memory: the first `active`, in `mask`, and only if `enabled`."""

    active: int = 1
    mask: Value | None = None
    enabled: Value | None = None


class Memory:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self.math, self.text = arithmetic, arithmetic.text

    def restrict(self, predicate: Predicate, condition: Value) -> Predicate:
        field = "enabled" if condition.type == "i1" else "mask"
        if (old := getattr(predicate, field)) is not None:
            condition = self.text.binary("and", old, condition)
        return predicate._replace(**{field: condition})  # type: ignore[arg-type]

    def mask_of(self, predicate: Predicate, lanes: int) -> Value:
        mask = constant_vector("i1", [int(lane < predicate.active) for lane in range(lanes)])
        for part in (predicate.mask, predicate.enabled):
            if part is not None:
                mask = self.text.binary("and", mask, self.math.widen(part, lanes))
        return mask

    def any_of(self, predicate: Predicate) -> Value | None:
        """Whether any lane is on; None if one always is."""
        if predicate.mask is None:
            return predicate.enabled
        return self.math.any_lane(self.mask_of(predicate, lanes_of(predicate.mask.type) or 1))

    def load(
        self, buffer: Buffer, address: Value, lanes: int | None, predicate: Predicate
    ) -> Value:
        """One element or consecutive ones. Whatever is switched off reads as zero."""
        type_, align = vector_of(memory_type(buffer.dtype), lanes), ITEM_BYTES[buffer.dtype]
        if lanes is not None and (predicate.mask is not None or predicate.active < lanes):
            return self._masked_load("load", buffer, address, type_, self.mask_of(predicate, lanes))
        if (enabled := self.any_of(predicate)) is not None:
            # Reading zeros from elsewhere needs no branch, so the code stays one block.
            if _ZEROS not in self.text.module.globals:
                self.text.module.globals.append(_ZEROS)
            address = self.text.select(enabled, address, Value("ptr", "@.zeros"))
        raw = self.text.read(type_, f"load {type_}, {address}, align {align}", buffer)
        return self.math.from_memory(raw, buffer.dtype)

    def load_column(self, buffer: Buffer, rows: Sequence[Value], column: int) -> Value:
        """One of the four elements at each address, by a 4x4 transposition in each 128 bits.

        The other three columns then cost one shuffle each, since the rest of the work is shared.
        """
        shuffle, lanes = self.math.shuffle, len(rows)
        quads = [self.load(buffer, row, 4, Predicate(4)) for row in rows]
        joined = []
        for first in range(4):
            parts = quads[first::4]
            while len(parts) > 1:
                width = 2 * (lanes_of(parts[0].type) or 1)
                parts = [
                    shuffle(a, b, range(width))
                    for a, b in zip(parts[::2], parts[1::2], strict=True)
                ]
            joined.append(parts[0])

        def mix(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
            return shuffle(a, b, [base + pick for base in range(0, lanes, 4) for pick in picks])

        pair, half = column // 2 * 2, column % 2 * 2
        interleave = (pair, lanes + pair, pair + 1, lanes + pair + 1)
        upper, lower = mix(joined[0], joined[1], interleave), mix(joined[2], joined[3], interleave)
        return mix(upper, lower, (half, half + 1, lanes + half, lanes + half + 1))

    def gather(self, buffer: Buffer, addresses: Value, predicate: Predicate) -> Value:
        lanes = lanes_of(addresses.type) or 1
        type_ = vector_of(memory_type(buffer.dtype), lanes)
        self.text.size += _PER_MASKED_LANE * lanes
        return self._masked_load("gather", buffer, addresses, type_, self.mask_of(predicate, lanes))

    def _masked_load(self, how: str, buffer: Buffer, at: Value, type_: str, mask: Value) -> Value:
        name = f"llvm.masked.{how}.{suffix(type_)}.{suffix(at.type)}"
        args = [at, i32(ITEM_BYTES[buffer.dtype]), mask, Value(type_, "zeroinitializer")]
        self.text.module.declare(name, type_, [arg.type for arg in args])
        raw = self.text.read(type_, f"call {type_} @{name}({', '.join(map(str, args))})", buffer)
        return self.math.from_memory(raw, buffer.dtype)

    def store(self, buffer: Buffer, address: Value, value: Value, predicate: Predicate) -> None:
        """To one element, to consecutive ones, or to a vector of addresses."""
        value, align = self.math.to_memory(value, buffer.dtype), ITEM_BYTES[buffer.dtype]
        lanes = lanes_of(value.type)
        if lanes is not None and (predicate.mask is not None or address.type != "ptr"):
            how = "store" if address.type == "ptr" else "scatter"
            self.text.size += _PER_MASKED_LANE * lanes * (how == "scatter")
            name = f"llvm.masked.{how}.{suffix(value.type)}.{suffix(address.type)}"
            self.text.call("void", name, value, address, i32(align), self.mask_of(predicate, lanes))
        elif lanes is not None and predicate.active < lanes:
            # A few narrow stores beat a masked one, which is microcoded on some machines.
            self.text.store(
                self.math.shuffle(value, value, range(predicate.active)), address, align
            )
        else:
            self.text.store(value, address, align)
        self.text.wrote(buffer)

    def store_lanes(self, buffer: Buffer, addresses: Sequence[Value], value: Value) -> None:
        for place, address in enumerate(addresses):
            self.store(buffer, address, self.math.lane(value, place), Predicate())
