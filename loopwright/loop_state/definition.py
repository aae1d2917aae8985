"""What a stage computes, apart from how its loops are arranged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from loopwright.compute_dag import Axis, ComputeDAG, Expr, Extent, Load, Reduce
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.rewrite import replace_loads, substitute
from loopwright.compute_dag.serialize import distinct


class Ref(NamedTuple):
    """What a load reads at this level: an input or a stage, by name."""

    name: str
    dtype: str


@dataclass(frozen=True, eq=False)
class Definition:
    """`name[axes] = term`, or the `reduction` of `term` over `reduce_axes`."""

    name: str
    axes: tuple[Axis, ...]
    term: Expr
    reduce_axes: tuple[Axis, ...] = ()
    reduction: str | None = None
    role: str = "compute"  # or the step that made it: "pack", "winograd", ...
    rounded_to: str | None = None  # the dtype of a reduction's result, if narrower than its terms

    @property
    def dtype(self) -> str:
        return self.rounded_to or self.term.dtype

    @cached_property
    def ref(self) -> Ref:
        return Ref(self.name, self.dtype)

    @cached_property
    def shape(self) -> tuple[Extent, ...]:
        return tuple(index.as_extent(axis.extent) for axis in self.axes)

    @cached_property
    def all_axes(self) -> dict[str, Axis]:
        return {axis.name: axis for axis in self.axes + self.reduce_axes}

    @cached_property
    def loads(self) -> list[Load]:
        return self.term.loads()

    @cached_property
    def reads(self) -> dict[str, list[Load]]:
        """The distinct loads of each source."""
        found: dict[str, list[Load]] = {}
        for load in self.loads:
            found.setdefault(load.source.name, []).append(load)
        return found

    @cached_property
    def is_static(self) -> bool:
        """Whether it depends on no run-time size."""
        exprs = [self.term, *(axis.extent for axis in self.all_axes.values())]
        return all(isinstance(var, Axis) for e in exprs for var in e.vars)

    def at(self, *indices: Expr) -> Load:
        return Load(self.ref, indices)

    def with_term(self, term: Expr) -> Definition:
        return replace(self, term=term)


def named_axes(
    extents: list[tuple[str, Extent]], reduced: list[tuple[str, Extent]] | None = None
) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Spatial and reduce axes with distinct names, free of the marks that loop names use."""
    pairs = extents + (reduced or [])
    names = distinct(name.replace(".", "_").replace("@", "_") or "i" for name, _ in pairs)
    axes = [Axis(names[i], extent, i >= len(extents)) for i, (_, extent) in enumerate(pairs)]
    return tuple(axes[: len(extents)]), tuple(axes[len(extents) :])


def definitions_of(dag: ComputeDAG) -> list[Definition]:
    refs = {tensor: Ref(name, tensor.dtype) for tensor, name in dag.names.items()}
    found = []
    for tensor in dag.computed:
        body = dag.bodies[tensor]
        axes, reduce_axes = named_axes(
            [(axis.name, axis.extent) for axis in tensor.axes],
            [(axis.name, axis.extent) for axis in tensor.reduce_axes],
        )
        reduction = body.op if isinstance(body, Reduce) else None
        renamed = dict(zip(tensor.axes + tensor.reduce_axes, axes + reduce_axes, strict=True))
        term = substitute(body.args[0] if reduction else body, renamed)
        term = replace_loads(term, lambda load: Load(refs[load.source], load.args))
        term = without_unit_axes(term, axes + reduce_axes)
        found.append(Definition(refs[tensor].name, axes, term, reduce_axes, reduction))
    return found


def without_unit_axes(term: Expr, axes: tuple[Axis, ...]) -> Expr:
    units: Mapping[Axis, int] = {axis: 0 for axis in axes if axis.extent is index.ONE}
    return substitute(term, units) if units else term
