from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loopjax.evaluation import numbers
from loopjax.evaluation.numbers import final_number, marked_result

READINGS = {
    "3 + 4 = 7\n#### 1,200\nQuestion: 9": "1200",
    "She pays $18.00.": "18",
    "so 9-4": "4",
    "(2+3)-4": "4",
    "#### -3.5": "-3.5",
    "7 #### none": None,
    "so #### 18 Question: 9": "18",
    "He owes -$7.": "-7",
    "He owes $-7": "-7",
    "It is -\\$1,000.50": "-1000.5",
    "to \N{MINUS SIGN}€12": "-12",
    "About .25 of it": "1/4",
    "or -.25": "-1/4",
    "It ends.25 remain": "25",
    "3{,}400 in all": "3400",
    "3,\\!400": "3400",
    "3\\,400\\,000": "3400000",
    "₹1,50,000": "150000",
    "1,2,3": "3",
    "1,2345": "2345",
    "#### 2/6": "1/3",
    "It is 2 1/2 cups": "5/2",
    "It is 2½ cups": "5/2",
    "$-\\dfrac{3}{4}$": "-3/4",
    "\\boxed{\\frac{-3}{4}} of 12": "-3/4",
    "\\frac12": "1/2",
    "#### 1/0": None,
    "1.5e3 grams": "1500",
    "12 cm^2": "12",
    "\\boxed{12 \\text{ cm}} after 3 cuts": "12",
    "\\boxed{90^\\circ}": "90",
    "\\boxed{x = 50\\%}": "50",
    "\\boxed{2\\sqrt{3}}": None,
    "\\boxed{\\sqrt{3}}": None,
    "\\boxed{2^{10}}": None,
    "#### 2^3": None,
    "#### **$42**": "42",
    "#### 42 apples": "42",
    "#### 1. Add\n2 and 2\n#### 4": "4",
    "#### 1. Add\nIt makes 4.": "4",
    "#### 3 ways to do it\nIt makes 4.": "4",
    "It makes 4.\n### Step 2": "4",
    "#### Step 1\nBoil it.": None,
    "2 and 2\n#### Final answer: 4": "4",
    "9" * 5000: 10**5000 - 1,
}


@pytest.mark.parametrize("text", READINGS, ids=lambda text: text[:30])
def test_the_final_number_is_read(text):
    assert final_number(text) == (READINGS[text] and Fraction(READINGS[text]))


@pytest.mark.parametrize(
    ("reference", "number"),
    [
        ("#### Plan\nAdd 2.\n#### 1,200\n", 1200),
        ("Half. #### 1/2", 0.5),
        ("#### -$3 dollars", -3),
        ("#### 0", 0),
        ("#### 2024\nIt rained.", None),
        ("#### Step 1", None),
        ("#### 2024 Review", None),
        ("#### 1. mix", None),
        ("##### 5", None),
        ("007", None),
    ],
)
def test_only_a_closing_mark_makes_a_reference_a_number(reference, number):
    assert marked_result(reference) == number


@pytest.fixture(scope="module")
def harness_task():
    lm_eval, yaml = pytest.importorskip("lm_eval"), pytest.importorskip("yaml")
    return yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())


PARTS = ["#### ", "####", "18", "1", "8", "0", ",", ".", "-", "$", " ", "\n", "so"]


@settings(max_examples=300)
@given(
    parts=st.lists(st.sampled_from(PARTS), max_size=5),
    result=st.sampled_from(["18", "-18", "1,800", "1.8"]),
    after=st.sampled_from(["", ".", ".0", "..", ", 1", " so"]),
)
def test_gsm8k_is_scored_by_the_harness_filters(harness_task, parts, result, after):
    from lm_eval.api.metrics import exact_match_hf_evaluate
    from lm_eval.filters.extraction import RegexFilter

    [metric], reference = harness_task["metric_list"], f"Add 9, and $9.\n#### {result}"
    options = {key: x for key, x in metric.items() if "ignore" in key}
    for output in ("".join(parts) + end + after for end in ("", result, f"#### {result}")):
        theirs = {}
        for each in harness_task["filter_list"]:
            regex = {key: x for key, x in each["filter"][0].items() if key != "function"}
            [found] = RegexFilter(**regex).apply([[output]], [{}])
            score = exact_match_hf_evaluate(found, [reference], **options)["exact_match"]
            theirs[each["name"].replace("-", "_")] = bool(score)
        assert numbers.harness_matches(output, reference) == theirs


def test_gsm8k_has_the_harness_stops_and_examples(harness_task, tmp_path):
    import json

    from jinja2 import Template
    from lm_eval.api.samplers import ContextSampler

    from loopjax.evaluation.exact_match import read_gsm8k

    assert list(numbers.GSM8K_STOPS) == harness_task["generation_kwargs"]["until"]
    rows = [{"question": f"{n}?", "answer": f"So\n#### {n}"} for n in range(40)]
    for name, part in {"train": rows[3:], "test": rows[:3]}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    sampler, asked = ContextSampler(rows[3:], rnd=1234), Template(harness_task["doc_to_text"])
    items = read_gsm8k(str(tmp_path), shots=5, seed=1234).items
    for row, item in zip(rows[:3], items, strict=True):
        solved = [f"{asked.render(shot)} {shot['answer']}" for shot in sampler.sample(5)]
        assert item.messages[0]["content"] == "\n\n".join([*solved, asked.render(row)])
