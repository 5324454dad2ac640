"""Runs every command and Python block of the README, the tutorials and the guides, at smoke size.

Each page runs from top to bottom in an empty folder. Its file in `pages` has these keys:

    writes   paths or globs that the page must leave behind
    prints   regular expressions that its standard output must match
    smaller  a table of text to replace in its code, so that it takes seconds

The blocks marked `bash` are run elsewhere: the README's by `.ci/run`, and those that need Google
Cloud by tests/storage/test_pod_tutorial.py. `.ci/short` runs the blocks that need PyTorch.
"""

import contextlib
import importlib.util
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import jax
import pytest

from loopjax.cli import main

from ..interpreter import interpreting

ROOT = Path(__file__).parents[2]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
PAGES = [ROOT / "README.md", ROOT / "docs/index.md", *TUTORIALS, *GUIDES]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
# The first line of a block that no test can run.
NEEDS = re.compile(r"# Needs (an accelerator|a network|a large corpus)\b")
NEEDS_PYTORCH = "# Needs PyTorch"
# A tiny Llama with a chat template stands in for the released model.
STAND_IN = ROOT / "tests/pretrained/folders/llama3"
SMALLER = {
    ":demo": ":smoke",
    ":tiny": ":smoke",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "source",
    "HuggingFaceTB/SmolLM2-135M": "source",
}
SERVER_SECONDS = 120


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_opens_with_an_example_that_runs_and_hides_no_code(page):
    blocks = BLOCK.findall(text := page.read_text())
    assert {kind for kind, _ in blocks} <= {"sh", "python", "text", "json"}
    assert blocks[0][0] in ("sh", "python") and blocks[0][1] in text.split("\n## ", 2)[0]
    assert not NEEDS.match(blocks[0][1]) or page.stem == "install"


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs_from_top_to_bottom(page, request, tmp_path, monkeypatch, capfd):
    about = tomllib.loads((Path(__file__).parent / "pages" / f"{page.stem}.toml").read_text())
    assert about.keys() <= {"writes", "prints", "smaller"} and about.keys() - {"smaller"}
    blocks = [(kind, code) for kind, code in BLOCK.findall(page.read_text()) if runs(kind, code)]
    own = about.get("smaller", {})
    assert not [old for old in own if not any(old in code for _, code in blocks)]
    is_full = request.config.option.full_size
    changes = {} if is_full else own | {k: v for k, v in SMALLER.items() if k not in own}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    shutil.copytree(STAND_IN, "source")
    with contextlib.ExitStack() as stack:
        is_compiled = is_full or request.config.option.compile_all
        if is_full:
            stack.enter_context(capfd.disabled())
        if not is_compiled:
            stack.enter_context(interpreting())
        Reader(monkeypatch, stack).follow(blocks, changes)
    printed = capfd.readouterr().out
    assert not [path for path in about.get("writes", []) if not any(tmp_path.glob(path))]
    missing = [text for text in about.get("prints", []) if not re.search(text, printed)]
    assert is_full or not missing, printed


def runs(kind, code):
    if code.startswith(NEEDS_PYTORCH):
        return importlib.util.find_spec("torch") is not None
    return kind in ("sh", "python") and not NEEDS.match(code)


class Reader:
    """Someone with one device, a shell and a Python prompt. loopjax runs in this process."""

    def __init__(self, monkeypatch, stack):
        self.monkeypatch, self.stack, self.devices = monkeypatch, stack, jax.devices()
        self.names = {"__name__": "__main__"}
        self.see_devices(1)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def see_devices(self, count):
        for name in ("devices", "local_devices"):
            self.monkeypatch.setattr(jax, name, lambda *_, **__: self.devices[:count])
        for name in ("device_count", "local_device_count"):
            self.monkeypatch.setattr(jax, name, lambda *_: count)

    def follow(self, blocks, changes):
        for kind, code in blocks:
            for old, new in (changes | {":8000": f":{self.port}"}).items():
                code = code.replace(old, new)
            if file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code)
            elif kind == "python":
                exec(code, self.names)
            else:
                # A command is a line, with any here-document that follows it.
                lines = code.replace("\\\n", "")
                for command in re.findall(r"(?m)^(?:.*<<'EOF'.*\n(?s:.*?)^EOF$|[^#\n].*)", lines):
                    self.run(command)

    def run(self, command):
        ours = re.fullmatch(r"(?:JAX_NUM_CPU_DEVICES=(\d) )?loopjax (.*)", command)
        words = shlex.split(ours[2], comments=True) if ours else []
        if words[:1] == ["serve"]:
            self.serve([word for word in words if word != "&"])
        elif words and not {">", "|", "&&"} & set(words):
            self.see_devices(int(ours[1] or 1))
            try:
                main(words)
            except SystemExit as stop:  # as `--help` ends
                assert not stop.code, command
            self.see_devices(1)
        else:
            path = f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"'
            subprocess.run(["bash", "-eo", "pipefail", "-c", f"{path}\n{command}"], check=True)

    def serve(self, words):
        command = [sys.executable, "-m", "loopjax", *words, f"--port={self.port}"]
        server = self.stack.enter_context(subprocess.Popen(command))
        self.stack.callback(server.kill)
        deadline = time.monotonic() + SERVER_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.2)
        pytest.fail(f"{shlex.join(words)} did not start.")
