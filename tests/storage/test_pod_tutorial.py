"""Runs the Google Cloud steps of the pod tutorial, with stand-ins for the bucket and for `gcloud`.

Bash runs the blocks, and the tools only note their arguments. Then loopjax's own are really run.
"""

import re
import subprocess
from pathlib import Path

import jax
import pyarrow
import pytest

import loopjax
from loopjax.cli import main
from loopjax.parallel.chips import TPUS
from loopjax.parallel.topology import find_topology
from loopjax.planning.inputs import planned_run
from loopjax.planning.planner import plan_on

pytestmark = pytest.mark.interpreted

PAGE = Path(__file__).parents[2] / "docs/tutorials/go-to-a-pod.md"
TOOLS = r"""
set -e
note() { (IFS=$'\t'; echo "$*") >> notes; }
for tool in loopjax git pip python3 env/bin/pip env/bin/loopjax; do
    eval "$tool() { note ${tool##*/} \"\$@\"; }"
done
nohup() { "$@"; }
gcloud() { if [[ $4 == ssh ]]; then eval "${8#--command=}"; wait; fi; }
"""
SMALLER = {"BUCKET": "bucket", ":paper": ":smoke", "openai-community/gpt2": "bytes"}


def test_the_cloud_steps_prepare_plan_train_and_score(store, corpus, tmp_path, monkeypatch, capsys):
    def plan_here(config, topology, overrides):
        assert find_topology(topology).chips == 64
        quick = {"model.blocks": 1, "optimizer.kind": "adamw"}  # to compile
        found = plan_on(*planned_run(config, overrides | quick), jax.devices()[:1], TPUS["v5e"])
        return {"topology": topology} | found

    monkeypatch.setattr(loopjax, "plan", plan_here)
    monkeypatch.chdir(tmp_path)
    Path("pile").mkdir()
    rows = b'{"text": "Some text."}\n' * 400
    Path("pile/0.jsonl.zst").write_bytes(pyarrow.compress(rows, "zstd", asbytes=True))
    Path("test.txt").write_text(corpus.read_text()[:100])

    script = "".join(re.findall(r"^```bash\n(.*?)^```", PAGE.read_text(), re.S | re.M))
    for old, new in SMALLER.items():
        script = script.replace(old, new)
    subprocess.run(["bash", "-c", TOOLS + script], check=True)
    notes = [line.split("\t") for line in Path("notes").read_text().splitlines()]
    assert ["pip", "install", "loopjax.zip[tpu]"] in notes

    commands = [words for tool, *words in notes if tool == "loopjax"]
    assert [words[0] for words in commands] == ["prepare", "plan", "train", "eval"]
    one_device = [f"--config.mesh.{axis}=1" for axis in ("data", "fsdp", "tensor")]
    for words in commands:
        main(words + one_device * (words[0] == "train"))
    assert any(name.startswith("run/checkpoints/") for name in store.objects)
    assert "bits_per_byte" in capsys.readouterr().out
