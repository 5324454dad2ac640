"""Imports point one way, and only a family's own folder knows of it.

Imports inside functions and under TYPE_CHECKING count too.
"""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from loopjax.registry import registered

PACKAGE = Path(__file__).parents[1] / "loopjax"
# Each may import its own kind and those after it. Other modules at the top come last.
LAYERS = [
    *("__main__", "cli", "__init__", "planning", "studies", "analysis", "report", "harness", "api"),
    *("serving", "evaluation", "families", "training", "pretrained", "runs", "config"),
    *("generation", "tasks", "data", "parallel", "model", "layers", "halting", "recurrence"),
    "storage",
]
# Where a family's name may stand outside its folder: the text around it, by file.
NOT_THE_FAMILY = {
    "cli/plan.py": ["loopformer:paper"],  # A shipped config, in an example.
    "evaluation/puzzles.py": ["trm:demo"],
    "data/corpus.py": ["openai-community/gpt2"],  # A tokenizer.
    "data/tokenizer_files.py": ["LlamaTokenizer"],
    "pretrained/for_transformers.py": ["residual_scaling"],  # A key that it exports.
    "pretrained/modeling_looped.py": ["residual_scaling"],
}
# It knows what each family did in the releases that wrote older run folders.
MIGRATIONS = "runs/migrations.py"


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


def family_names():
    """In lower case, and without what stands between their words."""
    names = {path.parent.name for path in PACKAGE.glob("families/*/__init__.py")}
    names |= {*registered("cell", "CELLS"), *registered("cell", "BLOCKS")}
    for name, mapping in registered("checkpoint", "CHECKPOINTS").items():
        names |= {name, mapping.model_type, type(mapping).__name__}
    # "memory" is an everyday word. Prose has other words for that family, and for one more.
    names = names - {"memory"} | {"bank", "banks", "retrofitted"}
    return {re.sub("[_-]", "", name).lower() for name in names}


def names_in(text, names):
    """Also as a part of a longer identifier, in any case, but not as a part of a word."""
    for identifier in re.findall(r"[\w-]+", text):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", identifier)
        runs = ("".join(words[a:b]).lower() for b in range(len(words) + 1) for a in range(b))
        if not names.isdisjoint(runs):
            yield identifier


def families_named(package, allowed):
    found, names = [], family_names()
    for path in sorted(package.rglob("*.py")):
        file, text = path.relative_to(package).as_posix(), path.read_text()
        if file.startswith("families/") or file == MIGRATIONS:
            continue
        for phrase in allowed.get(file, ()):
            assert phrase in text, f"{file} no longer needs the exception for {phrase}."
            text = text.replace(phrase, "")
        found += [(file, name) for name in names_in(f"{file} {text}", names)]
    return found


def families_imported(imports):
    pairs = ((module, other) for module in imports for other in imports[module])
    return sorted(
        (a, b) for a, b in pairs if b.startswith("families") and not a.startswith("families")
    )


def test_imports_point_down_the_layers():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(LAYERS)
    assert upward(imports_of(PACKAGE)) == []


def test_no_import_cycle():
    graphlib.TopologicalSorter(imports_of(PACKAGE)).prepare()


def test_a_hidden_import_the_wrong_way_is_found(tmp_path):
    for name, text in {
        "model/block.py": "def f():\n    from loopjax.training import step",
        "training/step.py": "import loopjax.model.block",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert upward(imports_of(tmp_path)) == [("model.block", "training.step")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_of(tmp_path)).prepare()


def test_nothing_outside_its_folder_imports_a_family():
    assert families_imported(imports_of(PACKAGE)) == []


def test_nothing_outside_its_folder_names_a_family():
    assert families_named(PACKAGE, NOT_THE_FAMILY) == []


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("if config.cell == 'mor_expert': pass", "mor_expert"),
        ("def _is_trm(): pass", "_is_trm"),
        ("class OuroGate: pass", "OuroGate"),
        ("HRM_CYCLES = 2", "HRM_CYCLES"),
        ("# More memory, as in LoopFormer's code.", "LoopFormer"),
        ("'Mixture-of-Recursions routes.'", "Mixture-of-Recursions"),
        ("'GPT-2 has these.'", "GPT-2"),
        ("'A retrofitted model.'", "retrofitted"),
    ],
)
def test_a_family_that_leaks_is_found(text, name, tmp_path):
    for file in ("training/step.py", "families/ouro/cell.py", MIGRATIONS):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(text)
    assert families_named(tmp_path, {}) == [("training/step.py", name)]
    assert families_named(tmp_path, {"training/step.py": [name]}) == []


def test_a_family_that_is_imported_from_above_is_found():
    imports = {"cli.train": {"families.ouro.cell"}, "families.mor.cell": {"families.llama"}}
    assert families_imported(imports) == [("cli.train", "families.ouro.cell")]
