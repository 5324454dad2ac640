"""What an editor shows of `loopjax.NAME`: a real import, and a docstring with its arguments."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import loopjax


def test_importing_loads_no_heavy_library():
    code = (
        "import sys, loopjax, loopjax.cli\n"
        "assert 'train' in dir(loopjax) and not hasattr(loopjax, 'trian')\n"
        "assert not {'jax', 'numpy', 'flax', 'matplotlib', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_mypy_sees_every_name_and_no_other(tmp_path):
    api = pytest.importorskip("mypy.api")
    # Of the package alone: following its imports into JAX would take a minute.
    (tmp_path / "loopjax").mkdir()
    (tmp_path / "loopjax" / "__init__.py").write_text(Path(loopjax.__file__).read_text())
    uses = "".join(f"loopjax.{name}\n" for name in [*loopjax.__all__, "trian"])
    (tmp_path / "user.py").write_text(f"import loopjax\n{uses}")
    options = ["--no-implicit-reexport", "--ignore-missing-imports", "--no-site-packages"]
    report, *_ = api.run([*options, f"--cache-dir={tmp_path}", "--config-file=", str(tmp_path)])
    assert re.findall(r'user\.py.*error.*?"(\w+)"', report) == ["trian"]


@pytest.mark.parametrize("name", loopjax.__all__)
def test_every_argument_is_documented(name):
    """An entry is `name: text`, or `one, another: text`."""
    public = getattr(loopjax, name)
    assert public.__doc__
    if inspect.isclass(public) and not issubclass(public, tuple):
        is_ours = getattr(public.__init__, "__module__", "").startswith("loopjax")
        taken = list(inspect.signature(public.__init__).parameters)[1:] if is_ours else []
    else:
        taken = list(inspect.signature(public).parameters)
    entries = []
    for owner in public.__mro__ if dataclasses.is_dataclass(public) else [public]:
        section = inspect.cleandoc(owner.__doc__ or "").partition("Args:\n")[2].partition("\n\n")[0]
        entries += re.findall(r"^    ([\w*]+(?:, [\w*]+)*):", section, re.MULTILINE)
    documented = [each.lstrip("*") for entry in entries for each in entry.split(", ")]
    assert sorted(documented) == sorted(taken)
