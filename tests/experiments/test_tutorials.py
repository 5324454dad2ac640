"""Runs every command and Python block of the README and the tutorials, at smoke size.

The blocks marked `bash` are run elsewhere: the README's by `.ci/run`, and those that need Google
Cloud by tests/storage/test_pod_tutorial.py.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import loopjax
from loopjax.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/tutorials/*.md"))]
ONE_DEVICE = "--config.mesh.data=1 --config.mesh.fsdp=1 --config.mesh.tensor=1"
SMALLER = {
    ":demo": ":smoke",
    "study mealy": f"study mealy:smoke --config.conditions=progressive {ONE_DEVICE}",
    "train trm:smoke": "train trm:smoke --config.task.size=9",
    "train finetune": "train finetune --config.train.length=16",
    "HuggingFaceTB/SmolLM2-135M": "source",
    "15,18": "0,1",
    "diagnose sums": "diagnose sums --mesh 1,1,1",
    "python -m": f"{shlex.quote(sys.executable)} -m",
}
# What each page leaves behind.
WRITTEN = {
    "README": "out/figures",
    "go-to-a-pod": "rehearsal/checkpoints/10",
    "loop-a-released-model": "plain/model.safetensors",
    "solve-puzzles": "sudoku/checkpoints",
    "train-and-look-inside": "diagnosis/report.html",
    "write-a-cell": "fading/checkpoints",
}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs_from_top_to_bottom(page, random_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    loopjax.export(random_model("llama"), "source")
    names = {}
    for kind, code in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.S | re.M):
        for old, new in SMALLER.items():
            code = code.replace(old, new)
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif kind == "python":
            exec(code, names)
        else:
            for line in code.replace("\\\n", "").splitlines():
                run(line)
    assert Path(WRITTEN[page.stem]).exists()


def run(line):
    """In this process, whose devices are made already, so a mesh stands for a number of them."""
    if not (command := re.fullmatch(r"(?:JAX_NUM_CPU_DEVICES=(\d) )?loopjax (.*)", line)):
        subprocess.run(line, shell=True, check=True)
        return
    words = shlex.split(command[2])
    mesh = ONE_DEVICE.replace("fsdp=1", f"fsdp={command[1] or 1}").split()
    main(words + mesh * (words[0] == "train"))
