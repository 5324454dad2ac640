"""A user's cell goes through the whole library, with nothing else written."""

from pathlib import Path

import jax
import numpy as np
import pytest

import loopjax
from loopjax_experiments import two_states

pytestmark = pytest.mark.slow

FILE = f"{two_states.__file__}:smoke"


class Stop(Exception):
    pass


def stop_after_step_3(row):
    if row["step"] > 3:
        raise Stop


@pytest.fixture(scope="module")
def config(small_run):
    sharded = {"mesh.fsdp": 2, "mesh.tensor": 2, "train.checkpoint_every": 2, "train.steps": 6}
    own = {"model.options.settling": "0.5", "train.validate_loops": (5,)}
    return loopjax.load_config(FILE, small_run | sharded | own)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    loopjax.train(config, folder := tmp_path_factory.mktemp("two_states"))
    return folder


def test_it_is_short_and_uses_public_names_alone():
    text = Path(two_states.__file__).read_text()
    assert len(text.splitlines()) <= 40 and "from loopjax" not in text


def test_it_trains_with_its_auxiliary_loss_and_resumes(config, run, tmp_path):
    with pytest.raises(Stop):
        loopjax.train(config, tmp_path, callbacks=[stop_after_step_3])
    loopjax.train(config, tmp_path)
    rows = loopjax.read_metrics(run)
    assert [row["loss"] for row in loopjax.read_metrics(tmp_path)] == [row["loss"] for row in rows]
    assert rows[-1]["loss"] < rows[0]["loss"] and rows[0]["cell/loss"] > 1e-3
    assert "valid/accuracy_at_5" in rows[-1] and "valid/loss_at_4" not in rows[-1]

    free = {"model.options.settling": 0, "train.steps": 1, "train.validate_loops": ()}
    loopjax.train(config, tmp_path / "free", free)
    [first] = loopjax.read_metrics(tmp_path / "free")
    assert first["loss"] == pytest.approx(rows[0]["loss"] - rows[0]["cell/loss"], rel=1e-5)
    assert first["gradient_norm"] != pytest.approx(rows[0]["gradient_norm"], rel=1e-5)
    with pytest.raises(loopjax.UserError, match="different run"):
        loopjax.train(config, run, {"model.options.settling": 0})


def test_an_objective_that_drops_the_auxiliary_loss_is_refused(config, tmp_path):
    def own(model, batch, key):
        return {"loss": (model.losses(model.run(batch, batch["plan"]).state, batch).sum(), 1.0)}

    with pytest.raises(loopjax.UserError, match="side_terms"):
        loopjax.train(config, tmp_path, {"objective.kind": own})


def test_it_is_checked_generates_and_exits(config, run):
    model = loopjax.load(run, config=config)
    assert all(found.passed for found in loopjax.check(model).findings.values())
    prompts = np.array([list(b"12 ti"), list(b"7 is ")])
    scores = loopjax.record(model, prompts, prompts).scores["hidden_l2"]
    for rule in ({}, {"readout": "hidden_l2", "threshold": float(np.median(scores[1]))}):
        written = loopjax.generate(model, prompts, 6, stop_tokens=(), return_depths=True, **rule)
        output = model(np.hstack([prompts, [new.output for new in written]]), **rule)
        assert [new.output for new in written] == output.logits[:, 4:-1].argmax(-1).tolist()
    assert [new.depths for new in written] == output.exit_loops[0, :, 4:-1].tolist()
    assert set(np.unique(output.exit_loops)) == {2, 3}


@pytest.mark.longest
def test_it_is_diagnosed_and_exported(config, run, corpus, tmp_path):
    loopjax.diagnose(run, corpus, config=config, workdir=tmp_path / "diagnosis", limit=8)
    assert (tmp_path / "diagnosis" / "policy.json").exists()
    loopjax.export(run, tmp_path / "export", config=config)
    # The folder knows the options. Only the class has to come from the file.
    model, exported = (
        loopjax.load(run, config=config),
        loopjax.load(tmp_path / "export", config=FILE),
    )
    assert exported.config.options.settling == 0.5
    jax.tree.map(np.testing.assert_array_equal, exported([[1, 2, 3]]), model([[1, 2, 3]]))
