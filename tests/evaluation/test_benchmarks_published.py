"""Our prompts against the ones that Ai2 saved, over every row of the publishers' files."""

import gzip
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from loopjax.evaluation.benchmarks import read_benchmark

SOURCES = {
    "arc_easy": "arc/ARC-Easy-Test.jsonl",
    "arc_challenge": "arc/ARC-Challenge-Test.jsonl",
    "openbookqa": "openbookqa/test.jsonl",
    "piqa": "piqa/valid.jsonl",
    "winogrande": "winogrande/dev.jsonl",
    "copa": "copa/val.jsonl",
    "lambada": "lambada/lambada_test.jsonl",
    "gsm8k": "gsm8k/test.jsonl",
}


@pytest.fixture
def data():
    if not os.environ.get("LOOPJAX_TEST_DATA"):
        pytest.skip("set LOOPJAX_TEST_DATA to a folder that holds the benchmarks under eval/")
    return Path(os.environ["LOOPJAX_TEST_DATA"]) / "eval"


def example_row(task, solved):
    """A row of the task from one of the solved examples that open Ai2's contexts."""
    if task == "winogrande":
        first, rest = solved.split(" ", 1)
        return {"sentence": f"_ {rest}", "option1": "wrong", "option2": first, "answer": "2"}
    question, answer = re.fullmatch(r"\w+: (.*)\nAnswer: (.*)", solved, re.DOTALL).groups()
    if task == "piqa":
        return {"goal": question, "sol1": "wrong", "sol2": answer, "label": 1}
    if task == "gsm8k":
        working, result = answer.split(" So the answer is ")
        return {"question": question, "answer": f"{working}\n#### {result[:-1]}"}
    choices = {"text": ["wrong", answer], "label": ["A", "B"]}
    return {"question": question, "choices": choices, "answerKey": "B"}


@pytest.mark.parametrize("task", SOURCES)
def test_olmes_prompts_equal_ai2s(task, data, tmp_path):
    [requests_file] = (data / "olmes_requests" / task).glob("*/requests.jsonl.gz")
    with gzip.open(requests_file) as file:
        saved = [json.loads(line) for line in file]
    solved = saved[0]["request"]["context"].split("\n\n")[:-1]
    examples = tmp_path / "examples.jsonl" if solved else None
    if examples:
        examples.write_text("\n".join(json.dumps(example_row(task, text)) for text in solved))

    [ours] = read_benchmark(
        task, data / SOURCES[task], format="olmes", shots=len(solved), examples=examples
    )

    assert {
        (offset + number, index): (request.context, request.continuation)
        for number, item in enumerate(ours.items)
        for offset, requests in ((0, item.requests), (1_000_000, item.unconditional))
        for index, request in enumerate(requests)
    } == {
        (row["doc_id"], row["idx"]): (row["request"]["context"], row["request"]["continuation"])
        for row in saved
    }
    if task not in ("lambada", "gsm8k"):
        labels = {row["doc_id"]: row["label"] for row in saved if row["doc_id"] < 1_000_000}
        assert dict(enumerate(item.gold for item in ours.items)) == labels

    [theirs] = read_benchmark("olmes", requests_file)
    assert (theirs.task, theirs.shots) == (f"olmes/{task}", len(solved))
    assert theirs.items == ours.items


@pytest.mark.parametrize(("task", "shots"), [("copa", 0), ("winogrande", 5), ("gsm8k", 8)])
def test_shots_are_counted_when_a_request_file_has_no_config(task, shots, data, tmp_path):
    shutil.copy(next((data / "olmes_requests" / task).glob("*/requests.jsonl.gz")), tmp_path)
    assert read_benchmark("olmes", tmp_path)[0].shots == shots
