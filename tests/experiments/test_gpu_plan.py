"""The H100 tables of the manual, and the command that remakes them."""

import json
import sys
from pathlib import Path

import pytest

import loopjax
from loopjax.planning.catalogue import shipped
from loopjax_experiments.speed import gpu_plan
from loopjax_experiments.speed.gpu_plan import CASES, DETAILS, KEPT, PAGE, kept_answers, with_tables

ROOT = Path(__file__).parents[2]
SHARES = {"matmuls": 0.5, "attention": 0.1, "other": 0.3, "collectives": 0.1}
ANSWER = gpu_plan.SOUND | {"job": "train", "modelled_step_shares": SHARES}


def test_every_paper_config_has_a_row_that_sets_no_key():
    published = {f"{x['name']}:paper" for x in shipped()["configs"] if "paper" in x["sizes"]}
    plain = {case.config for case in CASES.values() if not case.overrides and not case.options}
    assert len(published) > 10 and published - plain == {"dory:paper"}  # The page says why.


def test_the_tables_follow_from_the_kept_answers():
    page = "".join((ROOT / path).read_text("utf-8") for path in (PAGE, DETAILS))
    assert {place[2] for place in gpu_plan.PLACE.finditer(page)} == gpu_plan.TABLES.keys()
    assert page == with_tables(page, kept_answers(ROOT / KEPT)), "Run gpu_plan with --keep."


def test_a_kept_row_is_planned_again_only_if_that_is_asked_or_its_question_changed(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for path in (KEPT, PAGE, DETAILS):
        path.parent.mkdir(parents=True)
    PAGE.write_text("Before.\n\n<!-- gpu_plan training -->\n| old |\n\nAfter.\n")
    DETAILS.write_text("<!-- gpu_plan steps -->\n")
    asked = []

    def plan(config, *_):
        asked.append(config)
        return ANSWER | {"modelled_step_seconds": len(asked) / 10}

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gpu_plan", "--keep", *words])
        gpu_plan.main()

    monkeypatch.setattr(loopjax, "plan", plan)
    run("--only", "mealy")
    run("--only", "mealy", "hrm")
    run("--again", "--only", "hrm")
    monkeypatch.setitem(CASES, "mealy", CASES["mealy"]._replace(topology="h100-4"))
    run("--only", "mealy", "hrm")
    assert asked == ["mealy:paper", "hrm:paper", "hrm:paper", "mealy:paper"]
    page = PAGE.read_text()
    assert "| 300 ms |" in page and "| 400 ms |" in page
    assert DETAILS.read_text().count("| 50% | 10% | 30% | 10% |") == 2
    assert "old" not in page and page.endswith("|\n\nAfter.\n")

    with pytest.raises(SystemExit, match="maze: fused_attention is True"):
        run("--only", "maze")
    assert list(json.loads(KEPT.read_text())) == ["mealy", "maze", "hrm"]
