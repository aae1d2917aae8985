"""A kernel's tensors while they are still being rearranged, before they become a ComputeDAG."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from loopwright.compute_dag import Axis, Expr, Extent, Load, Reduce, Tensor
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.rewrite import rebuild, substitute
from loopwright.compute_dag.serialize import distinct
from loopwright.graph.tracing.overflow import wrapping


@dataclass(eq=False)
class MutableStage:
    """A stage being edited. It computes `term`, reduced along `over`; an input has no term."""

    name: str
    dtype: str
    axes: tuple[Axis, ...]
    term: Expr | None = None
    reduction: str = ""
    over: tuple[Axis, ...] = ()
    constant: bool = False

    @property
    def shape(self) -> tuple[Extent, ...]:
        return tuple(index.as_extent(axis.extent) for axis in self.axes)

    @property
    def loads(self) -> list[Load]:
        return [] if self.term is None else self.term.loads()

    def rewrite(self, rule: Callable[[Expr], Expr]) -> None:
        if self.term is not None:
            self.term = rule(self.term)

    def element(self, at: Sequence[Expr]) -> Expr:
        """The expression that inlines a load of the stage. An index from data is still checked."""
        assert self.term is not None
        value = substitute(self.term, _changes(self.axes, at))
        for position, axis in zip(at, self.axes, strict=True):
            value = scalar.checked(position, axis.extent, value) if position.reads else value
        return value


def _changes(axes: Iterable[Axis], values: Iterable[Expr]) -> dict[Axis, Expr]:
    return {axis: value for axis, value in zip(axes, values, strict=True) if value is not axis}


def replace_loads(e: Expr, rule: Callable[[Load], Expr]) -> Expr:
    """Applies the rule once to each read, even where simplifying leaves nothing but that read."""
    done: dict[Expr, Expr] = {}
    for node in e.walk():
        args = tuple([done[arg] for arg in node.args])
        done[node] = (
            rule(Load(node.source, args)) if isinstance(node, Load) else rebuild(node, args)
        )
    return done[e]


def reachable(
    outputs: Sequence[MutableStage], stages: Sequence[MutableStage]
) -> list[MutableStage]:
    """The stages that the outputs need. Producers come before consumers in `stages`."""
    needed = set(outputs)
    for stage in reversed(stages):
        if stage in needed:
            needed.update(load.source for load in stage.loads)
    return [stage for stage in stages if stage in needed]


def inline_pointwise(
    outputs: Sequence[MutableStage], stages: Sequence[MutableStage]
) -> list[MutableStage]:
    """Folds each stage into its readers, where that computes no element twice."""
    # The stage that each one ends up in, and its indices there; None if it is stored.
    places: dict[MutableStage, tuple[MutableStage, tuple[Expr, ...]] | None] = dict.fromkeys(
        outputs
    )
    for stage in reversed(stages):
        if stage.term is None or stage.over:
            places[stage] = None
        if stage not in places:
            continue
        home, at = places[stage] or (stage, stage.axes)
        changes, size = _changes(stage.axes, at), index.product(home.shape)
        for load in stage.loads:
            place = home, tuple(substitute(position, changes) for position in load.args)
            once = not home.over and index.product(load.source.shape) == size
            if places.setdefault(load.source, place) != place or not once:
                places[load.source] = None

    def read(load: Load) -> Expr:
        source: MutableStage = load.source
        return source.element(load.args) if places.get(source) else load

    for stage in stages:
        stage.rewrite(lambda term: wrapping(replace_loads(term, read)))
    return reachable(outputs, stages)


def with_sizes(stages: Sequence[MutableStage], sizes: Mapping[Expr, Expr]) -> list[MutableStage]:
    """Copies of the stages, in which each key of `sizes` is replaced by its value."""
    made: dict[MutableStage, MutableStage] = {}
    for old in stages:
        axes: dict[Expr, Axis] = {
            a: Axis(a.name, replace_whole(a.extent, sizes), a.reduces, a.serial)
            for a in old.axes + old.over
        }
        new = made[old] = MutableStage(old.name, old.dtype, tuple(axes[a] for a in old.axes))
        new.reduction, new.over = old.reduction, tuple(axes[a] for a in old.over)
        new.constant = old.constant
        if old.term is not None:
            term = replace_whole(old.term, {**sizes, **axes})
            new.term = replace_loads(term, lambda load: Load(made[load.source], load.args))
    return list(made.values())


def replace_whole(e: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replaces subexpressions, all at once."""
    done: dict[Expr, Expr] = {}
    for node in e.walk():
        known = values.get(node)
        done[node] = rebuild(node, tuple([done[a] for a in node.args])) if known is None else known
    return done[e]


def freeze(stages: Sequence[MutableStage]) -> list[Tensor]:
    made: dict[MutableStage, Tensor] = {}
    for stage in stages:
        if stage.term is None:
            made[stage] = Tensor(stage.name, stage.shape, stage.dtype, constant=stage.constant)
            continue
        names = distinct(axis.name for axis in stage.axes + stage.over)
        fresh: dict[Expr, Axis] = {
            axis: Axis.fresh(name, axis.extent, axis.reduces)
            for axis, name in zip(stage.axes + stage.over, names, strict=True)
        }
        body = replace_whole(stage.term, fresh)
        body = replace_loads(body, lambda load: Load(made[load.source], load.args))
        if stage.over:
            body = Reduce(stage.reduction, body, tuple(fresh[axis] for axis in stage.over))
        axes = tuple(fresh[axis] for axis in stage.axes)
        made[stage] = Tensor(stage.name, stage.shape, stage.dtype, axes, body)
    return list(made.values())
