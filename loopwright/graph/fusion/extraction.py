"""From a fused group to a ComputeDAG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from loopwright.compute_dag import Axis, ComputeDAG, Const, Dim, Expr, Extent, Load, Reduce, Tensor
from loopwright.compute_dag.evaluate import guarded_nodes
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.prover import Facts, facts_of, proves, running
from loopwright.compute_dag.expr.rewrite import substitute, transform
from loopwright.graph import ir
from loopwright.graph.fusion import mutable_stages
from loopwright.graph.fusion.groups import FusionPlan, Group, Unit, is_literal
from loopwright.graph.fusion.mutable_stages import MutableStage
from loopwright.graph.fusion.normalize import normalize
from loopwright.graph.fusion.offsets import Offsets
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import Shape, dims_in
from loopwright.graph.tracing.operator import Pattern
from loopwright.graph.tracing.shape_environment import ShapeEnv


@dataclass(frozen=True)
class Extracted:
    dag: ComputeDAG
    places: tuple[int, ...]  # of the DAG's inputs, among the group's
    sizes: tuple[Extent, ...]  # of the DAG's dims


class Subgraph:
    """What a group computes, apart from where its inputs come from."""

    def __init__(self, group: Group, plan: FusionPlan) -> None:
        self.inputs: list[tuple[Node, Shape]] = []  # an input may be seen in several shapes
        self.units: list[Unit] = []
        self.refs: dict[Node, tuple[str, int] | Const] = {}
        for member in sorted(group.members, key=lambda unit: plan.places[unit.node]):
            self._add(member, plan)
        self.outputs = sorted(group.outputs, key=lambda unit: plan.places[unit.node])
        self.offsets = plan.offsets[group]

    def _add(self, unit: Unit, plan: FusionPlan) -> None:
        for operand in unit.operands:
            if operand not in self.refs:
                self._add_operand(operand, plan)
        self.refs[unit.node] = ("unit", len(self.units))
        self.units.append(unit)

    def _add_operand(self, node: Node, plan: FusionPlan) -> None:
        passed, root = plan.chain(node)
        inside = any(unit.node is root for unit in self.units)
        if root is None or inside or any(step.pattern is not Pattern.VIEW for step in passed):
            self._add(passed[0], plan)
        elif isinstance(root, ir.Constant) and is_literal(root):
            self.refs[node] = Const(root.array.item(), root.dtype)
        else:
            self.refs[node] = ("input", len(self.inputs))
            self.inputs.append((root, node.shape))

    @property
    def key(self) -> Hashable:
        units = [(u.tensor, u.lazy, *(self.refs[o] for o in u.operands)) for u in self.units]
        inputs = [(isinstance(node, ir.Constant), shape) for node, shape in self.inputs]
        return tuple(units), tuple(inputs), tuple(self.refs[u.node] for u in self.outputs)

    @property
    def name(self) -> str:
        names = dict.fromkeys(unit.apply.op.name for unit in self.units if not unit.lazy)
        return "_".join(list(names)[:5])


def extract(subgraph: Subgraph, shape_env: ShapeEnv) -> Extracted:
    """The group's DAG. `shape_env` holds what the guards before the kernel say about sizes."""
    offsets = Offsets(subgraph.offsets, shape_env)
    built = _StageBuilder(subgraph, offsets)
    outputs = [built.made[subgraph.refs[unit.node]] for unit in subgraph.outputs]
    stages = mutable_stages.inline_pointwise(outputs, built.stages)
    normalize(stages)
    stages = mutable_stages.reachable(outputs, stages)
    final, sizes, facts = _with_own_dims(stages, offsets.shape_env)
    tensors = dict(zip(stages, mutable_stages.freeze(final), strict=True))
    places = tuple(place for place, stage in enumerate(built.inputs) if stage in tensors)
    listed = [tensors[stage] for stage in (*(built.inputs[p] for p in places), *outputs)]
    dag = ComputeDAG(listed, requires=[fact >= 0 for fact in facts], stray_reads="check")
    values = [substitute(sizes[dim], offsets.values) for dim in dag.dims]
    return Extracted(dag, places, tuple(map(index.as_extent, values)))


class _StageBuilder:
    """Builds a group's stages, with its views, transposes and slices inlined into their readers."""

    def __init__(self, subgraph: Subgraph, offsets: Offsets) -> None:
        self.shape_env = offsets.shape_env
        self.inputs = [self._input(i, *pair) for i, pair in enumerate(subgraph.inputs)]
        self.stages = list(self.inputs)
        self.made: dict[Hashable, MutableStage] = {
            ("input", i): d for i, d in enumerate(self.inputs)
        }
        self.lazy: set[MutableStage] = set()
        applies: dict[Node, dict[Tensor, MutableStage | Const]] = {}
        for place, unit in enumerate(subgraph.units):
            computation = unit.apply.computation
            sources = applies.setdefault(unit.apply, {})
            for tensor, arg in zip(computation.inputs, unit.apply.args, strict=True):
                if (ref := subgraph.refs.get(arg)) is not None and arg in unit.operands:
                    sources[tensor] = ref if isinstance(ref, Const) else self.made[ref]
            for computed in computation.stages:
                if computed not in sources and all(t in sources for t in computed.inputs):
                    sources[computed] = self._stage(offsets.general(unit, computed), sources)
            stage = sources[unit.tensor]
            assert isinstance(stage, MutableStage)
            self.made["unit", place] = stage
            if unit.lazy:
                self.lazy.add(stage)

    def _axis(self, name: str, extent: Extent, place: int, reduces: bool = False) -> Axis:
        # Stages of one shape share their axes, so inlining one into the next costs nothing.
        return Axis(name, self.shape_env.simplify(extent), reduces, -1 - place)

    def _input(self, place: int, node: Node, shape: Shape) -> MutableStage:
        axes = tuple(self._axis("i", extent, i) for i, extent in enumerate(shape))
        constant = isinstance(node, ir.Constant) and all(isinstance(a.extent, Const) for a in axes)
        return MutableStage(
            f"{'w' if constant else 'x'}{place}", node.dtype, axes, constant=constant
        )

    def _stage(self, computed: Tensor, sources: dict[Tensor, MutableStage | Const]) -> MutableStage:
        axes: dict[Expr, Axis] = {
            axis: self._axis(axis.name, axis.extent, place, axis.reduces)
            for place, axis in enumerate(computed.axes + computed.reduce_axes)
        }

        def rule(node: Expr) -> Expr:
            if not isinstance(node, Load):
                return axes[node] if node in axes else self.shape_env.simplify_node(node)
            if isinstance(node.source, MutableStage):  # already rewritten
                return node
            source = sources[node.source]
            if isinstance(source, MutableStage):
                return source.element(node.args) if source in self.lazy else Load(source, node.args)
            value: Expr = source
            for position in node.args:
                value = scalar.checked(position, index.ONE, value) if position.reads else value
            return value

        assert computed.body is not None
        stage = MutableStage(
            computed.name, computed.dtype, tuple(axes[axis] for axis in computed.axes)
        )
        term = computed.body
        if isinstance(term, Reduce):
            stage.reduction, stage.over = term.op, tuple(axes[axis] for axis in term.axes)
            term = term.args[0]
        stage.term = transform(term, rule)
        self.stages.append(stage)
        return stage


def _unproved(stages: Sequence[MutableStage], facts: Facts) -> Counter[tuple[int, int, int]]:
    """Counts, by reader, source and axis, the indices that cannot be proved to be in range."""
    found: Counter[tuple[int, int, int]] = Counter()
    for reader, stage in enumerate(stages):
        always = running(stage.axes + stage.over) + facts
        for load, guards in guarded_nodes(stage.term) if stage.term is not None else ():
            if isinstance(load, Load):
                given = always + tuple(fact for guard in guards for fact in facts_of(guard))
                for place, (at, axis) in enumerate(zip(load.args, load.source.axes, strict=True)):
                    if not (at.reads or proves((at >= 0) & (at < axis.extent), given)):
                        found[reader, stages.index(load.source), place] += 1
    return found


def _families(extents: Sequence[Expr]) -> list[list[Expr]]:
    """The compound extents. Those with the same terms (n * 8, n * 8 + 2) get symbols together or
    not at all, so that a schedule never loses sight of how they are related."""
    families: dict[frozenset[Expr], list[Expr]] = {}
    for extent in dict.fromkeys(e for e in extents if e.args):
        families.setdefault(frozenset(index.terms_of(extent)[0]), []).append(extent)
    return list(families.values())


def _with_own_dims(
    stages: list[MutableStage], shape_env: ShapeEnv
) -> tuple[list[MutableStage], dict[Expr, Expr], Facts]:
    """The stages with Dims renamed d0, d1, ..., each Dim's value, and the DAG's preconditions."""
    extents = [axis.extent for stage in stages for axis in stage.axes + stage.over]
    terms = [stage.term for stage in stages if stage.term is not None]
    if not (dims := dims_in([*extents, *terms])):
        return stages, {}, ()
    facts: Facts = ()
    if unproved := _unproved(stages, ()):
        facts = shape_env.facts_about(dims)
        unproved = _unproved(stages, facts)
        for fact in facts:
            fewer = tuple(other for other in facts if other is not fact)
            facts = fewer if _unproved(stages, fewer) <= unproved else facts
    meanings: dict[Expr, Expr] = {}
    for family in _families(extents):
        symbols = {e: Dim(f"?extent{len(meanings) + place}") for place, e in enumerate(family)}
        trial = mutable_stages.with_sizes(stages, symbols)
        if _unproved(trial, facts) <= unproved:
            stages = trial
            meanings.update((symbol, extent) for extent, symbol in symbols.items())
    extents = [axis.extent for stage in stages for axis in stage.axes + stage.over]
    terms = [stage.term for stage in stages if stage.term is not None]
    dims = dims_in([*extents, *terms, *facts])
    names: dict[Expr, Expr] = {dim: Dim(f"d{place}") for place, dim in enumerate(dims)}
    sizes = {new: meanings.get(old, old) for old, new in names.items()}
    return (
        mutable_stages.with_sizes(stages, names),
        sizes,
        tuple(mutable_stages.replace_whole(f, names) for f in facts),
    )
