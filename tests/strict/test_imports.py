"""The files of ``_strict`` import each other in one direction."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from lightning_precision_guard import _strict


def siblings_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            yield from [node.module] if node.module else [alias.name for alias in node.names]


def test_there_is_no_import_cycle_even_inside_a_function():
    imports = {path.stem: set(siblings_imported_by(path)) for path in Path(_strict.__file__).parent.glob("*.py")}
    order = list(TopologicalSorter(imports).static_order())  # A cycle raises, and names its files.
    assert order.index("marks") < order.index("execution") < order.index("region")
