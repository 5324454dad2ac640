import functools
import itertools

import numpy as np
import pytest

import loopjax
from loopjax.report.results import RunStatus
from loopjax_experiments import transfer
from loopjax_experiments.scaling import law, report
from loopjax_experiments.scaling.grid import costs

CONFIG = loopjax.load_config("scaling:demo")
cost_of = functools.cache(functools.partial(costs, CONFIG))


def planted(phi, noise, seed=0, widths=(16, 32, 48, 64)):
    """The rows of a grid that follows a law. Each trunk has luck of its own."""
    rng, rows = np.random.default_rng(seed), []
    for width, loops in itertools.product(widths, (1, 2, 4, 8)):
        once, looped, flops = cost_of(width, loops, 257)
        luck = rng.normal(0, noise)
        for tokens in (200_000, 400_000, 800_000):
            loss = 1.1 + 9 * (once + loops**phi * looped) ** -0.3 + 60 * tokens**-0.4
            about = {"width": width, "loops": loops, "once": once, "looped": looped}
            about |= {"tokens": tokens, "flops": flops * tokens, "seed": 0, "metric": "loss"}
            value = loss * np.exp(luck + rng.normal(0, noise / 2))
            rows.append({"condition": f"width{width}_loops{loops}", "value": value, **about})
    return rows


def page_of(rows, folder, **more):
    about = {"condition": rows[0]["condition"], "seed": 0}
    extra = [about | {"metric": k, "value": x} for k, x in {"vocab_size": 257, **more}.items()]
    runs = [RunStatus(name, 0, "finished") for name in {row["condition"] for row in rows}]
    page = loopjax.Page("", results := loopjax.Results(rows + extra, runs, CONFIG), folder)
    report(results, page)
    return " ".join(page.statements)


def test_the_fit_recovers_planted_exponents_within_its_intervals():
    """A 90% interval holds fewer than 15 of 20 about one time in a hundred."""
    held = 0
    for seed, phi in enumerate(np.linspace(0, 1, 20)):
        rows = planted(phi, 0.002, seed)
        sizes = law.Sizes(*(np.array([x[key] for x in rows], float) for key in law.Sizes._fields))
        losses, trunks = (np.array([row[key] for row in rows]) for key in ("value", "condition"))
        laws = law.bootstrap(law.fit(sizes, losses), sizes, losses, trunks)
        low, high = law.interval([each.phi for each in laws])
        assert high - low < 0.15
        held += low <= phi <= high
    assert held >= 15


def test_the_advice_follows_the_law_and_says_when_the_data_cannot_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(law, "DRAWS", 40)
    assert "Loops: 1." in page_of(planted(0.0, 0.001), tmp_path, budget=1e11)
    assert "Loops: 8." in page_of(planted(1.5, 0.001), tmp_path, budget=2e11)
    assert "too far from the grid" in page_of(planted(0.5, 0.001), tmp_path, budget=1e20)
    assert "% of the fits" in page_of(planted(0.5, 0.05), tmp_path, budget=1e11)
    assert "needs at least 3 widths" in page_of(planted(0.5, 0, widths=(16, 32)), tmp_path)


def test_the_best_rate_lies_between_those_that_were_tried():
    rows = [{"rate": rate, "value": np.log(rate / 3) ** 2} for rate in (1, 2, 4, 8)]
    assert transfer.best_rate(loopjax.Results(rows, [], None)) == pytest.approx(3)


@pytest.mark.slow
def test_a_cooldown_ends_where_a_run_planned_at_its_length_does(small_run, tmp_path):
    keys = {key: x for key, x in small_run.items() if not key.startswith("model.")}
    results = loopjax.study(
        "scaling:smoke", tmp_path / "study", keys | {"conditions": "width8_loops2"}
    )
    short, whole = results.where(metric="loss").rows
    assert (short["tokens"], whole["tokens"]) == (8 * 8 * 16, 16 * 8 * 16)
    loopjax.train("scaling:smoke", tmp_path / "run", keys | {"model.loops": 2, "train.steps": 8})
    assert short["value"] == loopjax.read_metrics(tmp_path / "run")[-1]["valid/loss"]
