"""Through the real lm-evaluation-harness, on tasks in local files."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.data.tokenizer import Tokenizer

pytestmark = pytest.mark.interpreted

harness = pytest.importorskip("loopjax.harness", exc_type=ModuleNotFoundError)

ROWS = [
    {"goal": f"{thing} {n}", "sol1": first, "sol2": second, "label": n % 2}
    for n, (first, second) in enumerate([("tie", "untie it"), ("a cup", "pan"), ("é", "fold")] * 2)
    for thing in ("rope", "tea")
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_choice": "{{[sol1, sol2]}}",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{goal * 9}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "goal",
        "doc_to_target": "sol1",
        "generation_kwargs": {"until": ["never written"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def model():
    sizes = {"width": 16, "heads": 2, "blocks": 1, "context": 48, "tie_head": False}
    model = loopjax.LoopedTransformer(loopjax.ModelConfig(257, **sizes), nnx.Rngs(0))
    # Only printable characters are likely, so that generated text can be cut at one.
    model.head.kernel[...] *= (np.arange(257) > 32) & (np.arange(257) < 127)
    model.tokenizer = Tokenizer.load("bytes")
    return model


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.slow
def test_the_harness_reports_what_we_do(model, tmp_path):
    loopjax.export(model, tmp_path / "model")
    rows = write_lines(tmp_path / "rows.jsonl", ROWS)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": rows}}}
    for name, task in TASKS.items():
        task = {"task": name, "test_split": "test", **source, **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    command = [sys.executable, "-m", "loopjax.harness", "--model", "loopjax", "--log_samples"]
    command += ["--model_args", "pretrained=model,loops=2", "--output_path", "out"]
    command += ["--tasks", ",".join(f"{name}.yaml" for name in TASKS)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)

    [report] = tmp_path.glob("out/*/results_*.json")
    theirs = json.loads(report.read_text())["results"]
    text = write_lines(tmp_path / "text.jsonl", [{"text": row["goal"] * 9} for row in ROWS])
    ours = loopjax.evaluate(model, {"piqa": rows, "text": text}, loops=2)
    ours = {(row["task"], row["metric"]): row for row in ours}
    for metric in ("acc", "acc_norm"):
        assert theirs["choice"][f"{metric},none"] == pytest.approx(ours["piqa", metric]["value"])
        error = theirs["choice"][f"{metric}_stderr,none"]
        assert error == pytest.approx(ours["piqa", metric]["stderr"])
    bits = ours["text", "bits_per_byte"]["value"]
    assert theirs["rolling"]["bits_per_byte,none"] == pytest.approx(bits)

    [samples] = tmp_path.glob("out/*/samples_writing_*.jsonl")
    written = [json.loads(line)["resps"][0][0] for line in samples.read_text().splitlines()]
    assert written == loopjax.generate(model, [row["goal"] for row in ROWS], 6, loops=2)


def generate_until(model, *requests):
    instances = [harness.Instance("generate_until", {}, arguments, 0) for arguments in requests]
    return harness.LoopjaxLM(model, loops=2).generate_until(instances)


def test_each_request_has_its_own_stops_and_a_long_prompt_is_cut_from_the_left(model):
    long = "0123456789" * 6
    whole, cut = loopjax.generate(model, ["tea", long[-42:]], 6, loops=2)
    plain, stopped = {"max_gen_toks": 6}, {"max_gen_toks": 6, "until": [whole[4], whole[2:4]]}
    end = min(whole.index(stop) for stop in stopped["until"])
    found = generate_until(model, ("tea", plain), ("tea", stopped), (long, plain))
    assert found == [whole, whole[:end], cut]


def test_the_results_count_what_was_cut(model):
    adapter, long = harness.LoopjaxLM(model, loops=2), "0123456789" * 6
    greedy = {"max_gen_toks": 6, "do_sample": False, "top_p": 0.9}
    [whole] = loopjax.generate(model, ["tea"], 6, loops=2)
    asked = [("tea", greedy | {"until": [whole[2]]}), ("tea", greedy), (long, greedy)]
    adapter.generate_until([harness.Instance("generate_until", {}, each, 0) for each in asked])
    asked = [("tea", " cup"), (long, " cup")]
    adapter.loglikelihood([harness.Instance("loglikelihood", {}, each, 0) for each in asked])
    found = adapter.get_model_info()
    assert (found["cut_prompts"], found["cut_answers"]) == (2, 2)


def test_instructions_survive_a_template_that_refuses_a_system_message(model, tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No.') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    loopjax.export(model, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert harness.LoopjaxLM(tmp_path).apply_chat_template(chat) == "[user]Be brief.\n\nWhy?"


def test_thinking_options_are_those_of_hflm(model, tmp_path):
    loopjax.export(model, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ enable_thinking }} {{ effort }}")
    [whole] = loopjax.generate(model, ["tea"], 6, loops=2)
    end = next(mark for mark in whole[1:] if not mark.isdecimal())
    options = {"enable_thinking": True, "chat_template_args": {"effort": "low"}}
    adapter = harness.LoopjaxLM(tmp_path, loops=2, think_end_token=end, **options)
    asked = [harness.Instance("generate_until", {}, ("tea", {"max_gen_toks": 6}), 0)]
    with pytest.raises(loopjax.UserError, match="Add --apply_chat_template"):
        adapter.generate_until(asked)
    assert adapter.apply_chat_template([{"role": "user", "content": "Hi"}]) == "True low"
    assert adapter.generate_until(asked) == [whole.rpartition(end)[2]]
    assert adapter.tokenizer_name != harness.LoopjaxLM(tmp_path).tokenizer_name
    with pytest.raises(loopjax.UserError, match="start of the thinking"):
        adapter.loglikelihood([harness.Instance("loglikelihood", {}, ("a", "b"), 0)])
    with pytest.raises(loopjax.UserError, match="think_end_token=</think>"):
        harness.LoopjaxLM(tmp_path, enable_thinking=True)
    with pytest.raises(loopjax.UserError, match="efort has no effect"):
        harness.LoopjaxLM(tmp_path, chat_template_args={"efort": "low"})


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_beams": 4}, "num_beams=4"), ({"max_gen_toks": 48}, "no room for a prompt")],
)
def test_generation_that_we_cannot_do_is_refused(model, options, message):
    with pytest.raises(loopjax.UserError, match=message):
        generate_until(model, ("tea", options))
