"""LoopFormer's configs, and its study."""

import json
import math
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

import loopjax
from loopjax.config.run import parse_config
from loopjax.training.objectives import make_objective
from loopjax.training.optimizer import learning_rate
from loopjax_configs.loopformer import RELATIVES
from loopjax_experiments.elastic import get_study, schedules
from loopjax_experiments.elastic.claims import claims_on_a_task

pytestmark = pytest.mark.interpreted

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TESTS = Path(__file__).parents[1]
D = 2048
ENDS = (50304 + 1024) * D + D
MATRICES = 4 * D * D + 2 * D * 5120
PLAIN_BLOCK, STEP_EMBEDDING = MATRICES + 2 * D, 256 * D + D * D + 2 * D
PAPER = {
    "": (278_169_600, 24, None),
    "_base": (ENDS + 24 * PLAIN_BLOCK, 24, "last_loop"),
    "_base_half": (ENDS + 12 * PLAIN_BLOCK, 12, "last_loop"),
    "_base_quarter": (ENDS + 6 * PLAIN_BLOCK, 6, "last_loop"),
    "_base_loop": (ENDS + 3 * PLAIN_BLOCK, 24, "last_loop"),
    "_tmlt": (278_169_600 - STEP_EMBEDDING, 24, "last_loop"),
    "_early_exit": (ENDS + 3 * PLAIN_BLOCK, 24, 0.0),
    "_early_exit_consistency": (ENDS + 3 * PLAIN_BLOCK, 24, None),
    "_tmlt_early_exit": (278_169_600 - STEP_EMBEDDING, 24, 0.0),
    "_tmlt_early_exit_consistency": (278_169_600 - STEP_EMBEDDING, 24, None),
}


@pytest.mark.parametrize("name", ["", *(f"_{name}" for name in RELATIVES)])
def test_the_paper_configs_have_the_published_size_and_recipe(name):
    run, (size, passes, loss) = (
        parse_config(loopjax.load_config(f"loopformer:paper{name}")),
        PAPER[name],
    )
    shapes = jax.eval_shape(lambda: run.make_network(nnx.Rngs(0)))
    assert sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes)) == size
    assert run.model.block_passes(run.model.loops) == passes
    assert (run.train.steps, run.train.batch_size * run.model.context) == (50_000, 491_520)
    adam = run.optimizer
    assert (adam.kind, adam.b1, adam.b2, adam.weight_decay, adam.clip) == (
        "adamw",
        0.9,
        0.95,
        0.2,
        1,
    )
    rates = learning_rate(adam, np.array([999, 2000, 26_000, 50_000]), 50_000)
    np.testing.assert_allclose(rates, [3e-4, 6e-4, 3.3e-4, 6e-5], rtol=1e-5)
    if loss == "last_loop":
        assert run.objective.kind == loss
    else:
        expected = (0.1, 0.1 if loss is None else loss, "hidden", "sequential", 12)
        assert tuple(vars(make_objective(run.objective)).values()) == expected


def test_the_paper_config_starts_from_the_authors_scales():
    narrow = {"model.width": 128, "model.ffn_width": 128, "model.vocab_size": 64}
    run = parse_config(loopjax.load_config("loopformer:paper", narrow))
    block = jax.jit(lambda: run.make_network(nnx.Rngs(0)).groups[0].blocks[0])()
    stds = [float(layer.kernel[...].std()) for layer in (block.modulation, block.ffn.down)]
    assert stds == pytest.approx([0.02, 0.02 / math.sqrt(2 * 3)], rel=0.03)


@pytest.mark.slow
def test_the_paper_config_reads_pile_shards_and_nothing_in_their_place(small_run, tmp_path):
    shrunk = {key: value for key, value in small_run.items() if key != "data.train"} | {
        "model.blocks": 1,
        "model.ffn_width": 16,
        "train.batch_size": 2,
        "train.steps": 1,
    }
    with pytest.raises(loopjax.UserError, match="sized for a real data set"):
        loopjax.train("loopformer:paper", tmp_path / "run", shrunk)
    (pile := tmp_path / "train").mkdir()
    for shard in (pile / "00.jsonl.zst", pile / "01.jsonl.zst", tmp_path / "val.jsonl.zst"):
        document = {"text": f"Document {shard.name}. " * 20, "meta": {"pile_set_name": "Pile-CC"}}
        shard.write_bytes(zstd.compress(f"{json.dumps(document)}\n".encode()))
    data = {"data.train": str(pile), "data.valid": str(tmp_path / "val.jsonl.zst")}
    model = loopjax.train("loopformer:paper", tmp_path / "run", shrunk | data)
    assert model.tokenizer.vocab_size == 50257
    [row] = loopjax.read_metrics(tmp_path / "run")
    assert row["valid/loss"] == pytest.approx(math.log(50304), abs=0.1)


def test_schedules_are_counted_and_told_apart():
    every = list(schedules.every_schedule(8, 4))
    assert len(set(every)) == 35 and {sum(schedule) for schedule in every} == {8}
    coarse = {(5, 1, 1, 1), (4, 2, 1, 1), (3, 3, 1, 1), (3, 2, 2, 1)}
    assert set(filter(schedules.is_coarse_first, every)) == coarse
    assert [schedules.front_loading(s) for s in ((2, 2, 2, 2), (5, 1, 1, 1))] == [0.5, 0.75]


@pytest.mark.slow
def test_the_study_measures_what_plain_calls_give(small_run, tmp_path, monkeypatch):
    (valid := tmp_path / "valid.txt").write_text(text := "7 times 7 is 49.\n" * 2)
    overrides = small_run | {"data.valid": str(valid), "data.valid_tokens": 32}
    overrides |= {"data.tokenizer": "bytes", "conditions": "loopformer,base_half"}
    overrides |= {"objective.sampler": "uniform"}
    results = loopjax.study("elastic:smoke", tmp_path / "out", overrides)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Benchmark accuracy: not run" in page and "under the uniform sampler" in page
    figures = {path.stem for path in (tmp_path / "out" / "figures").iterdir()}
    assert figures == {"perplexity", "schedules", "geometry", "cka", "validation_curves"}
    assert results.where(condition="base_half", metric="loss").distinct("block_passes") == [2]

    model = loopjax.load(tmp_path / "out" / "runs" / "loopformer" / "seed_0")
    tokens = np.array([256, *text.encode()[:32]])
    inputs, targets = tokens[:-1].reshape(2, 16), tokens[1:].reshape(2, 16, 1)

    def loss(*steps):
        logits = model(inputs, schedule=np.divide(steps, 4)).logits
        return -np.take_along_axis(special.log_softmax(logits, -1), targets, -1).mean()

    own, states = (
        results.where(condition="loopformer"),
        model(inputs, observe=loopjax.Trace()).observed,
    )
    steps = np.diff(np.asarray(states[1:], np.float64), axis=0)
    cosines = (steps / np.linalg.norm(steps, axis=-1, keepdims=True)).prod(0).sum(-1)
    noise = own.where(metric="noise/curvature").values()
    assert noise == pytest.approx([2 * math.pi / 3] * 4, abs=0.15)
    for at, expected in (
        ({"metric": "perplexity", "block_passes": 2}, math.exp(loss(2, 2))),
        ({"metric": "schedule_loss", "schedule": "3+1"}, loss(3, 1)),
        ({"metric": "coarse_first_gain"}, loss(1, 3) - loss(3, 1)),
        ({"metric": "entropy", "loop": 3}, float(loopjax.entropy(states[2]).mean())),
        ({"metric": "loop_curvature", "loop": 3}, np.arccos(cosines).mean()),
        ({"metric": "guess_perplexity"}, math.exp(stats.entropy(np.bincount(tokens[1:])))),
    ):
        assert own.where(**at).values() == pytest.approx([expected], rel=1e-5, abs=3e-6), at
    ranked = own.where(metric="schedule_loss")
    assert ranked.distinct("rank") == [1, 2, 3] and ranked.values() == sorted(ranked.values())

    samples = runpy.run_path(str(TESTS / "evaluation/test_benchmarks_reading.py"))["ROWS"]
    monkeypatch.chdir(tmp_path)
    Path("benchmarks").mkdir()
    for task, row in samples.items():
        Path(f"benchmarks/{task}.jsonl").write_text(json.dumps(row))
    tasks = (*get_study("paper").options["tasks"], f"text={valid}")
    again = loopjax.study("elastic:smoke", "out", overrides | {"measure.tasks": tasks})
    accuracy = again.where(metric="benchmark/acc", condition="loopformer", task="piqa")
    assert accuracy.distinct("block_passes") == [1, 2, 4]
    # With ARC once, the lengths of the choices decide two samples, and leave two choices in five
    # and four in two. The tenth is a word.
    floor = again.where(metric="mean_guess", condition="loopformer", loop=4)
    assert floor.values() == pytest.approx([(2 + 5 / 2 + 2 / 4 + 1) / 10])
    page = (tmp_path / "out" / "report.html").read_text()
    assert "accuracy: not run" not in page and "mean accuracy" in page
    assert "piqa: acc" in page and "text: bits_per_byte" in page


def test_a_curvature_like_that_of_noise_decides_nothing():
    def verdict(first, middle):
        rows = [
            {"condition": "loopformer", "seed": s, "metric": m, "loop": n, "value": v + s * n / 1e4}
            for m, n, v in (
                ("curvature", 1, first),
                ("curvature", 2, middle),
                ("noise/curvature", 1, 2.09),
            )
            for s in range(3)
        ]
        results = loopjax.Results(rows, [], loopjax.load_config("loopformer:smoke"))
        return next(x.verdict for x in claims_on_a_task(results) if "curvature" in x.claim)

    found = [verdict(*pair) for pair in ((2.1, 2.08), (1.9, 1.7), (1.7, 1.9))]
    assert found[0].startswith("untested: ") and found[1:] == ["not held", "held"]


def test_a_run_that_blew_up_is_named_and_wins_nothing(small_run, tmp_path):
    overrides = small_run | {"optimizer.learning_rate": 30.0, "conditions": "base_quarter"}
    results = loopjax.study("elastic:smoke", tmp_path, overrides)
    assert results.where(metric="perplexity").mean() is None
    assert "base_quarter, seed 0: did not learn" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"measure.tasks": "piqa=absent.jsonl"}, "absent.jsonl"),
        ({"measure.budgets": "2,4"}, "between 2 and 3"),
        ({"measure.schedule_tokens": "many"}, "must be a whole number"),
        ({"model.loops": 24, "measure.budgets": 12}, "the limit is 2,000"),
        ({"eval.tasks": "piqa=absent.jsonl", "measure.limit": 0}, "limit must be at least 1"),
        ({"task.kind": "parity"}, "sets its own tasks"),
        ({"objective.kind": "last_loop", "conditions": "loopformer_uniform"}, "objective.sampler"),
    ],
)
def test_a_bad_option_is_refused_before_any_training(overrides, message, tmp_path):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.study("elastic:smoke", tmp_path / "out", overrides)
    assert not (tmp_path / "out").exists()
