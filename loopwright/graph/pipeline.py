"""The graph passes in order, from a traced module to one that computes by calling kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from loopwright.compute_dag import Expr, Extent
from loopwright.compute_dag.expr.rewrite import substitute, substitute_extent
from loopwright.errors import InputError
from loopwright.graph import ir
from loopwright.graph.fusion.extraction import Subgraph, extract
from loopwright.graph.fusion.groups import FusionPlan, Group
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ir.types import TupleType
from loopwright.graph.passes.inlining import inline_functions
from loopwright.graph.passes.rewriter import Rewriter
from loopwright.graph.passes.rewrites import PERMITTED_NARROWING, rewrites
from loopwright.graph.passes.storage16 import store_in_16_bits
from loopwright.graph.passes.tied_weights import share_tied_weights
from loopwright.graph.passes.verifier import verify
from loopwright.graph.tracing import builder
from loopwright.system import dump

Pass = Callable[[ir.Module], ir.Module]


def prepare(
    module: ir.Module,
    opt_level: int = 2,
    *,
    exact: bool = False,
    last: Pass | None = None,
    choices: Collection[str] = (),
) -> ir.Module:
    """Level 0 makes a kernel of each operator, 1 inlines and fuses, and 2 also rewrites.

    With `exact`, no operator takes the narrower arithmetic that the model's file permits.
    `last` is a pass to run after the rewrites, such as the one that follows a plan.
    `choices` are those of a plan: rewrites to leave out or to add.
    The result depends on nothing else, so tuning and compiling see the same kernels.
    """
    if type(opt_level) is not int or opt_level not in (0, 1, 2):
        raise InputError(f"opt_level must be 0, 1 or 2, not {opt_level!r}")

    def make_kernels(module: ir.Module) -> ir.Module:
        return _KernelMaker(module, fuse=opt_level >= 1).run(final=True)

    passes: list[Pass] = [inline_functions] if opt_level >= 1 else []
    if opt_level >= 2:
        passes += [*rewrites(choices), *(() if exact else PERMITTED_NARROWING)]
    passes += [last] if last else []
    passes += [store_in_16_bits, share_tied_weights] if opt_level >= 2 else []
    dump.write("graph", "as traced", module.__str__)
    verify(module, after="tracing")
    for step in (*passes, make_kernels):
        if (result := step(module)) is not module:
            module = result
            dump.write("graph", f"after {step.__name__}", module.__str__)
            verify(module, after=step.__name__)
    return module


class _KernelMaker(Rewriter):
    def __init__(self, module: ir.Module, fuse: bool) -> None:
        super().__init__(module)
        self.fuse = fuse
        self.kernels: dict[Hashable, ir.Kernel] = {}

    def copy_nodes(self, block: Block) -> Node:
        scope = self.scopes[block.home] = builder.current()
        plan = FusionPlan(block, self.users, self.fuse)
        groups = {unit.group for unit in plan.units.values() if unit.group is not None}
        ends = {max((u.node for u in g.members), key=plan.places.__getitem__): g for g in groups}
        for old in block.nodes:
            unit = plan.units.get(old)
            if old in ends:
                self._call_kernel(ends[old], plan)
            elif unit is not None:
                if unit.group is None and not unit.lazy:
                    args = (self.new(unit.apply.args[0]),)
                    view = ir.View(type=self.type_of(old.type), args=args, name=old.name)
                    self.made[old] = scope.emit(view)
            elif not isinstance(old, ir.Apply):
                self.made[old] = self.copy(old)
            elif (routine := old.computation.routine) is not None:
                call = ir.RoutineCall(
                    type=self.type_of(old.type),
                    args=tuple(map(self.new, old.args)),
                    name=old.name,
                    routine=routine,
                    sizes=tuple(map(self.extent, old.computation.routine_sizes)),
                )
                self.made[old] = scope.emit(call)
        return self.new(block.result)

    def _call_kernel(self, group: Group, plan: FusionPlan) -> None:
        scope, subgraph = builder.current(), Subgraph(group, plan)
        if not subgraph.outputs:
            return
        if (key := ("kernel", subgraph.key)) not in scope.memo:
            made = extract(subgraph, scope.shape_env)
            if (workload := made.dag.workload_key) not in self.kernels:
                self.kernels[workload] = ir.Kernel(subgraph.name, made.dag)
                dump.write("dag", subgraph.name, made.dag.__str__)
            scope.memo[key] = self.kernels[workload], made
        kernel, made = scope.memo[key]
        types = tuple(self.type_of(unit.node.type) for unit in subgraph.outputs)
        anchor = max(group.members, key=lambda unit: unit.pattern)
        call = ir.KernelCall(
            type=types[0] if len(types) == 1 else TupleType(types),
            args=tuple(self.new(subgraph.inputs[place][0]) for place in made.places),
            name=anchor.apply.name,
            kernel=kernel,
            sizes=tuple(map(self.extent, made.sizes)),
        )
        scope.emit(call)
        results = (call,) if len(types) == 1 else builder.fields(call)
        self.made.update(zip((unit.node for unit in subgraph.outputs), results, strict=True))


@dataclass(frozen=True)
class KernelUse:
    kernel: ir.Kernel
    #: For each place that calls it, the DAG's dims in terms of the Dims of the model's inputs.
    #: Any other Dim there is a size that only a run can tell.
    calls: list[tuple[Extent, ...]] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)  # the name of each such place, if it has one


def kernels_of(prepared: ir.Module) -> list[KernelUse]:
    """Each distinct kernel of a prepared module, in the order of first use."""
    uses: dict[ir.Kernel, KernelUse] = {}
    defined: dict[Expr, Expr] = {}
    for function in functions_of(prepared):
        for node in nodes_in(function.body):
            if isinstance(node, ir.Define) and node.dim.name.startswith("?"):
                value = substitute(node.value, defined)
                if sum(1 for _ in value.walk()) <= builder.SMALL:
                    defined[node.dim] = value
            elif isinstance(node, ir.KernelCall):
                sizes = tuple(substitute_extent(size, defined) for size in node.sizes)
                use = uses.setdefault(node.kernel, KernelUse(node.kernel))
                use.calls.append(sizes)
                use.layers.extend(filter(None, [node.name]))
    return list(uses.values())
