"""A claim that the rows cannot decide has no verdict, and one without rows is still listed."""

import dataclasses
from pathlib import Path

from loopjax_experiments.halting.claims import claims as halting_claims
from loopjax_experiments.manual import RESULTS
from loopjax_experiments.manual.kept import read_kept
from loopjax_experiments.mealy.claims import claims as mealy_claims
from loopjax_experiments.memory.claims import claims as memory_claims


def kept(name):
    return read_kept(Path(__file__).parents[2] / RESULTS / name)[1]


def verdict(claims, words):
    [found] = (each.verdict for each in claims if words in each.claim)
    return found


def test_a_kept_run_that_is_made_to_fall_takes_away_its_claims_verdict():
    results, words = kept("mealy-small"), "has lost its answer"
    assert verdict(mealy_claims(results), words) == "held"
    runs = [run._replace(curve=((1, 2.0), (10, 1.0))) for run in results.runs[:1]]
    falling = dataclasses.replace(results, runs=[*runs, *results.runs[1:]])
    assert verdict(mealy_claims(falling), words) == "untested: final_only had not levelled off"


def test_benchmarks_decide_nothing_after_brief_training():
    results = kept("memory-small")
    brief = verdict(memory_claims(results), "Five loops")
    assert brief == "untested: it needs over 100,000,000 tokens of training"
    results.config.train.steps = 1_000_000
    assert verdict(memory_claims(results), "Five loops") == "not run"


def test_a_claim_without_rows_is_listed_as_not_run():
    results = kept("halting-small")
    rows = [row for row in results.rows if row["condition"] == "mano_one_loop"]
    few = list(halting_claims(dataclasses.replace(results, rows=rows)))
    # The best joint gate has a row of its own only where it is not the linear one.
    assert len(few) == sum("best joint gate" not in x.claim for x in halting_claims(results))
    assert {each.verdict.partition(":")[0] for each in few} == {"not run", "untested"}
    assert {each.verdict for each in few if each.claim.startswith("Parity")} == {"not run"}
