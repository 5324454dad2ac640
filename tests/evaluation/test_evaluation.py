"""`loopjax eval`, `loopjax generate`, and benchmarks during training, as users call them."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from ml_collections import ConfigDict
from scipy import special

import loopjax
from loopjax.cli import main
from loopjax.config.run import EvalConfig
from loopjax.evaluation.evaluate import TrainingEvaluator
from loopjax.report.page import Page
from loopjax.report.results import Results
from loopjax.terminal import printable
from loopjax_experiments.common.benchmarks import OPTIONS, benchmark_rows, check_benchmarks

pytestmark = pytest.mark.interpreted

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
    command = ["eval", folder, "--task", f"text={path}", "--mesh", "1,1,1", "--json"]
    main([*command, "--schedule", "2/3, 1/12,0.25"])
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
        (["generate", "--prompt", "x", "--lookahead", "4"], "lookahead has no effect"),
        (["generate", "--prompt", "x", "--seed", "0"], "seed has no effect"),
        (["generate", "--prompt", "x", "--schedule", "1/2,1/2"], "Give loops=2"),
        (["generate", "--prompt", "x", "--config", "lm:smoke"], "(--config) has no effect"),
        (["eval", "--task", "piqa={}", "--config", "lm:smoke"], "(--config) has no effect"),
        (["check", "--config", "lm:smoke"], "(--config) has no effect"),
        (["eval", "--task", "piqa={}", "--schedule", "3/4,1/4"], "does not read step sizes"),
        (["eval", "--task", "piqa={}", "--delay", "0"], "delay needs a readout"),
        (["eval", "--task", "piqa={}", "--seed", "0"], "seed has no effect"),
        (
            ["eval", "--task", "piqa={}", "--shots", "1", "--examples", "piqa={}", "--seed", "1"],
            "seed has no effect",
        ),
        (["eval", "--task", "piqa={}", "--examples", "piqa={}", "piqa=b"], "given twice"),
        (["eval", "--task", "answers={}", "--format", "harness"], "format has no effect"),
        (["eval", "--task", "text={}", "olmes={}", "--shots", "0"], "shots has no effect"),
        (["eval", "--task", "sudoku={}", "--format", "harness"], "format has no effect"),
        (["readouts", "--task", "text={}", "--shots", "1", "--workdir", "{}"], "shots has no"),
        (["readouts", "--task", "sudoku={}", "--workdir", "{}"], "take no puzzles"),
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
    assert logged["eval/piqa/cut_prompts"] == len(QUESTIONS)  # None fits a context of 16.


def test_rows_count_the_items_whose_prompts_or_shots_were_cut(exported, piqa, capsys):
    # The items' longest requests have 25, 28 and 27 bytes, and the last byte is never an input.
    for options, cut in [({}, 0), ({"max_length": 26}, 1), ({"shots": 1}, 3)]:
        rows = loopjax.evaluate(exported, {"piqa": piqa}, **options)
        assert {row["cut_prompts"] for row in rows} == {cut}
    for flags, is_shown in [([], False), (["--shots", "1"], True)]:
        main(["eval", exported, "--task", f"piqa={piqa}", *flags])
        assert ("cut_prompts" in capsys.readouterr().out) == is_shown


def test_a_study_counts_cuts_in_its_rows_and_on_its_page(random_model, piqa, tmp_path):
    def rows(**options):
        options = ConfigDict(OPTIONS | {"tasks": f"piqa={piqa}", **options})
        run = SimpleNamespace(config=loopjax.load_config("lm:smoke"), options=options)
        return list(benchmark_rows(random_model("ouro"), run))

    whole, cut = rows(), rows(shots=1)
    assert not any("cut_prompts" in row for row in whole)
    assert [row["cut_prompts"] for row in cut] == [3] * len(whole)
    assert not Page("", Results(whole, [], None), tmp_path).statements
    assert "In piqa, some prompts" in Page("", Results(cut, [], None), tmp_path).statements[0]


def test_keys_that_no_task_reads_are_refused_unless_a_recipe_left_them(corpus):
    tasks, config = (f"text={corpus}",), loopjax.load_config("lm:smoke")
    TrainingEvaluator(EvalConfig(tasks, shots=5))
    with pytest.raises(loopjax.UserError, match=r"eval\.shots has no effect on the task text"):
        TrainingEvaluator(EvalConfig(tasks), chosen={"eval.shots"})

    options = ConfigDict(OPTIONS | {"tasks": tasks, "shots": 5})
    check_benchmarks(config, options, recipe={"shots": 5})
    with pytest.raises(loopjax.UserError, match=r"measure\.shots has no effect"):
        check_benchmarks(config, options)
    with pytest.raises(loopjax.UserError, match=r"Without measure\.tasks, measure\.limit"):
        check_benchmarks(config, ConfigDict(OPTIONS | {"limit": 5}))
