"""A study pools only runs that read the same content."""

import shutil
from pathlib import Path

import pytest

import loopjax
from loopjax import Study, UserError
from loopjax.studies.definition import Design
from loopjax.studies.measured import measured_digests

pytestmark = pytest.mark.interpreted

MORE = {"seeds": 2}


class Fading(loopjax.Cell):
    kept = 0.9

    def __call__(self, state, step):
        return self.run_blocks(self.kept * state + 0.1 * step.source, step)


def write(name, word, count=100):
    Path(name).write_text("".join(f"{word} {n * n}\n" for n in range(count)))


def measure(model, run):
    yield {"metric": "loops", "value": model.loops}


def make_study(small_run, **keys):
    shared = {key: value for key, value in small_run.items() if not key.startswith("model.")}
    inputs = {"init.source": "source", "data.train": "train.txt", "train.steps": 1}
    inputs |= {"eval.tasks": "text=bench.txt", "model.cell": Fading}
    config = loopjax.load_config("finetune", shared | inputs | keys)
    return Study(config, {"four": {"model.loops": 4}}, measure=measure, report=lambda *_: None)


@pytest.fixture(scope="module")
def project(tmp_path_factory, small_run):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write("train.txt", "train")
        write("bench.txt", "bench", 5)
        loopjax.train("lm:smoke", "source", small_run | {"model.injection": "none"})
        loopjax.study(make_study(small_run), "study")
    return folder


@pytest.fixture
def study(project, small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    return make_study(small_run)


def test_a_condition_at_its_default_overrules_the_source(study):
    assert loopjax.load("source").loops == 3
    assert loopjax.study(study, "study").where(metric="loops").values() == [4]
    unset = Study(study.config, {"four": {}}, measure=measure)
    with pytest.raises(UserError, match=r"model\.loops came from init\.source"):
        loopjax.study(unset, "study", MORE)


@pytest.mark.parametrize("changed", ["data.train", "eval.tasks", "init.source", "model.cell"])
def test_a_second_seed_is_refused_after_an_input_has_changed(study, changed, monkeypatch):
    if changed == "init.source":
        loopjax.train(None, "source", {"train.steps": 11})
    elif changed == "model.cell":
        monkeypatch.setattr(Fading, "kept", 0.8)
    else:
        write("train.txt" if changed == "data.train" else "bench.txt", "edited")
    with pytest.raises(UserError, match=rf"different data or code.*\({changed}"):
        loopjax.study(study, "study", MORE)
    assert not Path("study/runs/four/seed_1").exists()
    assert loopjax.study(study, "study", report_only=True).values() == [4]


def test_inputs_may_be_renamed_but_not_exchanged(study, small_run):
    Path("train.txt").rename("moved.txt")
    Path("source").rename("base")
    moved = {"data.train": "moved.txt", "init.source": "base"}
    assert loopjax.study(make_study(small_run, **moved), "study").values() == [4]
    write("moved.txt", "other")
    with pytest.raises(UserError, match="different data"):
        loopjax.study(make_study(small_run, **moved), "study", report_only=True)


def test_what_measures_a_run_is_known_by_its_content(tmp_path):
    def digests(body, text="scored"):
        (tmp_path / "bench.txt").write_text(text)
        names = {}
        exec(f"def half(x):\n    return x / 2\ndef measure(model, run):\n    {body}", names)
        options = {"tasks": f"text={tmp_path / 'bench.txt'}"}
        study = Study("lm:smoke", {"a": {}}, options=options, measure=names["measure"])
        return measured_digests(Design(study, {}))

    first = digests("return half(1)")
    assert digests("return half( 1 )  # a comment") == first
    assert digests("return half(2)") != first != digests("return half(1)", "edited")
