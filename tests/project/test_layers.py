"""Holds the package to the layers and the rules that docs/architecture.md describes."""

import ast
from collections import Counter
from dataclasses import fields
from graphlib import TopologicalSorter
from pathlib import Path

import lightning_precision_guard
from lightning_precision_guard import Report, _guard

PACKAGE = Path(lightning_precision_guard.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
MODULES = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): tree for path, tree in TREES.items()}
LAYERS = [
    {"__init__", "__main__", "cli", "_tools"},
    {"_adapters"},
    {"_monitor", "_legacy", "_guard"},
    {"_check"},
    {"_locate"},
    {"_recording"},
    {"_replay"},
    {"_strict", "_emulator"},
    {"_flags"},
    {"_options", "_report"},
    {"_policy"},
    {"_utils"},
]
CORE = {"_guard", "_check", "_locate", "_recording", "_replay", "_strict", "_emulator", "_flags"}


def imports(*, within):
    """Each import as the importing module and the dotted name, relative to the package or from outside it."""
    for path, tree in TREES.items():
        parts = path.with_suffix("").parts
        importer = ".".join(parts).removesuffix(".__init__")
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and bool(node.level) == within:
                base = [*parts[: -node.level if within else 0], *filter(None, [node.module])]
                yield from ((importer, ".".join([*base, alias.name])) for alias in node.names)
            elif isinstance(node, ast.Import) and not within:
                yield from ((importer, alias.name) for alias in node.names)


def part_of(name):
    return name.partition(".")[0]


def depth(name):
    part = part_of(name) if name.startswith("_") and not name.startswith("__") else "__init__"
    return next(index for index, layer in enumerate(LAYERS) if part in layer)


def is_public(name):
    return name in lightning_precision_guard.__all__


def test_imports_go_one_way():
    upwards = [(module, name) for module, name in imports(within=True) if depth(name) < depth(module)]
    # An adapter may use the public names, as any program does.
    assert [
        (module, name) for module, name in upwards if not (part_of(module) == "_adapters" and is_public(name))
    ] == []


def test_no_modules_import_each_other():
    graph = {module: set() for module in MODULES}
    for module, name in imports(within=True):
        imported = name if name in MODULES else name.rpartition(".")[0]
        if imported in MODULES and imported != module:
            graph[module].add(imported)
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_an_adapter_imports_only_the_guarded_run_and_its_description_from_the_core():
    used = {name for module, name in imports(within=True) if part_of(module) == "_adapters" and part_of(name) in CORE}
    assert used == {f"_guard.{name}" for name in _guard.__all__}


def test_a_guarded_run_shows_none_of_its_parts():
    [cls] = [node for node in MODULES["_guard.guarded_run"].body if getattr(node, "name", "") == "GuardedRun"]
    assigned = [node for node in ast.walk(cls) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    own = {node.attr for node in assigned if ast.unparse(node.value) == "self"}
    assert "_checker" in own
    assert [name for name in own if not name.startswith("_")] == []


def test_the_core_knows_nothing_of_the_run_command():
    core_source = [ast.unparse(tree).lower() for module, tree in MODULES.items() if part_of(module) in CORE]
    assert not [text for text in core_source if "precision-guard run" in text or "is_added" in text]


def test_one_class_writes_the_report():
    names = {field.name for field in fields(Report)}
    writers = set()
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            is_change = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("append", "extend", "clear")
            target = node.func.value if is_change else node
            if not (isinstance(target, ast.Attribute) and (is_change or isinstance(target.ctx, ast.Store))):
                continue
            if target.attr in names and ast.unparse(target.value).endswith("report"):
                writers.add(module)
    assert writers == {"_guard.report_writer"}


def test_only_the_switch_knows_the_emulator():
    users = {module for module, name in imports(within=True) if part_of(name) == "_emulator"}
    assert {module for module in users if part_of(module) in CORE - {"_emulator"}} == {"_guard.run_flags"}


def test_the_core_and_the_loop_adapter_import_no_lightning():
    below = [
        name
        for module, name in imports(within=False)
        if depth(module) > depth("_adapters") or module.startswith("_adapters.loop")
    ]
    assert "torch" in below
    assert [name for name in below if "lightning" in part_of(name)] == []


def test_no_two_files_or_classes_share_a_name():
    files = Counter(path.stem for path in TREES if path.stem != "__init__")
    classes = Counter(
        node.name.lstrip("_") for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for names in (files, classes) for name, count in names.items() if count > 1] == []


def test_every_module_and_class_says_what_it_is():
    nodes = [(path, node) for path, tree in TREES.items() for node in ast.walk(tree)]
    bare = [(path, node) for path, node in nodes if isinstance(node, (ast.Module, ast.ClassDef))]
    assert not [(str(path), getattr(node, "name", "")) for path, node in bare if not ast.get_docstring(node)]
