"""Slices whose offsets a kernel takes as sizes, so that the steps of an unrolled loop share it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from loopwright.compute_dag import Dim, Expr, Extent, Load, Tensor
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.functions import minimum
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.shape_environment import ShapeEnv

if TYPE_CHECKING:
    from loopwright.graph.fusion.groups import Unit

# Up to this many kernels keep fixed offsets, whose alignment LLVM can see: those that read the
# query, the key and the value out of one product, for instance.
_MOST_VARIANTS = 3

Place = tuple["Unit", int]  # a slice, and one of its axes


def varying_offsets(kernels: Iterable[Sequence[Unit]]) -> list[list[Place]]:
    """For each kernel, the slice offsets that vary among many otherwise equal kernels."""
    found: list[list[Place]] = []
    families: defaultdict[Hashable, list[tuple[list[Place], list[Place]]]] = defaultdict(list)
    for units in kernels:
        found.append([])
        slices = [unit for unit in dict.fromkeys(units) if is_apply(unit.apply, "slice")]
        places = [(unit, axis) for unit in slices for axis in range(unit.node.ndim)]
        if places:
            families[len(places), *map(_outline, units)].append((found[-1], places))
    for family in families.values():
        starts = [tuple(map(_start, places)) for _, places in family]
        if len(set(starts)) > _MOST_VARIANTS:
            varies = [len(set(column)) > 1 for column in zip(*starts, strict=True)]
            for chosen, places in family:
                chosen.extend(place for place, flag in zip(places, varies, strict=True) if flag)
    return found


def _outline(unit: Unit) -> Hashable:
    shapes = [value.shape for value in (unit.node, *unit.operands)]
    fixed = tuple(tuple(e if isinstance(e, int) else None for e in shape) for shape in shapes)
    return unit.apply.op, unit.node.dtype, fixed


def _start(place: Place) -> Extent:
    start: Extent = place[0].apply.attrs["starts"][place[1]]
    return start


class Offsets:
    """The Dims that stand for offsets in one kernel, and what is known with them."""

    def __init__(self, places: Sequence[Place], shape_env: ShapeEnv) -> None:
        self.shape_env = ShapeEnv(shape_env) if places else shape_env
        self.values: dict[Expr, Expr] = {}
        self._starts: dict[Place, Dim] = {}
        for place in places:
            self._add(place, shape_env)

    def _add(self, place: Place, given: ShapeEnv) -> None:
        unit, axis = place
        start, step = index.as_index(_start(place)), unit.apply.attrs["steps"][axis]
        size, length = unit.apply.computation.inputs[0].shape[axis], unit.tensor.shape[axis]
        # The bounds become the kernel's preconditions, and an empty slice may lie outside them.
        filled = isinstance(length, int) and length > 0
        if not isinstance(step, int) or not (filled or step > 0):
            return
        if isinstance(clipped := self.shape_env.simplify(length), Expr) and clipped.args:
            # A length that is cut off at the end of the tensor holds the offset too.
            self.shape_env.rename(clipped, self._dim(given.simplify(length)))
        first = self._dim(given.simplify(start if filled else minimum(start, size)))
        last = first + step * (self.shape_env.simplify(length) - 1)
        self.shape_env.learn(last < size if step > 0 else (first < size) & (last >= 0))
        self._starts[place] = first

    def _dim(self, value: Extent) -> Dim:
        dim = Dim(f"?slice{len(self.values)}")
        self.values[dim] = index.as_index(value)
        self.shape_env.bind(dim)
        return dim

    def general(self, unit: Unit, stage: Tensor) -> Tensor:
        """The unit's stage, with a Dim for each of its offsets that varies."""
        starts = {axis: dim for (owner, axis), dim in self._starts.items() if owner is unit}
        if not starts or not isinstance(read := stage.body, Load):
            return stage
        steps = unit.apply.attrs["steps"]
        at = tuple(
            starts[axis] + steps[axis] * stage.axes[axis] if axis in starts else position
            for axis, position in enumerate(read.args)
        )
        return Tensor(stage.name, stage.shape, stage.dtype, stage.axes, Load(read.source, at))
