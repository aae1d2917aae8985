"""The front passes: from a traced module to one in which all computing is done by kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from importlib import import_module

from loopwright.compute_dag import Expr, Extent
from loopwright.compute_dag.expr.rewrite import substitute, substitute_extent
from loopwright.errors import InputError
from loopwright.graph import ir
from loopwright.graph.fusion.extraction import Wiring, extract
from loopwright.graph.fusion.groups import Group, Plan
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ir.types import TupleType
from loopwright.graph.passes.inlining import inline_functions
from loopwright.graph.passes.rewriter import Rewriter
from loopwright.graph.tracing import builder

Pass = Callable[[ir.Module], ir.Module]


def prepare(module: ir.Module, opt_level: int = 2) -> ir.Module:
    """Level 0 makes a kernel of each operator, 1 inlines and fuses, and 2 also rewrites.

    The result depends on neither records nor sizes, so tuning and compiling see the same kernels.
    """
    if type(opt_level) is not int or opt_level not in (0, 1, 2):
        raise InputError(f"opt_level must be 0, 1 or 2, not {opt_level!r}")
    passes: list[Pass] = []
    if opt_level >= 1:
        passes.append(inline_functions)
    if opt_level >= 2:
        passes += import_module("loopwright.graph.passes.rewrites").REWRITES
    for step in passes:
        module = step(module)
    return _KernelMaker(module, fuse=opt_level >= 1).run(final=True)


class _KernelMaker(Rewriter):
    def __init__(self, module: ir.Module, fuse: bool) -> None:
        super().__init__(module)
        self.fuse = fuse
        self.kernels: dict[Hashable, ir.Kernel] = {}

    def copy_nodes(self, block: Block) -> Node:
        scope = self.scopes[block.home] = builder.current()
        plan = Plan(block, self.users, self.fuse)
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
            elif (routine := old.definition.routine) is not None:
                call = ir.RoutineCall(
                    type=self.type_of(old.type),
                    args=tuple(map(self.new, old.args)),
                    name=old.name,
                    routine=routine,
                    sizes=tuple(map(self.extent, old.definition.routine_sizes)),
                )
                self.made[old] = scope.emit(call)
        return self.new(block.result)

    def _call_kernel(self, group: Group, plan: Plan) -> None:
        scope, wiring = builder.current(), Wiring(group, plan)
        if not wiring.outputs:
            return
        if (key := ("kernel", wiring.key)) not in scope.memo:
            made = extract(wiring, scope.known)
            kernel = self.kernels.setdefault(
                made.dag.workload_key, ir.Kernel(wiring.name, made.dag)
            )
            scope.memo[key] = kernel, made
        kernel, made = scope.memo[key]
        types = tuple(self.type_of(unit.node.type) for unit in wiring.outputs)
        anchor = max(group.members, key=lambda unit: unit.pattern)
        call = ir.KernelCall(
            type=types[0] if len(types) == 1 else TupleType(types),
            args=tuple(self.new(wiring.inputs[place][0]) for place in made.places),
            name=anchor.apply.name,
            kernel=kernel,
            sizes=tuple(map(self.extent, made.sizes)),
        )
        scope.emit(call)
        results = (call,) if len(types) == 1 else builder.fields(call)
        self.made.update(zip((unit.node for unit in wiring.outputs), results, strict=True))


@dataclass(frozen=True)
class KernelUse:
    kernel: ir.Kernel
    #: For each place that calls it, the DAG's dims in terms of the Dims of the model's inputs.
    #: Any other Dim there is a size that only a run can tell.
    calls: list[tuple[Extent, ...]] = field(default_factory=list)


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
                uses.setdefault(node.kernel, KernelUse(node.kernel)).calls.append(sizes)
    return list(uses.values())
