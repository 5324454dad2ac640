"""`loopjax eval`, `loopjax generate`, and benchmarks during training, as users call them."""

import json
import math

import numpy as np
import pytest
from scipy import special

import loopjax
from loopjax.cli import main
from loopjax.terminal import printable

QUESTIONS = [("up?", "sky", "mud", 0), ("wet?", "sand", "a sea", 1), ("hot?", "fire", "ice", 0)]


@pytest.fixture
def piqa(tmp_path):
    rows = [dict(zip(("goal", "sol1", "sol2", "label"), row, strict=True)) for row in QUESTIONS]
    (tmp_path / "piqa.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "piqa.jsonl"


@pytest.fixture(scope="module")
def exported(random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    loopjax.export(random_model("ouro"), folder)
    return str(folder)


def nats(full_logits, model, context, targets, loops, **depth):
    logits = full_logits(model, [*context, *targets][:-1], loops=loops, **depth)[-len(targets) :]
    return -special.log_softmax(logits, axis=-1)[range(len(targets)), list(targets)].sum()


def test_the_json_rows_equal_plain_passes(exported, piqa, random_model, full_logits, capsys):
    model, text = random_model("ouro"), "Zoë's short text.".encode()
    (path := piqa.with_name("text.txt")).write_bytes(text)
    main(["eval", exported, "--task", f"piqa={piqa}", f"text={path}", "--loops", "1,3", "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert {(row["format"], row["shots"]) for row in rows} == {("harness", 0)}
    found = {(row["task"], row["loops"], row["metric"]): row["value"] for row in rows}

    for loops in (1, 3):
        right, bits = [], []
        for goal, *choices, label in QUESTIONS:
            context = f"Question: {goal}\nAnswer:".encode()
            costs = [nats(full_logits, model, context, f" {c}".encode(), loops) for c in choices]
            normalised = np.divide(costs, list(map(len, choices)))
            right.append([np.argmin(costs) == label, np.argmin(normalised) == label])
            bits.append(costs[label] / math.log(2) / (1 + len(choices[label])))
        total = nats(full_logits, model, [256], text, loops)
        expected = {
            ("piqa", loops, "acc"): np.mean(right, axis=0)[0],
            ("piqa", loops, "acc_norm"): np.mean(right, axis=0)[1],
            ("piqa", loops, "bits_per_byte"): np.mean(bits),
            ("text", loops, "bits_per_byte"): total / math.log(2) / len(text),
            ("text", loops, "perplexity"): math.exp(total / len(text)),
        }
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_generate_prints_the_prompt_and_what_follows(exported, random_model, capsys):
    main(["generate", exported, "--prompt", "Once", "--loops", "2"])
    [text] = loopjax.generate(random_model("ouro"), ["Once"], 28, loops=2)
    assert capsys.readouterr().out == f"Once{printable(text)}\n"


def test_both_commands_follow_a_schedule(random_model, full_logits, tmp_path, capsys):
    model, steps, text = random_model("loopformer"), [2 / 3, 1 / 12, 1 / 4], b"Any budget."
    loopjax.export(model, folder := str(tmp_path / "model"))
    (path := tmp_path / "text.txt").write_bytes(text)
    main(["eval", folder, "--task", f"text={path}", "--schedule", "2/3, 1/12,0.25", "--json"])
    row = json.loads(capsys.readouterr().out)[0]
    expected, even = (
        math.exp(nats(full_logits, model, [256], text, 3, schedule=schedule) / len(text))
        for schedule in (steps, None)
    )
    assert (row["metric"], row["loops"], row["schedule"]) == ("perplexity", 3, steps)
    assert row["value"] == pytest.approx(expected, rel=1e-4) != even

    main(["generate", folder, "--prompt", "Once", "--schedule", "2/3,1/12,0.25"])
    [written] = loopjax.generate(model, ["Once"], 28, schedule=steps)
    assert capsys.readouterr().out == f"Once{written}\n"


def test_a_model_that_reads_no_step_sizes_says_so(exported, piqa, capsys):
    main(["eval", exported, "--task", f"piqa={piqa}", "--schedule", "0.75,0.25"])
    output = capsys.readouterr()
    assert "only the schedule's length counts" in output.err and "0.75,0.25" in output.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--task", "piqua={}"], "Did you mean 'piqa'"),
        (["eval", "--task", "piqa"], "is not NAME=PATH"),
        (["eval", "--task", "copa={}"], "piqa.jsonl, line 1"),
        (["eval", "--task", "piqa={}", "--loops", "0"], "loops must be"),
        (["eval", "--task", "piqa={}", "--format", "olms"], "Did you mean 'olmes'"),
        (["eval", "--task", "piqa={}", "--schedule", "0.5,0.4"], "sums to 0.9"),
        (["eval", "--task", "piqa={}", "--schedule", "1,0"], "positive step sizes"),
        (["eval", "--task", "piqa={}", "--schedule", "nan,1"], "positive step sizes"),
        (["eval", "--task", "piqa={}", "--schedule", "1/0"], "numbers or fractions"),
        (["eval", "--task", "piqa={}", "--schedule", "1/2,1/2", "--loops", "2,4"], "disagrees"),
        (["generate", "--prompt", "x", "--schedule", "3/2,-1/2"], "positive step sizes"),
        (["generate", "--prompt", "x" * 33], "context limit of 32"),
    ],
)
def test_a_mistake_gives_one_message(arguments, message, exported, piqa, capsys):
    with pytest.raises(SystemExit):
        main([arguments[0], exported, *(word.format(piqa) for word in arguments[1:])])
    output = capsys.readouterr()
    assert message in output.err and not output.out


def test_training_logs_the_scores_of_the_model_that_it_saves(piqa, small_run, tmp_path):
    tasks = {"eval.tasks": f"piqa={piqa}", "eval.loops": "1,3", "train.steps": 2}
    loopjax.train("lm:smoke", tmp_path / "run", small_run | tasks)
    logged = loopjax.read_metrics(tmp_path / "run")[-1]
    rows = loopjax.evaluate(loopjax.load(tmp_path / "run"), {"piqa": piqa}, loops=[1, 3])
    for row in rows:
        assert logged[f"eval/piqa/{row['metric']}_at_{row['loops']}"] == pytest.approx(row["value"])
    assert logged["eval/piqa/bits_per_byte"] == logged["eval/piqa/bits_per_byte_at_3"]
