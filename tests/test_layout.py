"""Imports point one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "loopjax"
# Each may import its own kind and those after it. Other modules at the top come last.
LAYERS = [
    *("__main__", "cli", "__init__", "planning", "studies", "analysis", "report", "harness", "api"),
    *("evaluation", "generation", "training", "pretrained", "runs", "config", "tasks", "data"),
    *("parallel", "model", "halting", "recurrence", "storage"),
]


def imports_of(package):
    files = {}
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package).with_suffix("").parts)
        files[name.removesuffix(".__init__")] = path

    def imported(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return []

    def module_of(name):
        parts = name.split(".")[1:]
        prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
        return next((prefix for prefix in prefixes if prefix in files), "__init__")

    return {
        module: {
            module_of(name)
            for node in ast.walk(ast.parse(path.read_text()))
            for name in imported(node)
            if name.partition(".")[0] == "loopjax"
        }
        for module, path in files.items()
    }


def upward(imports):
    def height(module):
        top = module.partition(".")[0]
        return -LAYERS.index(top) if top in LAYERS else -len(LAYERS)

    pairs = ((module, other) for module in imports for other in imports[module])
    return sorted((a, b) for a, b in pairs if height(b) > height(a))


def test_imports_point_down_the_layers():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(LAYERS)
    assert upward(imports_of(PACKAGE)) == []


def test_no_import_cycle():
    graphlib.TopologicalSorter(imports_of(PACKAGE)).prepare()


def test_a_hidden_import_the_wrong_way_is_found(tmp_path):
    for name, text in {
        "model/block.py": "def f():\n    from loopjax.training import step",
        "training/step.py": "import loopjax.layers.block",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert upward(imports_of(tmp_path)) == [("model.block", "training.step")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_of(tmp_path)).prepare()
