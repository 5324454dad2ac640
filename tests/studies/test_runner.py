import csv
import dataclasses
import json
import math
import shutil

import jax
import pytest

import loopjax
from loopjax import Study, UserError
from loopjax.report.claims import compare
from loopjax.report.rates import best_rate
from loopjax.studies import definition, one_run, rate_search
from loopjax.training.trainer import Diverged

pytestmark = pytest.mark.interpreted

ODD = "=1+<b>$x/y$</b>"
CONDITIONS = {"slow": {"optimizer.learning_rate": 1.0}, ODD: {"optimizer.learning_rate": 2.0}}


@pytest.fixture
def trained(monkeypatch):
    """Stands in for the trainer. Seed 7 diverges, and seed 8 is interrupted."""
    calls = []

    def train(config, folder):
        if config.seed == 7:
            raise Diverged("loss is not finite (nan) at step 3. Lower the rate.")
        if config.seed == 8:
            raise KeyboardInterrupt
        calls.append((config.optimizer.learning_rate, config.seed))

    monkeypatch.setattr(one_run, "train", train)
    monkeypatch.setattr(one_run, "read_metrics", lambda folder: [])
    return calls


def measure(model, run):
    score = run.config.optimizer.learning_rate * run.options.scale + run.seed
    yield {"metric": "learned", "value": run.seed != 6}
    yield {"metric": "score", "value": score}
    yield from ({"metric": "curve", "value": score / loop, "loop": loop} for loop in (1, 2))


def make_study(conditions=CONDITIONS, measure=measure):
    return Study("lm:smoke", conditions, seeds=2, options={"scale": 10}, measure=measure)


@pytest.fixture
def best_at(monkeypatch):
    """Gives a search the loss of a rate's distance from the one given. A rate of 0.5 diverges."""

    def set_best(best):
        def last_loss(model, run):
            assert run.config.train.for_search
            rate = run.config.optimizer.learning_rate
            yield {"metric": "loss", "value": math.nan if rate == 0.5 else abs(rate - best)}

        monkeypatch.setattr(rate_search, "_last_loss", last_loss)

    return set_best


def test_each_condition_takes_the_rate_that_was_best_at_a_seed_of_the_searchs_own(
    tmp_path, trained, best_at
):
    best_at(3.5)
    study = dataclasses.replace(
        make_study(CONDITIONS | {"twin": {}}), rate_factors=(0.5, 2), rate_from={"twin": ODD}
    )
    results = loopjax.study(study, tmp_path, {"seeds": 1})
    # Each best rate is the highest at first, so each search takes one more step of the same ratio.
    tried = [(rate, rate_search.SEED) for rate in (0.5, 2, 1, 4, 8, 16)]
    assert trained == [*tried, (2, 0), (4, 0), (4, 0)]
    assert results.where(metric="search_loss", condition=ODD).values() == [2.5, 0.5, 12.5]
    assert "at an end" not in results.article
    again = loopjax.study(study, tmp_path, {"conditions": "slow"}, report_only=True)
    assert again.where(metric="score").values() == [20, 40, 40] and len(trained) == 9
    loopjax.study(study, tmp_path, {"seeds": 1, "train.steps": 20})
    assert trained[9:] == [(2, 0), (4, 0), (4, 0)]  # The search is not extended.


def test_a_search_widens_downwards_too_and_says_when_it_stops_at_an_end(
    tmp_path, trained, best_at, monkeypatch
):
    best_at(0)
    monkeypatch.setattr(rate_search, "MOST_WIDENINGS", 2)
    study = dataclasses.replace(make_study({"slow": CONDITIONS["slow"]}), rate_factors=(1, 10))
    results = loopjax.study(study, tmp_path, {"seeds": 1})
    assert [rate for rate, _ in trained] == pytest.approx([1, 10, 0.1, 0.01, 0.01])
    assert "The best rate for slow, 0.01, is at an end" in results.article

    # Its runs have begun at that rate, so a search that may now go further must not.
    monkeypatch.setattr(rate_search, "MOST_WIDENINGS", 6)
    loopjax.study(study, tmp_path, {"seeds": 2})
    assert trained[5:] == [(pytest.approx(0.01), 1)]


def test_a_run_whose_loss_still_falls_is_flagged_and_supports_no_verdict(tmp_path, monkeypatch):
    def train(config, folder):
        """Condition `slow` is still learning at its end, and the other stopped half way."""
        stops_at = 100 if config.optimizer.learning_rate == 1 else 50
        steps = range(0, 101, config.train.validate_every)[1:]
        rows = [
            {"step": n, "valid/loss_at_1": 9, "valid/loss_at_2": 2 - min(n, stops_at) / 100}
            for n in steps
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    monkeypatch.setattr(one_run, "train", train)
    results = loopjax.study(make_study(), tmp_path, {"train.steps": 100})
    assert [run.is_falling for run in results.runs] == [True, True, False, False]
    assert len(results.runs[0].curve) == 20 and results.runs[0].curve[-1] == (100, 1.0)
    assert "support no verdict: slow (2)." in results.article
    assert (tmp_path / "figures" / "validation_curves.png").exists()
    slow, level = (results.where(metric="score", condition=name) for name in CONDITIONS)
    assert compare("", "", level, slow).verdict == "untested: slow had not levelled off"
    assert compare("", "", level, 0).verdict == "held"


def test_runs_are_paired_resumed_and_remeasured(tmp_path, trained):
    results = loopjax.study(make_study(), tmp_path, {"seed": "3"})
    assert trained == [(1, 3), (2, 3), (1, 4), (2, 4)]
    assert results.where(metric="score").values() == [13, 14, 23, 24]
    assert loopjax.study(make_study(), tmp_path, {"seed": 3}).rows == results.rows
    assert len(trained) == 4

    again = loopjax.study(make_study(), tmp_path, {"seed": 3, "measure.scale": 100})
    assert again.where(metric="score").values() == [103, 104, 203, 204]
    with pytest.raises(UserError, match=r"train\.batch_size was \d+ and is now 2\b"):
        loopjax.study(make_study(), tmp_path, {"seed": 3, "train.batch_size": 2})


def test_a_measure_that_is_added_or_removed_later_is_used(tmp_path, trained, monkeypatch):
    def measure(model, run):
        yield {"metric": "added", "value": 1}

    def metrics(**given):
        study = loopjax.Study("lm:smoke", {"a": {}}, seeds=1, **given)
        return loopjax.study(study, tmp_path).distinct("metric")

    monkeypatch.setattr(definition, "read_metrics", lambda folder: [{"step": 1, "loss": 2.0}])
    usual = metrics()
    assert metrics(measure=measure) == ["added"]
    assert metrics() == usual != ["added"]


def test_runs_of_two_lengths_are_never_pooled(tmp_path, trained, capsys):
    loopjax.study(make_study(), tmp_path, {"seeds": 1})
    longer = {"seeds": 1, "train.steps": 20}
    results = loopjax.study(make_study(), tmp_path, longer | {"conditions": "slow"})
    assert results.distinct("condition") == ["slow"] and len(trained) == 3
    said = capsys.readouterr().err
    assert "as it has no checkpoint" in said and "finished at 10 steps, so it is left out" in said
    with pytest.raises(UserError, match="Set it to 20 or more"):
        loopjax.study(make_study(), tmp_path, {"seeds": 1})
    assert len(loopjax.study(make_study(), tmp_path, longer).distinct("condition")) == 2


def test_runs_from_two_machines_are_reported_together(tmp_path, trained):
    loopjax.study(make_study(), tmp_path / "a", {"conditions": "slow"})
    loopjax.study(make_study(), tmp_path / "b", {"conditions": ODD, "seed": 1, "seeds": 1})
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    results = loopjax.study(make_study(), tmp_path / "a", report_only=True)
    assert len(trained) == 3
    assert results.where(metric="score").values() == [10, 11, 21]
    assert (ODD, 0, "not finished") in [run[:3] for run in results.runs]


def test_failures_are_named_and_kept_out_of_means_and_an_interrupt_loses_nothing(tmp_path, trained):
    overrides = {"seed": 4, "seeds": 5, "conditions": "slow"}
    with pytest.raises(KeyboardInterrupt):
        loopjax.study(make_study(), tmp_path, overrides)
    page = (tmp_path / "report.html").read_text()
    assert "14.5 (14 to 15); did not learn: 16" in page
    assert "seed 7: diverged (loss is not finite (nan) at step 3)" in page
    assert "2 finished, 1 did not learn, 1 diverged, 1 not finished" in page
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [row["value"] for row in rows if row["metric"] == "learned"] == [
        "1.0",
        "1.0",
        "0.0",
        "0.0",
    ]


def test_a_users_names_stay_text_and_the_page_fetches_nothing(tmp_path, trained):
    loopjax.study(make_study(CONDITIONS | {"..": {}}), tmp_path, {"seeds": 1})
    page = (tmp_path / "report.html").read_text()
    assert "=1+&lt;b&gt;$x/y$&lt;/b&gt;" in page and "<b>" not in page
    assert "http" not in page.split("base64")[0] and page.count('src="') == page.count('src="data:')
    assert f"'{ODD},0,score" in (tmp_path / "results.csv").read_text()
    assert len(list(tmp_path.glob("runs/*/seed_0/result.json"))) == 3


@pytest.mark.parametrize(
    ("conditions", "overrides", "message"),
    [
        ({"a": {}, "b": {"model.lops": 2}}, {}, "Condition 'b'.*Did you mean 'model.loops'"),
        ({"a": {"seed": 1}}, {}, "conditions share seeds"),
        ({"a": {}, "A": {}}, {}, "case"),
        (CONDITIONS, {"conditions": "slo"}, "Did you mean 'slow'"),
        (CONDITIONS, {"seeds": 0}, "at least 1"),
        (CONDITIONS, {"measure.scal": 1}, "Did you mean 'measure.scale'"),
        (CONDITIONS, {"optimizer.learning_rate": 1}, "each condition sets it"),
    ],
)
def test_a_mistake_stops_before_any_run(tmp_path, trained, conditions, overrides, message):
    with pytest.raises(UserError, match=message):
        loopjax.study(make_study(conditions), tmp_path, overrides)
    assert not trained


def test_foreign_files_newer_formats_and_bad_rows_are_refused(tmp_path, trained):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(UserError, match="would be lost"):
        loopjax.study(make_study(), tmp_path)
    with pytest.raises(UserError, match="one number as `value`"):
        loopjax.study(
            make_study(measure=lambda *_: [{"metric": "x", "value": [1, 2]}]), tmp_path / "a"
        )
    record = tmp_path / "a" / "runs" / "slow" / "seed_0" / "result.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 3}))
    with pytest.raises(UserError, match="Upgrade"):
        loopjax.study(make_study(), tmp_path / "a")


def test_a_sweep_in_a_users_file_has_depths_and_costs_and_can_be_extended(tmp_path, small_run):
    (tmp_path / "sweep.py").write_text(
        "import loopjax\ndef get_study():\n    return loopjax.Study('lm:smoke', {'base': {}})\n"
    )
    results = loopjax.study(tmp_path / "sweep.py", tmp_path / "out", small_run)
    last = loopjax.read_metrics(tmp_path / "out" / "runs" / "base" / "seed_0")[-1]
    by_loop = results.where(metric="valid/bits_per_byte_by_loop").values()
    assert by_loop == [last[f"valid/bits_per_byte_at_{loop}"] for loop in (1, 2, 3)]

    folder = tmp_path / "out" / "runs" / "base" / "seed_0"
    model, train = loopjax.load(folder), results.config.train
    config, length = model.config, train.length or model.config.context
    # A multiply and an add for each weight of a matrix, and for half of the attention scores.
    matrices = sum(x.size for x in jax.tree.leaves(model.groups) if x.ndim == 2)
    loop = 2 * (matrices + config.blocks * config.width * length)
    head = 2 * config.width * config.vocab_size
    table = list(csv.DictReader((tmp_path / "out" / "results.csv").read_text().splitlines()))
    assert list(table[0])[:5] == ["condition", "seed", "metric", "value", "loop"]
    for row in table:
        assert int(row["parameters"]) == sum(x.size for x in jax.tree.leaves(model))
        assert float(row["flops_per_token"]) == head + loop * int(row["loop"] or 3)
        tokens = 10 * train.batch_size * length
        assert float(row["training_flops"]) == 3 * tokens * (head + 3 * loop)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<th>Validation bits per byte</th>" in page and "quality_by_training_flops" in page

    logged = loopjax.read_metrics(folder)
    longer = loopjax.study(tmp_path / "sweep.py", tmp_path / "out", small_run | {"train.steps": 15})
    *_, last = rows = loopjax.read_metrics(folder)
    assert rows[: len(logged)] == logged and last["step"] == 15  # with their timings
    assert longer.where(metric="valid/loss").values() == [last["valid/loss"]]
    assert longer.runs[0].cost.training_flops == 1.5 * results.runs[0].cost.training_flops
    kept = json.loads((folder / "result.json").read_text())["earlier"]["10"]["rows"]
    assert [row["value"] for row in kept] == results.values()
    assert "1 of 1 runs were extended from 10 steps" in longer.article


@pytest.mark.parametrize(
    ("losses", "best"),
    [
        ({0.01: 2.0, 0.02: 1.9, 0.04: 1.95}, 0.02),
        ({0.01: 1.8922, 0.02: 1.8921, 0.04: 1.892, 0.08: 2.56}, 0.02),
        ({0.01: 1.8922, 0.02: 1.892, 0.04: math.nan}, 0.02),
        ({0.01: math.nan, 0.02: math.nan}, 0.01),
    ],
)
def test_a_search_takes_the_middle_of_the_rates_that_tie(losses, best):
    assert best_rate(losses) == best
