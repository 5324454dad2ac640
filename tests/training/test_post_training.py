"""DPO and GRPO, against plain calls of the model, on a mesh, and across a kill."""

import json
import signal

import jax
import numpy as np
import pytest
from scipy import special

import loopjax
from loopjax import UserError
from loopjax.layers.parameters import named_parameters
from loopjax.runs.checkpoints import restore
from loopjax.training.rollouts import Rollouts

ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}
MESH = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}
COMMON = ONE_DEVICE | {"train.steps": 2, "train.log_every": 1, "optimizer.warmup_steps": 0}
COMMON |= {"optimizer.learning_rate": 1e-2, "train.batch_size": 8}
SAMPLING = {"task.group_size": 4, "task.max_new_tokens": 3}
PAIRS = [(f"{n}:", "yes" * (1 + n % 2), f"no {n}") for n in range(10)]


@pytest.fixture(scope="module")
def inputs(random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("post")
    loopjax.export(random_model("ouro"), folder / "model")
    for name, pairs in (("train", PAIRS[:8]), ("valid", PAIRS[8:])):
        rows = [
            {"prompt": asked, "chosen": good, "rejected": bad, "answer": "y"}
            for asked, good, bad in pairs
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    names = {"init.source": "model", "data.train": "train.jsonl", "data.valid": "valid.jsonl"}
    return COMMON | {key: str(folder / name) for key, name in names.items()}


def log_probs(model, prompt, answer, temperature=1.0, **options):
    ids = np.array([*prompt, *answer])
    logits = model(np.pad(ids, (0, 16 - len(ids)))[None], **options).logits[0] / temperature
    places = np.arange(len(prompt), len(ids))
    return special.log_softmax(np.float64(logits), -1)[places - 1, ids[places]]


def untimed(run):
    return [row | {"tokens_per_second": 0} for row in loopjax.read_metrics(run)]


@pytest.mark.slow
def test_dpo_starts_at_log_2_and_its_reference_is_the_model_without_adapters(inputs, tmp_path):
    keys = inputs | {"train.length": 16, "train.steps": 3, "model.lora_rank": 2}
    tuned = loopjax.train("finetune:lora_dpo", tmp_path, keys)
    first, _, last = loopjax.read_metrics(tmp_path)
    assert first["loss"] == pytest.approx(np.log(2)) and last["loss"] < first["loss"] - 0.01
    source, tokenizer = loopjax.load(inputs["init.source"]), tuned.tokenizer

    def reward(asked, answer):
        [prompt] = tokenizer.encode_prompts([asked])
        ids = [*answer.encode(), tokenizer.end_of_text]
        return 0.1 * (log_probs(tuned, prompt, ids) - log_probs(source, prompt, ids)).sum()

    margins = np.array([reward(asked, good) - reward(asked, bad) for asked, good, bad in PAIRS[8:]])
    expected = -special.log_expit(margins).mean()
    assert last["valid/preference_loss"] == pytest.approx(expected, abs=1e-5)

    # The checkpoint holds no second copy of the frozen weights.
    name = "groups.0.blocks.0.ffn.up.kernel"
    for suffix, is_held in (("kernel", False), ("lora_b", True)):
        key = name.replace("kernel", suffix)
        x = named_parameters(tuned)[key]
        wanted = {"teacher": {key: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)}}
        try:
            held = restore(tmp_path / "checkpoints" / "3", wanted, partial=True)[0]["teacher"][key]
        except UserError:
            held = None
        assert isinstance(held, jax.Array) == is_held


@pytest.fixture
def batches(monkeypatch):
    """Each batch of rollouts, with the weights that wrote it."""
    seen, batch = [], Rollouts.batch

    def kept(self, step, model):
        seen.append((batch(self, step, model), jax.tree.map(jax.numpy.copy, model)))
        return seen[-1][0]

    monkeypatch.setattr(Rollouts, "batch", kept)
    return seen


def ascii_count(completion):
    return sum(character.isascii() for character in completion)


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights",
    ["last", "gate", "rising"],
)
def test_grpos_loss_is_that_of_plain_calls(weights, inputs, batches, tmp_path):
    keys = inputs | SAMPLING | {"task.reward": ascii_count, "task.temperature": 0.8}
    keys |= {"objective.loop_weights": weights, "objective.beta": 0.5, "task.loop_cost": 0.01}
    loopjax.train("finetune:grpo", tmp_path, keys)
    (_, source), (batch, model) = batches
    groups = (batch["reward"] - 0.01 * batch["loops_used"]).reshape(2, 4)
    advantages = (groups - groups.mean(1, keepdims=True)) / groups.std(1, ddof=1, keepdims=True)

    losses = []
    for row, advantage in enumerate(advantages.ravel()):
        places = np.flatnonzero(batch["weights"][row])
        prompt, answer = batch["inputs"][row, : places[0] + 1], batch["targets"][row, places]
        assert batch["reward"][row] == sum(answer < 128)
        by_loop = np.stack([log_probs(model, prompt, answer, 0.8, loops=n) for n in (1, 2, 3)], -1)
        gates = model(np.pad(batch["inputs"][row], (0, 16))[None, :16]).gate_logits[0, 0, places]
        shares = {"last": [0, 0, 1], "rising": np.arange(1, 4) / 6}
        shares["gate"] = loopjax.exit_distribution(gates)
        gap = log_probs(source, prompt, answer, 0.8) - by_loop[:, -1]
        losses += [*-advantage * (by_loop * shares[weights]).sum(-1) + 0.5 * (np.expm1(gap) - gap)]
    logged = loopjax.read_metrics(tmp_path)[-1]
    assert logged["loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert logged["kl"] > 1e-3 and logged["sampling_gap"] < 1e-4


@pytest.mark.slow
def test_a_run_whose_rewards_never_differ_shows_an_answer(inputs, tmp_path, caplog):
    keys = SAMPLING | {"task.reward": lambda completion, answer: 0, "train.steps": 6}
    loopjax.train("finetune:grpo", tmp_path, inputs | keys)
    assert caplog.text.count("nothing was learned") == 1 and "answer is 'y'" in caplog.text


@pytest.mark.slow
def test_tokens_that_left_early_are_trained_at_the_depth_that_wrote_them(inputs, tmp_path):
    keys = inputs | SAMPLING | {"task.readout": "gate", "task.threshold": 0.5}
    loopjax.train("finetune:grpo", tmp_path, keys | {"task.loop_cost": 0.1})
    for row in loopjax.read_metrics(tmp_path):
        assert row["answer_tokens"] < row["loops_used"] < 3 * row["answer_tokens"]
        assert row["sampling_gap"] < 1e-4 and row["varied_groups"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("config", ["finetune:dpo", "finetune:lora_grpo"])
@pytest.mark.longest
def test_a_mesh_gives_the_steps_of_one_device(config, inputs, tmp_path):
    own = SAMPLING | {"task.reward": ascii_count} if "grpo" in config else {"train.length": 16}
    for name, mesh in (("one", ONE_DEVICE), ("mesh", MESH)):
        loopjax.train(config, tmp_path / name, inputs | own | mesh)
    for one, mesh in zip(untimed(tmp_path / "one"), untimed(tmp_path / "mesh"), strict=True):
        assert one["gradient_norm"] > 0 and mesh == pytest.approx(one, abs=2e-3, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["finetune:lora_dpo", "finetune:grpo"])
def test_a_killed_run_resumes_bit_for_bit(config, inputs, start, tmp_path):
    exits = {"task.readout": "gate", "task.threshold": 0.5, "task.loop_cost": 0.1}
    keys = inputs | (SAMPLING | exits if "grpo" in config else {"train.length": 16})
    keys |= {"train.steps": 8, "train.checkpoint_every": 2}
    whole = named_parameters(loopjax.train(config, tmp_path / "whole", keys))
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    command = ["train", config, f"--workdir={tmp_path / 'run'}", *flags]
    child = start("with_fault", command, tmp_path / "errors", "signal_as_logged", 5, signal.SIGKILL)
    child.join(300)
    assert child.exitcode == -signal.SIGKILL and any(tmp_path.glob("run/checkpoints/[24]"))
    for name, value in named_parameters(loopjax.train(config, tmp_path / "run", keys)).items():
        np.testing.assert_array_equal(value, whole[name], err_msg=name)
    assert untimed(tmp_path / "run") == untimed(tmp_path / "whole")
    assert all(row["gradient_norm"] > 0 for row in untimed(tmp_path / "run"))


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ("finetune:answers", {"objective.kind": "dpo"}, "need each other"),
        ("finetune:grpo", {"task.group_size": 3}, "multiple of task.group_size"),
        ("finetune:grpo", {"task.max_new_tokens": 32}, "max_new_tokens=32, longer than"),
        ("finetune:grpo", SAMPLING | {"depth.kind": "uniform"}, "depth that generated it"),
        ("finetune:grpo", SAMPLING | {"task.reward": lambda text: 1}, "`completion`"),
        ("finetune:grpo", SAMPLING | {"task.reward": lambda completion, **_: 1}, "stay empty"),
        ("finetune:grpo", SAMPLING | {"task.reward": lambda completion: None}, "finite number"),
        ("finetune:grpo", SAMPLING | {"objective.power": 2.0}, "objective.power has no effect"),
    ],
)
def test_a_run_that_could_not_learn_is_refused(config, keys, message, inputs, tmp_path):
    with pytest.raises(UserError, match=message):
        loopjax.train(config, tmp_path, inputs | keys)
