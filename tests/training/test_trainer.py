import math
import shutil

import jax
import numpy as np
import pytest

import loopjax
from loopjax import UserError
from loopjax.layers.parameters import named_parameters


def losses(run):
    return [row["loss"] for row in loopjax.read_metrics(run)]


def untimed(run):
    return [row | {"tokens_per_second": 0} for row in loopjax.read_metrics(run)]


def assert_same_weights(a, b):
    for name, value in named_parameters(a).items():
        np.testing.assert_array_equal(value, named_parameters(b)[name], err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2},
        {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "mesh.gather_once": False},
        {"mesh.fsdp": 2, "train.micro_batches": 4, "model.remat": "products"},
    ],
)
def test_the_mesh_and_micro_batches_keep_the_losses(tmp_path, random_depth, unbroken, change):
    model = loopjax.train("lm:smoke", tmp_path, random_depth | change)
    assert len(losses(tmp_path)) == 10
    for ours, theirs in zip(untimed(tmp_path), untimed(unbroken[0]), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    kernel = named_parameters(model)["groups.0.blocks.0.ffn.up.kernel"]
    shards = change["mesh.fsdp"] * change.get("mesh.tensor", 1)
    assert kernel.addressable_shards[0].data.size == kernel.size // shards


def test_a_moved_folder_loads_alone_and_gives_its_logged_bits_per_byte(tmp_path, small_run):
    text = b"a line of text.\nand one more.\n"
    (tmp_path / "valid.txt").write_bytes(text)
    overrides = small_run | {"data.valid": str(tmp_path / "valid.txt"), "train.steps": 2}
    loopjax.train("lm:smoke", tmp_path / "run", overrides)
    shutil.rmtree(tmp_path / "run" / "data")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    model, last = loopjax.load(moved), loopjax.read_metrics(moved)[-1]

    ids = np.array([model.tokenizer.end_of_text, *text, model.tokenizer.end_of_text])
    for loops in (1, 2, 3):
        nats = 0
        for start in range(0, len(text), 16):
            window = ids[start : start + 17]
            logits = np.asarray(model(window[None, :-1], loops=loops).logits[0], np.float64)
            chosen = logits[np.arange(len(logits)), window[1:]]
            nats += (np.log(np.exp(logits).sum(-1)) - chosen).sum()
        expected = nats / math.log(2) / len(text)
        assert last[f"valid/bits_per_byte_at_{loops}"] == pytest.approx(expected, abs=1e-4)
    assert last["valid/bits_per_byte"] == last["valid/bits_per_byte_at_3"]
    assert list((moved / "tensorboard").glob("events.*"))


def test_a_finished_run_is_left_alone_and_another_run_is_refused(tmp_path, random_depth, unbroken):
    run, overrides = shutil.copytree(unbroken[0], tmp_path / "run"), random_depth
    (tmp_path / "other.txt").write_text("other text " * 200)
    for change, message in [
        ({"model.width": 32}, "model.width was 16 and is now 32"),
        ({"seed": 1}, "seed was 0"),
        ({"data.train": str(tmp_path / "other.txt")}, "different data"),
        ({"train.steps": 5}, "already past"),
    ]:
        with pytest.raises(UserError, match=message):
            loopjax.train("lm:smoke", run, overrides | change)
    assert_same_weights(loopjax.train("lm:smoke", run, overrides), unbroken[1])
    assert loopjax.read_metrics(run) == loopjax.read_metrics(unbroken[0])


class Poisoned(loopjax.Task):
    def __init__(self, batch_size, seed):
        self.tokens = np.arange(batch_size * 4).reshape(batch_size, 4)

    def batch(self, step):
        weights = np.full(self.tokens.shape, np.nan if step == 5 else 1, np.float32)
        return {"inputs": self.tokens, "targets": self.tokens, "weights": weights}


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(tmp_path, small_run):
    small_run = {key: x for key, x in small_run.items() if not key.startswith("data.")}
    own = {"task.kind": Poisoned, "model.vocab_size": 32, "train.checkpoint_every": 2}
    own["optimizer.max_skips"] = 0
    with pytest.raises(UserError, match=r"not finite .* at step 6"):
        loopjax.train("lm:smoke", tmp_path, small_run | own)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4"]
    assert all(np.isfinite(x).all() for x in named_parameters(loopjax.load(tmp_path)).values())


class Halved(loopjax.Block):
    def __call__(self, x, context, cache):
        y, cache = super().__call__(x, context, cache)
        return (x + y) / 2, cache


def own_objective(model, batch, key, scale):
    total = model.losses(model.run(batch, batch["plan"]).state, batch).sum()
    return {
        "loss": (scale * total, batch["weights"].sum()),
        "plain": (total, batch["weights"].sum()),
    }


def test_a_users_block_and_objective_train_with_frozen_parameters(tmp_path, small_run):
    own = {"model.block": Halved, "objective.kind": own_objective, "objective.scale": 2.0}
    config = loopjax.load_config("lm:smoke", small_run | own | {"optimizer.frozen": ("embedding",)})
    config.train.keep_checkpoints, config.train.checkpoint_every = 2, 5
    last = loopjax.train(config, tmp_path)
    row = loopjax.read_metrics(tmp_path)[-1]
    assert row["loss"] == pytest.approx(2 * row["plain"])

    with pytest.raises(UserError, match="config="):
        loopjax.load(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "10")
    earlier = loopjax.load(tmp_path, config=config)
    assert isinstance(earlier.groups[0].blocks[0], Halved)
    for name, value in named_parameters(last).items():
        assert np.array_equal(value, named_parameters(earlier)[name]) == (name == "embedding")


def test_a_profile_holds_the_chosen_steps_and_changes_no_loss(tmp_path, random_depth, unbroken):
    loopjax.train("lm:smoke", tmp_path, random_depth | {"train.profile_steps": (8, 9)})
    assert losses(tmp_path) == losses(unbroken[0])
    [trace] = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert names.count("step") == 2


@pytest.mark.parametrize("steps", [0, 11, (3, 2), (1, 2, 3)])
def test_a_profile_of_steps_that_do_not_run_is_refused(tmp_path, steps):
    with pytest.raises(UserError, match=r"train\.profile_steps"):
        loopjax.train("lm:smoke", tmp_path, {"train.profile_steps": steps})
