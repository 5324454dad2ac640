"""The real lm-evaluation-harness, and the command in a process of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import loopjax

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
        "doc_to_target": "{{goal * 6}}",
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


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.interpreted
def test_the_harness_gets_the_scores_that_it_gets_without_a_server(model, server):
    harness = pytest.importorskip("loopjax.harness", exc_type=ModuleNotFoundError)
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    remote = LocalCompletionsAPI(
        f"{server.url}/completions", "remote", model="tiny", max_length=64, batch_size=3
    )
    contexts = [f"Is {letter}" for letter in "abcdefgh"]
    greedy = loopjax.generate(model, contexts, 1)
    pairs = [*zip(contexts, greedy, strict=True), ("Q:", " é"), ("", "No context")]
    requests = [harness.Instance("loglikelihood", {}, pair, 0) for pair in pairs if pair[1]]
    scores, flags = zip(*remote.loglikelihood(requests), strict=True)
    expected, expected_flags = zip(*harness.LoopjaxLM(model).loglikelihood(requests), strict=True)
    assert scores == pytest.approx(expected, abs=1e-4)
    assert flags == expected_flags and set(flags) == {True, False}


@pytest.mark.slow
@pytest.mark.longest
def test_the_harness_reports_from_the_command_what_eval_does(model, tmp_path, http_to):
    pytest.importorskip("lm_eval")
    loopjax.export(model, tmp_path / "exported")
    rows = write_lines(tmp_path / "rows.jsonl", ROWS)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": rows}}}
    for name, task in TASKS.items():
        task = {"task": name, "test_split": "test", **source, **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}

    command = [sys.executable, "-m", "loopjax", "serve", str(tmp_path / "exported"), "--port", "0"]
    command += ["--max-loops", "2", "--batch-size", "4", "--dtype", "float32"]
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background may have been told to ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        line = next(line for line in process.stderr if "Serving" in line)
        url = re.search(r"http://127\.0\.0\.1:\d+/v1", line)[0]
        _, models = http_to(SimpleNamespace(url=url))(path="/v1/models")
        assert models["data"][0]["id"] == "exported" and str(tmp_path) not in str(models)

        arguments = f"base_url={url}/completions,max_length=64,num_concurrent=4"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions"]
        command += ["--model_args", arguments, "--log_samples", "--output_path", "out"]
        command += ["--tasks", ",".join(f"{name}.yaml" for name in TASKS)]
        subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    finally:
        process.kill()
        process.wait()

    [report] = tmp_path.glob("out/**/results_*.json")
    theirs = json.loads(report.read_text())["results"]
    text = write_lines(tmp_path / "text.jsonl", [{"text": row["goal"] * 6} for row in ROWS])
    ours = loopjax.evaluate(model, {"piqa": rows, "text": text}, loops=2)
    ours = {(row["task"], row["metric"]): row["value"] for row in ours}
    for metric in ("acc", "acc_norm"):
        assert theirs["choice"][f"{metric},none"] == pytest.approx(ours["piqa", metric])
    assert theirs["rolling"]["bits_per_byte,none"] == pytest.approx(ours["text", "bits_per_byte"])
    [samples] = tmp_path.glob("out/**/samples_writing_*.jsonl")
    written = [json.loads(line)["resps"][0][0] for line in samples.read_text().splitlines()]
    assert written == loopjax.generate(model, [row["goal"] for row in ROWS], 6, loops=2)
