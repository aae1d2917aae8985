"""Passes as copies of a module, in which `visit` may build something else for any node."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from loopwright.compute_dag import Dim, Expr, Extent
from loopwright.compute_dag.expr.rewrite import substitute, substitute_extent
from loopwright.errors import InternalError
from loopwright.graph import ir
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.traversal import captures, nodes_in, users_of
from loopwright.graph.ir.types import Type, dims_in, map_extents
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.base_operator import from_elements, map_attribute
from loopwright.graph.tracing.builder import Scope, current
from loopwright.graph.tracing.dead_code import remove_dead_code
from loopwright.graph.tracing.folding import object_array
from loopwright.graph.tracing.shape_environment import negation
from loopwright.graph.tracing.type_check import alike


class Rewriter:
    """Visits the nodes of each block in order, with the scope of the new block open.

    Match patterns on the old nodes, and build from `self.new(old)` with the ordinary operators.
    Constants are folded, equal nodes are shared, and what ends up unused is removed.
    """

    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.made: dict[Node, Node] = {}
        self.sizes: dict[Expr, Extent] = {}  # old Dims that have another value in the copy
        self.scopes: dict[object, Scope] = {}  # by the home of the old block

    @cached_property
    def users(self) -> dict[Node, list[Node | Block]]:
        """In the old module: each use of a value, by a node or as the result of a block."""
        return users_of(self.module)

    def run(self, *, final: bool = False) -> ir.Module:
        with builder.numbering(self.module.unknowns):
            main = self.new(self.module.main)
            assert isinstance(main, ir.Function)
            module = replace(self.module, main=main, unknowns=next(builder.serials()))
        return remove_dead_code(module, final=final)

    def visit(self, node: Node) -> Node | None:
        """The node's replacement, of the same type; None copies it."""
        return None

    def new(self, old: Node) -> Node:
        """What stands for an earlier node, a constant or a function in the copy."""
        if isinstance(old, ir.Constant):
            return old
        if isinstance(old, ir.Function) and old not in self.made:
            self._copy_function(old)
        return self.made[old]

    @cached_property
    def captured(self) -> dict[ir.Function, list[Node | Dim]]:
        return captures(self.module)

    def _copy_function(self, old: ir.Function) -> None:
        # `replace` cannot copy the body, which is set late.
        function = self.made[old] = ir.Function(
            type=old.type, name=old.name, signature=old.signature, returns=old.returns
        )
        is_closure = old is not self.module.main and self.captured[old]
        parent = self.scopes[old.outer] if is_closure else None
        outer_sizes, self.sizes = self.sizes, dict(self.sizes) if parent else {}
        if parent and (self.sizes or any(map(parent.shape_env.knows, old.generic))):
            self.rename_dims(old)
        function.outer = parent and parent.home
        function.generic = frozenset(dims_in(map(self.extent, old.generic)))
        function.signature = tuple(map(self.type_of, old.signature))
        function.returns = old.returns and self.type_of(old.returns)
        function.body = self.copy_block(old.body, Scope(parent))
        self.sizes = outer_sizes

    def rename_dims(self, old: ir.Function) -> None:
        """Gives new names to the Dims that a function binds, so that they hide no others."""
        for dim in (
            *sorted(old.generic, key=str),
            *(d for node in nodes_in(old.body) for d in node.binds),
        ):
            self.sizes[dim] = builder.fresh_dim()

    def copy_block(self, block: Block, scope: Scope) -> Block:
        scope.rewriting = True
        with scope:
            for old in block.parameters:
                self.made[old] = scope.parameter(replace(old, type=self.type_of(old.type)))
            return scope.finish(self.copy_nodes(block))

    def copy_nodes(self, block: Block) -> Node:
        """Adds the block's nodes to the open scope, and returns its result."""
        self.scopes[block.home] = current()
        for old in block.nodes:
            with builder.named(old.name):
                if (node := self.visit(old)) is None:
                    node = self.copy(old)
                elif not alike(node.type, old.type):
                    raise InternalError(f"{type(self).__name__} replaced {old!r} by {node!r}")
            self.made[old] = node
        return self.new(block.result)

    def expr(self, e: Expr) -> Expr:
        return substitute(e, {v: self.sizes[v] for v in e.vars if v in self.sizes})

    def extent(self, e: Extent) -> Extent:
        if not isinstance(e, Expr):
            return e
        return substitute_extent(e, {v: self.sizes[v] for v in e.vars if v in self.sizes})

    def type_of(self, type_: Type) -> Type:
        return map_extents(type_, self.extent) if self.sizes else type_

    def copy(self, old: Node) -> Node:
        """The node, on the new versions of its operands."""
        scope, args = current(), tuple([self.new(arg) for arg in old.args])
        changes: dict[str, Any] = {}
        match old:
            case ir.Apply():
                return self._copy_apply(old, args)
            case ir.Field():
                return builder.field(args[0], old.position)
            case ir.Tuple():
                return builder.make_tuple(args)
            case ir.Check():
                return self._copy_check(old)
            case ir.Define():
                changes = {"value": self.expr(old.value)}
                scope.memo["define", changes["value"]] = self.extent(old.dim)
            case ir.If():
                test = self.expr(old.condition)
                branches = Scope(scope), Scope(scope)
                branches[0].shape_env.learn(test)
                branches[1].shape_env.learn(negation(test))
                then, otherwise = map(self.copy_block, old.blocks, branches)
                changes = {"condition": test, "then": then, "otherwise": otherwise}
            case ir.Match():
                changes = {"cases": tuple(self.copy_block(b, Scope(scope)) for b in old.cases)}
            case ir.KernelCall() | ir.RoutineCall():
                changes = {"sizes": tuple(map(self.extent, old.sizes))}
        if old.binds:
            changes["dim"] = self.extent(old.binds[0])
        return scope.emit(replace(old, type=self.type_of(old.type), args=args, **changes))

    def _copy_check(self, old: ir.Check) -> Node:
        scope, test = current(), self.expr(old.condition)
        node = replace(old, condition=test, values=tuple(map(self.expr, old.values)))
        if test is old.condition or not scope.shape_env.holds(test):
            scope.emit(node)
            scope.shape_env.learn(test)
        return node

    def _copy_apply(self, old: ir.Apply, args: tuple[Node, ...]) -> Node:
        computation, attrs = old.computation, old.attrs
        if self.sizes and any(dim in self.sizes for dim in computation.dims):
            computation = computation.with_sizes(self.expr)
            attrs = {name: map_attribute(value, self.extent) for name, value in attrs.items()}
        if old.elements is not None:
            elements = [self.expr(e) for e in old.elements.flat]
            return from_elements(object_array(elements, old.elements.shape), old.dtype)
        result: Node | tuple[Node, ...] = old.op.emit(args, attrs, computation)
        return builder.make_tuple(result) if isinstance(result, tuple) else result
