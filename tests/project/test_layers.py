"""Holds the package to the layers that docs/architecture.md describes."""

import ast
import re
from pathlib import Path

import pytest

import lightning_precision_guard

PACKAGE = Path(lightning_precision_guard.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
LAYERS = [
    {"__init__", "__main__", "cli", "_tools"},
    {"_adapters"},
    {"_legacy", "_monitor"},
    {"_check"},
    {"_locate"},
    {"_replay"},
    {"_strict", "_emulator"},
    {"_flags"},
    {"_options", "_records", "_report"},
    {"_policy"},
    {"_utils"},
]


def imports(*, within):
    """Each import as the importer's top-level part and the dotted name, relative to the package or from outside it."""
    for path, tree in TREES.items():
        parts = path.with_suffix("").parts
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and bool(node.level) == within:
                base = [*parts[: -node.level if within else 0], *filter(None, [node.module])]
                yield from ((parts[0], ".".join([*base, alias.name])) for alias in node.names)
            elif isinstance(node, ast.Import) and not within:
                yield from ((parts[0], alias.name) for alias in node.names)


def depth(name):
    part = name.partition(".")[0] if name.startswith("_") and not name.startswith("__") else "__init__"
    return next(index for index, layer in enumerate(LAYERS) if part in layer)


def test_imports_go_one_way():
    assert not [(part, name) for part, name in imports(within=True) if depth(name) < depth(part)]


def test_few_private_modules_lie_loose():
    assert len(list(PACKAGE.glob("_[a-z]*.py"))) <= 4


def test_adapters_describe_a_step_and_leave_the_check_to_the_monitor():
    used = {".".join(name.split(".")[:2]) for part, name in imports(within=True) if part == "_adapters"}
    core = {name for name in used if name.startswith(("_replay", "_check", "_locate"))}
    assert core == {"_replay.step", "_replay.stubs", "_replay.current", "_replay.recording"}


def test_only_the_switch_knows_the_emulator():
    users = {part for part, name in imports(within=True) if name.startswith("_emulator")}
    assert users == {"__init__", "_tools", "_monitor", "_emulator"}


def test_core_imports_no_lightning():
    names = {name for part, name in imports(within=False) if depth(part) > depth("_adapters")}
    assert "torch" in names
    assert not [name for name in names if "lightning" in name.partition(".")[0]]


def test_every_module_and_class_says_what_it_is():
    nodes = [(path, node) for path, tree in TREES.items() for node in ast.walk(tree)]
    bare = [(path, node) for path, node in nodes if isinstance(node, (ast.Module, ast.ClassDef))]
    assert not [(str(path), getattr(node, "name", "")) for path, node in bare if not ast.get_docstring(node)]


@pytest.mark.parametrize("folder", sorted({path.parent.as_posix() for path in TREES}))
def test_the_architecture_page_places_every_file(folder):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    [row] = re.findall(rf"^\| `{re.escape(folder)}/` \|.*", page, re.MULTILINE)
    files = {path.name for path in TREES if path.parent.as_posix() == folder}
    assert set(re.findall(r"`(\w+\.py)`", row)) | {"__init__.py"} == files
