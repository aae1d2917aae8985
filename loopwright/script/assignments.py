"""A script's assignments: to names, to several at once, and to items of arrays and lists."""

from __future__ import annotations

import ast
from typing import Any

from loopwright.compute_dag import Expr
from loopwright.compute_dag.expr import scalar
from loopwright.errors import InputError
from loopwright.script.builder import Variable
from loopwright.script.calls import Caller
from loopwright.script.values import Array, unified


class Assigner(Caller):
    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            if isinstance(variable := self.frame.names.get(target.id), Variable):
                self.builder.assign(variable, value)
            else:
                self.frame.names[target.id] = self.builder.hold(value, target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, list(self.builder.hold(tuple(self.items(value)))))
        elif isinstance(target, ast.Subscript):
            value = self.builder.hold(value)
            base, key = self.in_order([target.value, target.slice])
            self._set_item(base, key, value)
        else:
            raise InputError(f"`{ast.unparse(target)}` cannot be assigned to")

    def _unpack(self, targets: list[ast.expr], items: list[Any]) -> None:
        for place, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = len(items) - len(targets) + place + 1
                items[place:end] = [items[place:end]]
        if len(items) != len(targets):
            raise InputError(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self.bind(target.value if isinstance(target, ast.Starred) else target, item)

    def _set_item(self, base: Any, key: Any, value: Any) -> None:
        if isinstance(base, Array):
            part = self.builder.locate(base, key)
            if part.ndim:
                raise InputError(f"{base!r} is assigned one element at a time")
            self.aliases.require_unsliced(base, self.named_lists())
            self.builder.store(part.buffer, part.element().args, value)
            return
        if not isinstance(base, list):
            raise InputError(f"only arrays and lists have items to assign, not {base!r}")
        self.aliases.require_changeable(base, self.named_lists())
        if isinstance(key, Expr):
            position = self.builder.position(key, len(base), "a list")
            base[:] = [
                self.builder.hold(scalar.where(position == place, *unified(value, old)))
                for place, old in enumerate(base)
            ]
        else:
            base[key] = value

    def _do_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        value = self.builder.hold(value) if len(node.targets) > 1 else value
        for target in node.targets:
            self.bind(target, value)

    def _do_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.bind(node.target, self.evaluate(node.value))

    def _do_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Subscript):
            base = self.builder.hold(self.evaluate(node.target.value))
            key = self.builder.hold(self.evaluate(node.target.slice))
            old = self.builder.hold(self.subscript(base, key))
            new = self.operate(node.op, old, self.evaluate(node.value))
            self._set_item(base, key, self.builder.hold(new))
            return
        old, operand = self.in_order([node.target, node.value])
        if not isinstance(old, list):
            self.bind(node.target, self.operate(node.op, old, operand))
            return
        self.aliases.require_changeable(old, self.named_lists())
        if isinstance(node.op, ast.Add):
            operand = list(self.builder.hold(tuple(self.items(operand))))
        old[:] = self.operate(node.op, old, operand)
