"""What a release stored opens whole, and gives the numbers that the release got from it."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import loopjax
from loopjax.runs import migrations
from loopjax.runs.folder import RunFolder
from loopjax.tasks.arithmetic import ArithmeticTask

pytestmark = pytest.mark.interpreted

HERE = Path(__file__).parent
LATER = runpy.run_path(str(HERE / "record_27288ee.py"))
RECIPE = runpy.run_path(str(HERE / "record_703d8b1.py"))


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Works in a copy, since the stored configs name their text by a relative path."""
    monkeypatch.chdir(shutil.copytree(HERE / "703d8b1", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def later(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "27288ee", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def assert_rows_kept(found, recorded):
    """A later release may add columns."""
    for row, old in zip(found, recorded, strict=True):
        for key in old.keys() - {"tokens_per_second"}:
            is_float = isinstance(old[key], float)
            assert row[key] == (pytest.approx(old[key], 1e-4, 1e-4) if is_float else old[key]), key


@pytest.mark.parametrize(
    ("folder", "run"), [("adamw", "adamw"), ("muon", "muon"), ("export", "adamw")]
)
def test_a_model_gives_the_same_logits(expected, folder, run):
    logits = loopjax.load(folder)(RECIPE["TOKENS"]).logits
    np.testing.assert_allclose(logits[0, -1, ::16], expected[run]["logits"], atol=1e-4)


@pytest.mark.parametrize("run", [pytest.param("adamw", marks=pytest.mark.compiled), "muon"])
def test_a_run_goes_on_to_the_same_losses(expected, run):
    before = loopjax.read_metrics(run)
    # One is given its whole config again, and the other nothing.
    config = json.loads(Path(run, "config.json").read_text())["config"] if run == "muon" else None
    loopjax.train(config, run)
    rows = loopjax.read_metrics(run)
    assert rows[: len(before)] == before  # with their timings, so they were not trained again
    assert_rows_kept(rows[len(before) :], expected[run]["next_rows"])


def test_a_store_holds_the_tokens_that_preparing_gives_today(expected):
    stored = Path("store/tokens.bin").read_bytes()
    again = loopjax.prepare("text.txt", "again", tokenizer="store")
    assert {"tokens": len(again), "documents": again.documents} == expected["store"]
    assert np.asarray(again.tokens).tobytes() == stored
    assert again.tokenizer.decode(again.tokens) == RECIPE["TEXT"]


def test_an_export_scores_and_writes_the_same_with_and_without_its_policy(expected):
    asked = {"tasks": "text=text.txt", "limit": 8}
    assert_rows_kept(loopjax.evaluate("export", **asked, loops=[1, 3]), expected["scores"])
    by_policy = loopjax.evaluate("export", **asked, policy="policy.json")
    assert_rows_kept(by_policy, expected["scores_by_policy"])
    assert loopjax.generate(loopjax.load("export"), RECIPE["TOKENS"], 6) == expected["generated"]


@pytest.mark.parametrize("report_only", [True, False])
def test_a_finished_study_is_reported_without_training_again(expected, report_only):
    logs = {path: path.read_bytes() for path in Path("study").rglob("metrics.jsonl")}
    study = loopjax.Study(RECIPE["RUN"], RECIPE["STUDY"])
    results = loopjax.study(study, "study", RECIPE["STUDY_STEPS"], report_only=report_only)
    assert_rows_kept(results.rows, expected["study"])
    assert len(logs) == 2 and all(path.read_bytes() == old for path, old in logs.items())
    assert Path("study/report.html").is_file()


@pytest.mark.parametrize("run", LATER["RUNS"])
def test_a_run_of_version_2_gives_the_same_logits(later, run):
    call = {"causal_routing": False} if run == "router" else {}
    np.testing.assert_allclose(LATER["logits_of"](run, **call), later[run]["logits"], atol=1e-4)


@pytest.mark.parametrize("run", sorted(LATER["RUNS"].keys() - {"joined", "mixture"}))
def test_a_run_of_version_2_goes_on_to_the_same_losses(later, run, tmp_path, monkeypatch):
    folder = Path(run).resolve()
    if run in ("cell", "mano", "shortcut", "lora"):
        config, overrides = LATER["RUNS"][run]
        loopjax.train(config, run, overrides)
    else:
        monkeypatch.chdir(tmp_path)
        loopjax.train(workdir=folder)
    rows = loopjax.read_metrics(folder)[LATER["SAVED_STEP"] :]
    # Their validation was wrong: a route saw later tokens, and some puzzles were trained on.
    is_rescored = run in ("router", "trm")
    kept = [
        {key: x for key, x in row.items() if not (is_rescored and key.startswith("valid/"))}
        for row in later[run]["next_rows"]
    ]
    assert_rows_kept(rows, kept)
    assert json.loads((folder / "config.json").read_text())["version"] == 3


def test_a_mixture_goes_on_and_its_old_scores_are_not_compared_with_weighted_ones(later):
    assert RunFolder("mixture").best().step == 3
    loopjax.train(None, "mixture", {"train.keep_checkpoints": 1})
    losses = [row["loss"] for row in loopjax.read_metrics("mixture")[3:]]
    assert losses == pytest.approx([row["loss"] for row in later["mixture"]["next_rows"]], abs=1e-4)
    assert RunFolder("mixture").best().step == 6 and Path("mixture/checkpoints/3").exists()


def test_a_run_that_left_a_source_out_is_refused_with_the_way_to_go_on(later):
    before = Path("joined/config.json").read_bytes()
    with pytest.raises(loopjax.UserError, match=r"earlier release.*init\.source=.*joined"):
        loopjax.train(workdir="joined")
    assert Path("joined/config.json").read_bytes() == before


def test_stored_answers_are_written_again_alike(later):
    def written():
        return [json.loads(line) for line in Path("written.jsonl").read_text().splitlines()]

    stored = written()
    scores = loopjax.evaluate("lora", **LATER["ASKED"], outputs="written.jsonl")
    assert_rows_kept(scores, later["scores"])
    assert_rows_kept(written(), stored)


def test_a_study_gives_new_seeds_the_default_that_it_began_with(later):
    study = loopjax.Study(loopjax.load_config("lm:smoke", LATER["TEXT"]), LATER["STUDY"])
    results = loopjax.study(study, "study", LATER["STUDY_STEPS"] | {"seeds": 2})
    assert_rows_kept(results.where(seed=0).rows, later["study"])
    record = RunFolder("study/runs/one_plan/seed_1").record()
    assert record["config"]["objective"]["group_rows"] == 0


def test_a_router_that_shared_its_capacity_with_padding_is_refused(later):
    record = json.loads(Path("router/config.json").read_text())
    record["config"]["task"]["kind"] = "answers"
    Path("router/config.json").write_text(json.dumps(record))
    with pytest.raises(loopjax.UserError, match=r"padding.*init\.source"):
        loopjax.train(workdir="router")


@pytest.mark.parametrize(("length", "is_same"), [(16, True), (6, False)])
def test_generated_batches_go_on_unless_one_holds_a_held_out_row(length, is_same):
    task = ArithmeticTask(batch_size=8, seed=0, length=length, valid_rows=16)
    digest = migrations.data_digest({"inputs": {"data.train": ""}}, task, steps=100)
    assert task.fingerprint and (digest == "") == is_same


def test_an_option_that_was_left_at_its_old_default_is_not_overruled(later):
    config, overrides = LATER["RUNS"]["mano"]
    own = loopjax.load_config(config, overrides | {"task.split_by": "equivalents"})
    with pytest.raises(loopjax.UserError, match="split_by was 'tokens' and is now 'equivalents'"):
        loopjax.train(own, "mano")


def test_adam_is_found_to_hold_what_muon_once_left_to_it():
    checkpoint = RunFolder(HERE / "703d8b1" / "muon").latest_checkpoint()
    names = ["embedding", "groups.0.blocks.0.ffn.up.kernel"]
    assert migrations.kept_by_adam(checkpoint, names) == ["embedding"]
    checkpoint = RunFolder(HERE / "27288ee" / "lora").latest_checkpoint()
    names = [f"groups.0.blocks.0.ffn.up.{name}" for name in ("lora_a", "kernel")]
    assert migrations.kept_by_adam(checkpoint, names) == names[:1]
    migrations.require_not_trained(checkpoint, names[1:])
    with pytest.raises(loopjax.UserError, match=r"lora_a, which is not an nnx\.Param"):
        migrations.require_not_trained(checkpoint, names)


def test_a_users_block_keeps_the_adapters_that_it_was_stored_with(later):
    record = json.loads(Path("lora/config.json").read_text())
    record["config"]["model"]["block"] = {"python": "Own"}
    Path("lora/config.json").write_text(json.dumps(record))
    migrated = RunFolder("lora").record()
    assert migrated["config"]["model"]["applies_to"] == "shipped"
    assert "model.applies_to" in migrated["pinned"]
    assert migrations.exported_model(record["config"]["model"])["applies_to"] == "shipped"
