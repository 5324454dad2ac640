"""A folder that an earlier shipped recipe began goes on with that recipe."""

import dataclasses
import json

import pytest

import loopjax
from loopjax.report.results import Cost
from loopjax.studies import one_run, runner
from loopjax.studies.definition import find_study

# Some of the keys that 703d8b1 did not have.
LATER = ("task.transitions", "task.probe", "task.probe_early", "train.teacher", "train.for_search")


@pytest.fixture
def begun(tmp_path, monkeypatch):
    """Runs a study that trains nothing, and gives the configs that it would have trained."""
    trained = []
    monkeypatch.setattr(one_run, "train", lambda config, folder: trained.append(config))
    monkeypatch.setattr(one_run, "read_metrics", lambda folder: [])
    monkeypatch.setattr(one_run, "cost_of", lambda model, run: Cost())

    def unmeasured(source):
        return dataclasses.replace(find_study(source), measure=lambda model, run: [], check=None)

    def run(source, overrides):
        trained.clear()
        loopjax.study(source, tmp_path, overrides)
        return list(trained)

    monkeypatch.setattr(runner, "find_study", unmeasured)
    return run


def predate(folder, changes):
    for path in folder.glob("runs/*/*/result.json"):
        record = json.loads(path.read_text())
        kept = {key: value for key, value in record["settings"].items() if key not in LATER}
        path.write_text(json.dumps(record | {"version": 1, "settings": kept | changes}))


def test_new_runs_of_an_old_study_follow_its_recipe(begun, tmp_path, caplog):
    [new] = begun("mealy:small", {"conditions": "final_only", "seeds": 1})
    assert new.task.transitions == "permutation"
    predate(tmp_path, {"task.length": 16, "model.loops": 16, "task.states": [4, 6]})
    later = begun("mealy:small", {"conditions": "final_only,slack", "seeds": 2})
    found = [(c.seed, c.task.transitions, c.task.length, tuple(c.task.states)) for c in later]
    assert found == [(seed, "random", 16, (4, 6)) for seed in (0, 1, 1)]
    assert "task.transitions='random'" in caplog.text
    with pytest.raises(loopjax.UserError, match="transitions was 'random'"):
        begun("mealy:small", {"task.transitions": "permutation"})


def test_a_recipe_for_one_task_does_not_reach_another(begun, tmp_path):
    begun("reuse:smoke", {"conditions": "mealy_arrival"})
    predate(tmp_path, {})
    machines, text = begun("reuse:smoke", {"conditions": "mealy_ordinary,lm_random"})
    assert machines.task.transitions == "random" and "transitions" not in text.task


def test_a_study_keeps_the_optimizer_that_its_recipe_had(begun, tmp_path):
    study = loopjax.Study("parcae:smoke", {"only": {}}, report=lambda results, page: None)
    begun(study, {})
    predate(tmp_path, {"optimizer.kind": "muon", "optimizer.muon_except": []})
    [new] = begun(study, {"seeds": 2})
    assert (new.seed, new.optimizer.kind) == (1, "muon")


def test_a_study_keeps_the_task_and_the_steps_that_its_recipe_had(begun, tmp_path):
    begun(loopjax.Study("arithmetic:demo", {"loop": {}}, report=lambda results, page: None), {})
    predate(tmp_path, {})
    new = begun("families:demo", {"conditions": "loop", "seeds": 2})
    found = [(c.seed, c.task.kind, c.model.width, c.train.steps) for c in new]
    assert found == [(1, "arithmetic", 64, 400)]
