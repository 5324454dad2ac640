"""The benchmarks' machinery, and their PyTorch peer. Nothing here asserts a speed."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from loopjax_experiments.speed import corpus, gpu_speed, inputs, made_up_arc, ours, run, works
from loopjax_experiments.speed.rows import compared, fastest, table
from loopjax_experiments.speed.sides import Side, Timing, take_turns, with_other_version

TINY = {"model.blocks": 1, "model.loops": 4, "model.width": 16, "model.heads": 2}
TINY |= works.STEADY_RATE | {"model.ffn_width": 16, "train.batch_size": 4}
TEXT = {"model.vocab_size": 256, "model.context": 24, "model.init_std": None}
MODELS = {
    "loopformer:paper": TINY | TEXT,
    "ouro:paper": TINY | TEXT,
    "mealy:paper": TINY | {"task.length": 4, "task.stages": (4,)},
}


def test_a_row_sets_the_fastest_variant_of_the_peer_against_ours():
    seconds = {"torch: a": [9, 9, 9], "torch: b": [4, 6, 8], "torch_bfloat16": [1, 1, 1]}
    timings = {name: Timing(name, times, 400, [0]) for name, times in seconds.items()}
    row = compared("train", Timing("loopjax", [2, 2, 1], 100, [7]), fastest(timings, "torch"))
    keys = ("work", "peer", "ratio", "ratio_low", "ratio_high", "memory_ratio")
    assert [json.loads(json.dumps(row))[key] for key in keys] == ["train", "torch", 3, 2, 8, 0.25]
    assert "`torch: b` | **3.00** (2.00 to 8.00)" in table([row])


def test_the_manual_shows_the_kept_rows(tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    monkeypatch.chdir(tmp_path)
    for path in (run.KEPT, *run.COLUMNS):
        path.parent.mkdir(parents=True)
        text = (root / path).read_text("utf-8")
        path.write_text(run.PLACE.sub(r"\1| old |\n", text), "utf-8")
    run.keep([])
    for page in run.COLUMNS:
        assert page.read_text("utf-8") == (root / page).read_text("utf-8")
        assert "| `train` | `torch: compiled` | **" in page.read_text("utf-8")


def test_sides_are_timed_only_if_they_compute_the_same(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("".join(f"{n} é\n" for n in range(4000)), encoding="utf-8")
    for name, share in (("a.jsonl", 0.3), ("b.jsonl", 0.5)):
        corpus.write_documents(tmp_path / "text", tmp_path / name, share)
    a, same, other = (
        Side(name, "corpus.prepare", {"file": file, "source": "bytes"})
        for name, file in (("a", "a.jsonl"), ("same", "a.jsonl"), ("other", "b.jsonl"))
    )
    (tmp_path / "apart").mkdir()
    corpus.write_documents(tmp_path / "text", tmp_path / "apart" / "c.jsonl", 0.1)
    options = {"file": "c.jsonl", "source": "bytes"}
    unchecked = Side("unchecked", "corpus.prepare", options, tolerance=None, folder="apart")
    monkeypatch.setenv("LOOPJAX_OTHER_PYTHON", sys.executable)
    timings = take_turns(with_other_version([a, same, unchecked]), tmp_path, rounds=2)
    assert [len(timing.other_version_seconds) for timing in timings.values()] == [2, 0, 0]
    assert [len(timing.seconds) for timing in timings.values()] == [2, 2, 2]
    with pytest.raises(AssertionError, match=re.escape("other computes different numbers.")):
        take_turns([a, other], tmp_path, rounds=2)


@pytest.mark.parametrize("config", MODELS)
def test_pytorch_takes_the_same_steps_and_writes_the_same_tokens(tmp_path, config):
    pytest.importorskip("torch")
    from loopjax_experiments.speed import peers

    inputs.model(tmp_path, config, MODELS[config], steps=3)
    steps = (
        ours.train(tmp_path, {"model.remat": "products"}),
        peers.train(tmp_path, micro_batches=2),
    )
    for _ in range(3):
        np.testing.assert_allclose(*(step() for step in steps), rtol=1e-3)
    if config.startswith("loopformer"):
        asked = works.random_prompts(2, 8)
        written = ours.generate(tmp_path, None, **asked)()
        for cached in (False, True):
            assert peers.generate(tmp_path, **asked, cached=cached)() == written


@pytest.mark.parametrize("name", ["trm", "trm_arc"])
def test_pytorch_takes_the_same_steps_of_trm(tmp_path, name):
    pytest.importorskip("torch")
    from loopjax_experiments.speed import torch_trm

    step = gpu_speed.STEPS[name]
    same = {"optimizer.kind": "adamw", "optimizer.rates": (), "objective.exploration": 0}
    same |= made_up_arc.write_tasks(tmp_path / "arc", 8) if name == "trm_arc" else {}
    inputs.model(tmp_path, step.config, step.tiny | works.STEADY_RATE | same, steps=2)
    steps = ours.train(tmp_path, {}), torch_trm.train(tmp_path)
    for _ in range(2):
        np.testing.assert_allclose(*(step() for step in steps), rtol=1e-3)
