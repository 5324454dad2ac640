import csv
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import loopjax
from loopjax.analysis.diagnosis import examples, passes
from loopjax.cli import main
from loopjax.generation.policy import read_policy

pytestmark = pytest.mark.interpreted

REFERENCE = Path(__file__).parents[1] / "pretrained" / "reference"
IDS = np.random.default_rng(0).integers(0, 97, (8, 13))
OWN_BLOCK = Path(__file__).parents[2] / "experiments" / "own_block.py"


@pytest.fixture(autouse=True, scope="module")
def small_batches_and_two_readouts():
    """Each readout is one more program to compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(examples, "TOKENS_PER_SHARD", 36)
        patch.setattr(passes, "READOUTS", {n: passes.READOUTS[n] for n in ("gate", "top1")})
        yield


def values(results, condition, metric):
    return results.where(condition=condition, metric=metric).values()


def losses(logits):
    return -np.take_along_axis(log_softmax(np.asarray(logits), -1), IDS[:, 1:, None], -1)[..., 0]


def test_every_figure_equals_that_of_plain_calls_of_the_model(tmp_path):
    model, inputs = loopjax.load(REFERENCE / "huginn"), IDS[:, :-1]
    results = loopjax.diagnose(model, IDS, tmp_path, tolerance=0.5)
    logits = np.stack([model(inputs, plan=loopjax.Plan.fixed(n, 16)).logits for n in range(1, 17)])
    by_loop, answers = np.stack([losses(each) for each in logits]), logits.argmax(-1)
    np.testing.assert_allclose(values(results, "plain", "loss"), by_loop.mean((1, 2)), rtol=1e-4)

    arrival = np.ones(inputs.shape, int)
    for loop in (2, 3, 4):
        arrival[answers[loop - 1] != answers[loop - 2]] = loop
    assert values(results, "plain", "mean_arrival") == pytest.approx([arrival.mean()])
    for delay in range(3):
        after = np.minimum(arrival + delay, 4)
        frozen = losses(model(inputs, edit=loopjax.Freeze(after)).logits).mean()
        cached = np.take_along_axis(by_loop, after[None] - 1, 0).mean()
        found = [values(results, form, "loss")[delay] for form in ("frozen", "cached")]
        assert found == pytest.approx([frozen, cached], rel=1e-4)

    # After a prompt of one token, the last loop's cache is a single slot.
    one_slot = losses(loopjax.load(REFERENCE / "huginn", cache_sharing=1)(inputs).logits).mean()
    cost = one_slot / by_loop[3].mean() - 1
    assert values(results, "last_cache", "cost") == pytest.approx([cost], abs=1e-5)
    config = model.config
    share = config.block_passes(1) / config.block_passes(4)
    assert values(results, "last_cache", "cache_share") == pytest.approx([share])

    states = np.asarray(model(inputs, loops=16, observe=loopjax.Trace()).observed)
    steps = np.linalg.norm(np.diff(states, axis=0), axis=-1).mean((1, 2))
    np.testing.assert_allclose(values(results, "plain", "step_length")[1:], steps, atol=1e-4)
    lens = results.where(metric="lens_probability", loop=2).values()
    np.testing.assert_allclose(lens, np.exp(-by_loop[1, 0]), rtol=1e-3)

    # One loop is within so wide a tolerance, and it was chosen on the even rows.
    assert values(results, "finalist", "loss") == pytest.approx([by_loop[0, ::2].mean()], rel=1e-4)
    for verified in values(results, "policy", "loss"):
        assert verified == pytest.approx(by_loop[0, 1::2].mean(), rel=1e-4)
    recommended = values(results, "policy", "recommended") == [1]
    assert read_policy(tmp_path / "policy.json").loops == (1 if recommended else 4)
    assert ("no policy is both safe and faster" in results.article) != recommended


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "reasons", "absent"),
    [
        (
            "loopformer",
            ["divides a fixed time", "is not an answer", "Only plain depths"],
            "safe_delay",
        ),
        ("adaptive_memory", ["has step scales for only 4 loops"], "retains"),
    ],
)
def test_a_question_without_meaning_gets_its_reason_and_no_number(
    tmp_path, family, reasons, absent
):
    model = loopjax.load(REFERENCE / family)
    results = loopjax.diagnose(model, IDS.tolist(), tmp_path, tolerance=0.5)
    page = (tmp_path / "report.html").read_text()
    assert all(reason in page for reason in reasons)
    assert not {absent, "lost_share", "drifts"} & set(results.distinct("metric"))
    found = values(results, "plain", "loss")
    assert len(found) == model.loops
    assert found[1] == pytest.approx(losses(model(IDS[:, :-1], loops=2).logits).mean(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.longest
def test_a_users_block_trains_resumes_generates_and_is_diagnosed(tmp_path, small_run, capsys):
    run, out, own = str(tmp_path / "run"), str(tmp_path / "out"), f"{OWN_BLOCK}:smoke"
    for steps in (2, 4):
        loopjax.train(own, run, small_run | {"train.steps": steps})
    assert [row["step"] for row in loopjax.read_metrics(run)] == [1, 2, 3, 4]
    model = loopjax.load(run, config=own)
    [new] = loopjax.generate(model, [[65, 66]], 4, stop_tokens=())
    assert new == np.asarray(model([[65, 66, *new[:-1]]]).logits)[0, 1:].argmax(-1).tolist()

    text = tmp_path / "odd.txt"
    text.write_text('<b>&"\x1b\u202e=1+1</td><script>alert(1)</script> ' * 3)
    command = ["diagnose", run, "--text", str(text), "--workdir", out, "--tolerance", "0.5"]
    with pytest.raises(SystemExit):
        main(command)
    assert "--config" in capsys.readouterr().err
    main([*command, "--config", own])
    page = Path(out, "report.html").read_text()
    assert ">&lt;</td>" in page and r">\x1b</td>" in page and "<script" not in page
    with open(Path(out, "results.csv")) as file:
        assert {"cached", "frozen", "exited"} < {row["condition"] for row in csv.DictReader(file)}
    assert json.loads(Path(out, "policy.json").read_text())["version"] == 1
    main(["generate", run, "--config", own, "--prompt", "AB", "--policy", f"{out}/policy.json"])
    assert "Mean depth" in capsys.readouterr().err


class Counter(loopjax.Network):
    """A cell says 1 once the loops reach its input, and overflows after the fifth loop."""

    loops = 3

    def __init__(self):
        self.rate = nnx.Param(jnp.ones(()))

    def run(self, batch, plan, edit=None, observe=None):
        def step(state, tick):
            return jnp.where(tick.iteration > 5, jnp.nan, state + self.rate[...])

        return loopjax.loop(step, 0.5 - batch["inputs"][..., None], plan, edit, observe)

    def read(self, state, batch):
        return jnp.concatenate([-state, state], -1)


class Cells(loopjax.Task):
    def __init__(self, batch_size, seed, cells, whole):
        self.cells, self.scored_whole = np.array(cells), whole

    def validation_batches(self, batch_size):
        cells = np.stack([self.cells] * 4)
        yield {"inputs": cells, "targets": (cells <= 3) * 1, "weights": np.ones(cells.shape)}


@pytest.mark.parametrize(
    ("cells", "whole", "accuracy"),
    [([1, 2, 3, 9], False, [0.5, 0.75, 1]), ([1, 2, 3, 9], True, [0, 0, 1]), (2, False, [0, 1, 1])],
)
def test_a_users_network_and_task_are_diagnosed_and_an_overflow_is_never_right(
    tmp_path, cells, whole, accuracy
):
    config = {"task": {"kind": Cells, "cells": cells, "whole": whole}}
    results = loopjax.diagnose(Counter(), None, tmp_path, config=config)
    assert values(results, "plain", "accuracy") == [*accuracy, 1, 1] + [0] * 7
    assert values(results, "plain", "lost_share") == [0] * 3 + [1] * 7
    assert "does not retain" in results.article and "until it overflows" in results.article
    with pytest.raises(loopjax.UserError, match="not finite"):
        loopjax.diagnose(Counter(), None, tmp_path, config=config, loops=6)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, {}, "nothing to read"),
        ("text.txt", {}, "no tokenizer"),
        ([1, 2, 97, 3], {}, "vocabulary has ids 0 to 96"),
        ([1, 2], {}, "two examples or windows"),
        (IDS, {"tolerance": 5}, "such as 0.01"),
        (IDS, {"loops": 1}, "loops must be a whole number from 2"),
        (IDS, {"max_length": 65}, "context limit of 64"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, text, options, message):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.diagnose(REFERENCE / "ouro", text, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["results.csv", "report.html", "policy.json"])
def test_files_that_are_not_a_diagnosis_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(loopjax.UserError, match=name):
        loopjax.diagnose(REFERENCE / "ouro", IDS, tmp_path)
    assert (tmp_path / name).read_text() == "{}"
