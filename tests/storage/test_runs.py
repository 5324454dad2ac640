import json

import numpy as np
import pytest

import loopjax
from loopjax.errors import UserError
from loopjax.layers.parameters import named_parameters
from loopjax.runs import logs
from loopjax.studies import runner
from loopjax.training.progress import ProgressBar

FOLDER = "runs/rate=1%2F2"  # As a study spells a condition.
RUN = f"gs://bucket/{FOLDER}"


def assert_same_weights(*models):
    ours, theirs = ({k: np.asarray(v) for k, v in named_parameters(m).items()} for m in models)
    np.testing.assert_equal(ours, theirs)


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_to_the_bits_of_a_local_one(
    store, upload, small_run, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(logs, "LEAST_GAP_SECONDS", 0)
    monkeypatch.setattr(ProgressBar, "speeds", lambda self, row: {})
    local = small_run | {"train.checkpoint_every": 5, "train.keep_checkpoints": 2}
    expected = loopjax.train("lm:smoke", tmp_path / "run", local)
    store.put("text.txt", corpus.read_bytes())
    remote = local | {"data.train": "gs://bucket/text.txt"}
    assert_same_weights(loopjax.train("lm:smoke", RUN, remote), expected)

    # As if the last save had been killed: some of its objects are missing, and one is stale.
    last = f"{FOLDER}/checkpoints/10"
    for name in list(store.objects):
        if name == f"{last}/commit_success.txt" or name.startswith(f"{last}/optimizer/d/"):
            del store.objects[name], store.generations[name]
    store.put(f"{last}/parameters/stale", b"")
    with pytest.raises(AssertionError):
        assert_same_weights(loopjax.load(RUN), expected)
    store.writes.clear()
    loopjax.train("lm:smoke", RUN, remote | {"train.keep_checkpoints": 1})
    assert not any("/data/" in name or "/checkpoints/5/" in name for name, _ in store.writes)
    assert {name.split("/")[3] for name in store.objects if "/checkpoints/" in name} == {"10"}
    assert f"{last}/parameters/stale" not in store.objects

    model = loopjax.load(RUN)
    assert_same_weights(model, expected)
    assert model.tokenizer == expected.tokenizer
    assert loopjax.read_metrics(RUN) == loopjax.read_metrics(tmp_path / "run")
    upload(tmp_path / "run", "copied")
    loopjax.export("gs://bucket/copied", tmp_path / "export")
    assert_same_weights(loopjax.load(tmp_path / "export"), expected)
    with pytest.raises(UserError, match=r"Did you mean gs://bucket/runs/rate=1%2F2\?"):
        loopjax.load("gs://bucket/runs/rate=1")


def test_a_study_in_a_bucket_resumes_and_reports(store, monkeypatch):
    def measure(model, run):
        return [{"metric": "score", "value": run.seed / loop, "loop": loop} for loop in (1, 2)]

    trained = []
    monkeypatch.setattr(runner, "train", lambda config, folder: trained.append(str(folder)))
    monkeypatch.setattr(runner, "read_metrics", lambda folder: [])
    study = loopjax.Study("lm:smoke", {"a/b": {}}, seeds=2, measure=measure)
    loopjax.study(study, "gs://bucket/study", {"seeds": 1, "seed": 1})
    results = loopjax.study(study, "gs://bucket/study")
    assert trained == [f"gs://bucket/study/runs/a%2Fb/seed_{seed}" for seed in (1, 0)]
    assert results.where(metric="score").values() == [0, 0, 1, 0.5]
    assert store.objects["study/results.csv"].count(b"score") == 4
    assert b"<html" in store.objects["study/report.html"]


def test_what_needs_a_disk_is_refused(store):
    store.put("export/config.json", json.dumps({"model_type": "llama"}).encode())
    with pytest.raises(UserError, match="other models are read only from a disk"):
        loopjax.load("gs://bucket/export")
    with pytest.raises(UserError, match="only local paths"):
        loopjax.export(RUN, "gs://bucket/new")
    with pytest.raises(UserError, match="The folder gs://absent does not exist"):
        loopjax.load("gs://absent")
