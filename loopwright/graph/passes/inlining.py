"""Inlining, so that fusion and shapes see through calls."""

from __future__ import annotations

from collections import Counter

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.traversal import blocks_in, functions_of, nodes_in, used_in, whole_of
from loopwright.graph.passes.rewriter import Rewriter
from loopwright.graph.tracing import builder

_SMALL = 64  # nodes, its callees' included; a larger function is inlined only if it is used once
_MAX_DEPTH = 16


def inline_functions(module: ir.Module) -> ir.Module:
    chosen = _choose(module)
    return _Inliner(module, chosen).run() if chosen else module


def _choose(module: ir.Module) -> set[ir.Function]:
    functions = functions_of(module)
    refers = {f: [n for n in used_in(f.body) if isinstance(n, ir.Function)] for f in functions}
    uses = Counter(callee for callees in refers.values() for callee in callees)
    sizes = {function: sum(1 for _ in nodes_in(function.body)) for function in functions}
    chosen = set()
    for function in reversed(functions[1:]):
        if not _reaches(function, function, refers):
            sizes[function] += sum(sizes[callee] for callee in refers[function])
            if sizes[function] <= _SMALL or uses[function] == 1:
                chosen.add(function)
    return chosen


def _reaches(
    start: ir.Function, goal: ir.Function, refers: dict[ir.Function, list[ir.Function]]
) -> bool:
    seen: set[ir.Function] = set()
    pending = list(refers[start])
    while pending and goal not in seen:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            pending += refers[function]
    return goal in seen


class _Inliner(Rewriter):
    def __init__(self, module: ir.Module, chosen: set[ir.Function]) -> None:
        super().__init__(module)
        self.chosen = chosen
        self.depth = 0
        self.replaced: set[Node] = set()  # calls and parameters whose sizes are now known
        self.owners = {b.home: f for f in functions_of(module) for b in blocks_in(f.body)}

    def visit(self, node: Node) -> Node | None:
        if isinstance(node, ir.Measure) and whole_of(node.args[0]) in self.replaced:
            size = builder.simplify(self.new(node.args[0]).shape[node.axis])
            if builder.current().shape_env.knows(size):
                self.sizes[node.dim] = size
                return node
        if isinstance(node, ir.Call) and node.args[0] in self.chosen and self.depth < _MAX_DEPTH:
            assert isinstance(node.args[0], ir.Function)
            self.replaced.update((node, *node.args[0].body.parameters))
            return self._inline(node.args[0], [self.new(arg) for arg in node.args[1:]])
        return None

    def _inline(self, callee: ir.Function, args: list[Node]) -> Node:
        # Closures defined in the callee are made anew for each copy of it.
        homes = {block.home for block in blocks_in(callee.body)}
        local = [f for f in self.captured if self._is_within(f, homes) and self.captured[f]]
        outer_sizes, self.sizes = self.sizes, dict(self.sizes)
        self.rename_dims(callee)
        self.made.update(zip(callee.body.parameters, args, strict=True))
        self.depth += 1
        result = self.copy_nodes(callee.body)
        self.depth -= 1
        self.sizes = outer_sizes
        for function in local:
            self.made.pop(function, None)
        return result

    def _is_within(self, function: ir.Function, homes: set[object]) -> bool:
        owners = self.owners
        while function.outer not in homes and function.outer in owners:
            function = owners[function.outer]
        return function.outer in homes
