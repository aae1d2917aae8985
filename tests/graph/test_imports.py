"""The modules of graph/, frontend/ and script/ can be read in an order: none is in a cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import loopwright

FOLDERS = ("graph", "frontend", "script")


def test_no_module_imports_itself_through_others():
    imports = grimp.build_graph("loopwright", exclude_type_checking_imports=True, cache_dir=None)
    modules = {m for folder in FOLDERS for m in imports.find_descendants(f"loopwright.{folder}")}
    edges = {module: imports.find_modules_directly_imported_by(module) for module in modules}
    assert set(TopologicalSorter(edges).static_order()) >= modules  # a cycle raises


def test_no_import_is_hidden_in_a_function():
    root = Path(loopwright.__file__).parent
    for path in (path for folder in FOLDERS for path in (root / folder).rglob("*.py")):
        source = path.read_text()
        assert "import_module" not in source, path
        functions = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef)]
        inside = (node for function in functions for node in ast.walk(function))
        assert not any(isinstance(node, ast.Import | ast.ImportFrom) for node in inside), path
