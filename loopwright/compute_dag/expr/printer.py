"""Expressions as text that reads like Python."""

from __future__ import annotations

import numpy as np

from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.expr.nodes import Const, Expr, Load, Op, Reduce, Sum, Var

_COMPARE, _ADD, _MUL, _UNARY, _ATOM = 1, 6, 7, 8, 9
_INFIX = {
    **{
        op: (text, _COMPARE) for op, text in {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items()
    },
    "or": ("|", 2),
    "xor": ("^", 3),
    "and": ("&", 4),
    "shl": ("<<", 5),
    "shr": (">>", 5),
    "add": ("+", _ADD),
    "sub": ("-", _ADD),
    "mul": ("*", _MUL),
    "product": ("*", _MUL),
    "div": ("/", _MUL),
    "floordiv": ("//", _MUL),
    "mod": ("%", _MUL),
}
_LONGEST = 600  # shared operands print once per use, so the full text can grow exponentially


def show(e: Expr) -> str:
    texts: dict[Expr, tuple[str, int]] = {}
    for node in e.walk():
        text, level = _show_node(node, [texts[arg] for arg in node.args])
        texts[node] = (text, level) if len(text) <= _LONGEST else (text[:_LONGEST] + "...", 0)
    return texts[e][0]


def _wrap(shown: tuple[str, int], level: int) -> str:
    return shown[0] if shown[1] >= level else f"({shown[0]})"


def _show_node(node: Expr, args: list[tuple[str, int]]) -> tuple[str, int]:
    listed = ", ".join(text for text, _ in args)
    if isinstance(node, Const):
        value = np.dtype(node.dtype).type(node.value) if node.dtype in FLOATS else node.value
        return str(value), _UNARY if node.value < 0 else _ATOM
    if isinstance(node, Var):
        return node.name, _ATOM
    if isinstance(node, Load):
        return f"{node.source.name}[{listed or '()'}]", _ATOM
    if isinstance(node, Reduce):
        loops = " ".join(f"for {axis.name} in range({axis.extent})" for axis in node.axes)
        return f"{node.op}({listed} {loops})", _ATOM
    if isinstance(node, Sum):
        return _show_sum(node, args)
    assert isinstance(node, Op)
    if node.op in _INFIX:
        symbol, level = _INFIX[node.op]
        if node.op == "product":
            return " * ".join(sorted(_wrap(arg, level + 1) for arg in args)), level
        left = _wrap(args[0], level + (level == _COMPARE))
        return f"{left} {symbol} {_wrap(args[1], level + 1)}", level
    if node.op in ("neg", "not"):
        return ("-" if node.op == "neg" else "~") + _wrap(args[0], _UNARY), _UNARY
    return f"{node.dtype if node.op == 'cast' else node.op}({listed})", _ATOM


def _show_sum(node: Sum, args: list[tuple[str, int]]) -> tuple[str, int]:
    pairs = zip(node.coefficients, args, strict=True)
    pieces = [
        (factor < 0, _wrap(arg, _MUL) + (f" * {abs(factor)}" if abs(factor) != 1 else ""))
        for factor, arg in sorted(pairs, key=lambda pair: (pair[0] < 0, -abs(pair[0]), pair[1]))
    ]
    if node.constant:
        leads = node.constant > 0 and pieces[0][0]
        pieces.insert(0 if leads else len(pieces), (node.constant < 0, str(abs(node.constant))))
    negative, text = pieces[0]
    if negative:
        text = f"-({text})" if " " in text else f"-{text}"
    for negative, piece in pieces[1:]:
        text += f" {'-' if negative else '+'} {piece}"
    return text, _ADD if len(pieces) > 1 else _MUL
