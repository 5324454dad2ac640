"""No command writes in a folder while another does, on a disk or in a bucket."""

import pytest
from flax import nnx

import loopjax
from loopjax.data.store import claim
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError
from loopjax.storage import leases
from loopjax.storage.paths import as_path, owning
from loopjax.studies import runner

BUSY = "Another process is using"


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(leases, "POLL_SECONDS", 0.01)
    return as_path(tmp_path / "out" if request.param == "disk" else "gs://bucket/out")


def written(folder):
    return [p.name for p in folder.glob("**/*") if p.is_file() and not p.name.endswith(".lock")]


def make_study(measure=lambda model, run: [{"metric": "score", "value": 1}], **options):
    return loopjax.Study("lm:smoke", {"a": {}}, seeds=1, measure=measure, **options)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (lambda out, corpus: loopjax.train("lm:smoke", out), BUSY),
        (lambda out, corpus: loopjax.study(make_study(), out), BUSY),
        (lambda out, corpus: loopjax.study(make_study(rate_factors=(1, 2)), out), BUSY),
        (lambda out, corpus: loopjax.prepare(corpus, out), "already holds .lock"),
        (lambda out, corpus: loopjax.export("absent", out), "already holds .lock|only local"),
    ],
)
def test_a_command_is_refused_an_owned_folder(folder, corpus, command, cause):
    with owning(folder), pytest.raises(UserError, match=cause):
        command(str(folder), str(corpus))
    assert not written(folder)


def test_an_analysis_is_refused_an_owned_folder(folder, corpus):
    config = loopjax.ModelConfig(vocab_size=257, context=16, width=8, heads=2, blocks=1, loops=2)
    model = loopjax.LoopedTransformer(config, rngs=nnx.Rngs(0))
    model.tokenizer = Tokenizer.load("bytes")
    with owning(folder):
        with pytest.raises(UserError, match=BUSY):
            loopjax.diagnose(model, workdir=str(folder), text=str(corpus), limit=4)
        with pytest.raises(UserError, match=BUSY):
            loopjax.compare_readouts(model, f"text={corpus}", workdir=str(folder), limit=4)
    assert not written(folder)


def test_a_folder_that_is_being_prepared_is_refused(folder):
    with claim(folder), pytest.raises(UserError, match=BUSY):
        loopjax.train("lm:smoke", str(folder))
    assert not written(folder)


def test_a_study_writes_nothing_in_a_run_that_is_being_trained(folder):
    with owning(folder / "runs/a/seed_0"), pytest.raises(UserError, match=BUSY):
        loopjax.study(make_study(), str(folder))
    assert not written(folder)


def test_a_run_cannot_be_trained_while_its_study_measures_it(folder, monkeypatch):
    def measure(model, run):
        with pytest.raises(UserError, match=BUSY):
            loopjax.train("lm:smoke", run.folder)
        yield {"metric": "score", "value": 1}

    monkeypatch.setattr(runner, "train", lambda config, folder: None)
    monkeypatch.setattr(runner, "read_metrics", lambda folder: [])
    assert loopjax.study(make_study(measure), str(folder)).values() == [1]
