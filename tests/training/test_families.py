"""What the newer families add to a step gives the same result on any mesh."""

import json

import pytest

import loopjax

pytestmark = pytest.mark.interpreted

ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1, "train.log_every": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("parcae:smoke", {"model.prelude": 0, "depth.max_loops": 3}),
        ("mor:smoke_token", {"model.prelude": 0, "model.coda": 0, "model.loops": 2}),
    ],
)
def test_rows_on_two_devices_train_as_on_one(name, changes, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("loopjax.training.trainer.Trainer._scores", lambda *arguments: {})
    for devices in (1, 2):
        given = {"data.train": str(corpus), "mesh.fsdp": devices}
        loopjax.train(name, tmp_path / str(devices), ONE_DEVICE | changes | given)
    for one, two in zip(*(loopjax.read_metrics(tmp_path / n) for n in "12"), strict=True):
        for key in ("loss", "gradient_norm", "loops"):
            assert one[key] == pytest.approx(two[key], rel=1e-4)
    assert one.get("cell/balance_loss") or one["loops"] % 1


def test_hrm_text_trains_on_prompts_and_answers(tmp_path):
    rows = ({"prompt": f"{n}+1=", "answer": str(n + 1)} for n in range(60))
    (file := tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    given = {
        "data.train": str(file),
        "model.options.latent_steps": 1,
        "optimizer.learning_rate": 0.03,
    }
    loopjax.train("hrm_text:smoke", tmp_path / "run", ONE_DEVICE | given)
    first, *_, last = loopjax.read_metrics(tmp_path / "run")
    assert last["valid/loss"] < first["loss"]
