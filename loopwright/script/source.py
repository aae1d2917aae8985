"""Finding a Python function's syntax tree."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import sys
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from loopwright.errors import InputError

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_TESTS_EQUALITY = {("COMPARE_OP", "=="), ("COMPARE_OP", "!=")}


def definition_of(fn: FunctionType) -> Definition | None:
    """The function's syntax tree; None if it has no source, as when `exec` made it."""
    code = fn.__code__
    linecache.lazycache(code.co_filename, fn.__globals__)  # a module may come from a zip file
    return _definition(code, code.co_filename)


def require_straight(fn: FunctionType) -> None:
    """Python refuses to branch on a run-time value, except that it takes `a == b` to ask whether
    they are the same expression."""
    pending = [fn.__code__]
    while pending:
        code = pending.pop()
        pending += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        for step in dis.get_instructions(code):
            if step.opname == "CONTAINS_OP" or (step.opname, step.argval) in _TESTS_EQUALITY:
                raise InputError(
                    f"the source of {fn.__name__} is not in a file, so it cannot use ==, != or in"
                )


@lru_cache(maxsize=1024)
def _definition(code: CodeType, file: str) -> Definition | None:
    """Cached by code object, since the file may be edited and its module reloaded."""
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file))
    found = _definitions(text).get((code.co_name, code.co_firstlineno), [])
    if len(found) > 1:  # lambdas that share a line
        found = [node for node in found if _encloses(node, code)]
        return max(found, key=lambda node: node.col_offset, default=None)
    return found[0] if found else None


def is_library(fn: FunctionType) -> bool:
    """Whether to call the function rather than compile it: it builds expressions by itself."""
    module = fn.__module__ or ""
    package = module.partition(".")[0]
    known = package in sys.stdlib_module_names and package != "__main__"
    return known or package == "numpy" or module.startswith("loopwright.compute_dag")


def closure_of(fn: FunctionType) -> dict[str, Any]:
    cells = fn.__closure__ or ()
    return {n: cell.cell_contents for n, cell in zip(fn.__code__.co_freevars, cells, strict=True)}


def plain_signature(node: Definition) -> inspect.Signature:
    spec = node.args
    if spec.vararg or spec.kwarg or spec.kwonlyargs or spec.defaults:
        raise InputError("a local function takes plain parameters, with no defaults")
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(a.arg, kind) for a in spec.posonlyargs + spec.args])


def assigned_names(node: ast.AST) -> list[str]:
    stores = [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return list(dict.fromkeys(name.id for name in stores))


@lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:  # the file was edited after it was imported
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault((node.name, first), []).append(node)
    return found


def _encloses(node: Definition, code: CodeType) -> bool:
    assert isinstance(node, ast.Lambda)
    body = node.body
    first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [(line, column) for line, _, column, end in code.co_positions() if end]
    return all(first <= span <= last for span in spans)
