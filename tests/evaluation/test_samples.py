"""Several samples of each item: of written answers, and as noisy copies of a puzzle."""

import itertools
import json
from collections import Counter

import jax
import numpy as np
import pytest
from flax import nnx
from ml_collections import ConfigDict
from scipy import stats

import loopjax
from loopjax import UserError
from loopjax.cli import main
from loopjax.config.run import parse_config
from loopjax.evaluation import exact_match
from loopjax.evaluation.noisy_copies import Copies, answers_of_copies
from loopjax.evaluation.samples import Samples, item_scores
from loopjax.generation.result import Generated
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.model.token_flops import forward_flops
from loopjax_experiments.puzzles import wide

pytestmark = pytest.mark.interpreted

NOISY = {"samples": 4, "noise": 0.5, "seed": 3}


def test_pass_at_k_is_the_mean_over_every_subset():
    right = np.array([0, 1, 0, 0, 0, 1, 0], bool)
    scores = item_scores(Samples(range(7)), right)
    for k in (1, 2, 4, 7):
        subsets = itertools.combinations(right, k)
        assert scores[f"pass@{k}"] == pytest.approx(np.mean(list(map(any, subsets))))


def test_no_answer_has_no_vote_and_a_tie_goes_to_the_surer():
    answers, right = [None, None, None, "a"], np.array([0, 0, 0, 1], bool)
    assert item_scores(Samples(answers), right)["majority@4"] == 1
    samples = Samples(list("abbac"), np.array([0, 1, 2, 3, 9]))
    scores = item_scores(samples, np.array([1, 0, 0, 1, 0], bool))
    assert (scores["majority@5"], scores["halting@5"], scores["halting@2"]) == (1, 0, 0.5)


def questions(folder, *answers):
    rows = ({"question": f"Q{index}", "answer": text} for index, text in enumerate(answers))
    (path := folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"answers": path}


def test_written_samples_vote_by_their_numbers(random_model, monkeypatch, tmp_path):
    model = random_model("huginn")
    texts = ["7", "so 5", "5.0", "no", "1", "1", "2", "3", "8", "8", "8", "8"]
    written = [Generated([*text.encode(), 256], [], [], 1) for text in texts]
    monkeypatch.setattr(exact_match, "generate", lambda *_, **__: written)
    rows = loopjax.evaluate(model, questions(tmp_path, "#### 5", "#### 2", "#### 9"), samples=4)
    rows = {row["metric"]: row for row in rows}
    by_item = {"exact_match": [0.5, 0.25, 0], "pass@2": [5 / 6, 0.5, 0], "majority@4": [1, 0, 0]}
    for metric, values in by_item.items():
        assert rows[metric]["value"] == pytest.approx(np.mean(values))
        assert rows[metric]["stderr"] == pytest.approx(stats.sem(values))
    # Prompts of two bytes, and the end token is never read. A head for each token is 2 x 16 x 257.
    one = np.mean([(n := 2 + len(x)) * forward_flops(model.config, n, 3) - 8224 for x in texts])
    assert rows["pass@2"]["samples"] == 2
    assert rows["pass@2"]["flops"] == pytest.approx(2 * one, rel=0.01)


def test_written_samples_are_those_that_generate_draws(random_model, tmp_path):
    model, tasks, path = random_model("huginn"), questions(tmp_path, "a", "b"), tmp_path / "o.jsonl"
    drawn = {"top_k": 20, "seed": 1, "contrast": 0.5}
    rows = loopjax.evaluate(model, tasks, samples=3, max_new_tokens=4, outputs=path, **drawn)
    assert rows[0].items() >= (drawn | {"temperature": 1.0, "items": 2}).items()
    saved = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert [row["sample"] for row in saved] == [0, 1, 2] * 2
    expected = loopjax.generate(model, [row["prompt"] for row in saved], 4, **drawn)
    assert [row["output"] for row in saved] == expected and len(set(expected)) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.7}, "Give samples"),
        ({"samples": 2, "temperature": 0}, "would be the same"),
        ({"samples": 2, "noise": 1.0}, "noise has no effect"),
        ({"samples": 10**9}, "past the limit"),
        ({"contrast": 0.3, "loops": [1, 2]}, "the last loop is the first"),
        ({"samples": 2, "tasks": {"text": "a.txt"}}, "samples has no effect"),
    ],
)
def test_a_mistake_in_sampling_answers_is_named(random_model, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        loopjax.evaluate(random_model("ouro"), **{"tasks": questions(tmp_path, "a")} | options)


@pytest.fixture(scope="module")
def sudoku():
    """A model whose copies halt at different segments, its task, and five puzzles."""
    run = parse_config(loopjax.load_config("trm:smoke", {"model.loops": 3}))
    task, rng = run.make_task(), np.random.default_rng(0)
    model = jax.eval_shape(
        lambda: loopjax.LoopedTransformer(run.sized_for(task).model, nnx.Rngs(0))
    )
    shapes = named_parameters(model)
    values = {name: 0.3 * rng.standard_normal(x.shape, np.float32) for name, x in shapes.items()}
    model, puzzles = with_parameters(model, values), task.parts.held_out.take(slice(5))
    logits = [x.halt_logits for x in answers_of_copies(model, puzzles, Copies(**NOISY), [1, 2, 3])]
    values["groups.0.halt.bias"] -= np.float32(np.quantile(logits, 0.7))
    return with_parameters(model, values), task, puzzles


def test_only_the_latent_state_gets_noise_of_that_deviation(sudoku):
    [cell] = sudoku[0].groups
    state = cell.start(np.zeros((8, 17, 16), np.float32), None)
    noisy = cell.with_noise(state, jax.random.split(jax.random.key(0), 8), 0.5)
    np.testing.assert_array_equal(noisy.answer, state.answer)
    noise = np.ravel(noisy.latent - state.latent)
    assert stats.kstest(noise, stats.norm(0, 0.5).cdf).pvalue > 0.01


def by_hand(model, puzzle, key):
    """A copy's tokens and halting logit after each segment, one call at a time."""
    [cell], key = model.groups, jax.random.wrap_key_data(key)
    state = cell.start(np.zeros((1, 17, 16), np.float32), None)
    for number in (1, 2, 3):
        noisy = cell.with_noise(state, jax.random.fold_in(key, number)[None], NOISY["noise"])
        output = model(puzzle[None], loops=1, state=noisy)
        state = output.state
        yield np.asarray(output.logits)[0].argmax(-1), float(output.gate_logits[0, 0, 0, 0])


@pytest.fixture(scope="module")
def copies(sudoku):
    """By puzzle, copy and segment."""
    model, _, puzzles = sudoku
    keys = Copies(**NOISY).batch(puzzles, np.arange(20))["noise_keys"].reshape(5, 4, 2)
    return [
        [list(by_hand(model, x, k)) for k in own]
        for x, own in zip(puzzles.inputs, keys, strict=True)
    ]


def test_solve_answers_with_the_chosen_copy_whatever_the_batch(sudoku, copies):
    model, task, puzzles = sudoku
    texts = [task.written(row, row) for row in puzzles.inputs]
    surest = loopjax.solve(model, texts, batch_size=3, draw=2, **NOISY)
    voted = loopjax.solve(model, texts[::-1], batch_size=8, choose="vote", **NOISY)[::-1]
    lengths = set()
    for own, by_logit, by_vote in zip(copies, surest, voted, strict=True):
        taken = [next((n for n in (1, 2) if copy[n - 1][1] > 0), 3) for copy in own]
        ends = [
            (copy[n - 1][1], task.written(copy[n - 1][0], None), n)
            for copy, n in zip(own, taken, strict=True)
        ]
        logit, answer, count = max(ends)
        assert (by_logit["answer"], by_logit["halted"]) == (answer, logit > 0)
        assert by_logit["segments"] == by_vote["segments"] == sum(taken)
        assert len(by_logit.get("drawings", range(count + 1))) == count + 1
        votes = Counter(answer for _, answer, _ in ends)
        assert by_vote["votes"] == votes[by_vote["answer"]] == max(votes.values())
        lengths.update(taken)
    assert len(lengths) > 1
    assert loopjax.solve(model, texts, batch_size=3, draw=2, **NOISY | {"seed": 4}) != surest


def test_eval_scores_the_same_copies_at_each_depth(sudoku, copies, tmp_path):
    model, task, puzzles = sudoku
    (path := tmp_path / "a.txt").write_text("\n".join(task.written(x, x) for x in puzzles.inputs))
    rows = loopjax.evaluate(model, {"sudoku": path}, loops=[1, 3], batch_size=3, **NOISY)
    rows = {(row["metric"], row["loops"]): row for row in rows}
    for loops in (1, 3):
        tokens = np.array([[copy[loops - 1][0] for copy in own] for own in copies])
        right = (tokens == puzzles.targets[:, None]).mean((1, 2))
        row = rows["cell_accuracy", loops]
        assert (row["value"], row["stderr"]) == pytest.approx((right.mean(), stats.sem(right)))
        assert rows["halting@4", loops]["flops"] == pytest.approx(4 * row["flops"], abs=4)
    assert rows["pass@1", 3]["flops"] == pytest.approx(3 * rows["pass@1", 1]["flops"], rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 2}, "would be the same"),
        ({"samples": 0, "noise": 1.0}, "whole number from 1"),
        ({"noise": float("nan")}, "from 0 to 100"),
        ({"seed": 1}, "seed has no effect"),
        ({"choose": "vote"}, "choose has no effect"),
        (NOISY | {"choose": "votes"}, "vote"),
    ],
)
def test_a_mistake_in_sampling_puzzles_is_named(sudoku, options, message):
    with pytest.raises(UserError, match=message):
        loopjax.solve(sudoku[0], ["1234" + "." * 12], **options)


def test_the_commands_take_samples(sudoku, monkeypatch, tmp_path, capsys):
    model, task, puzzles = sudoku
    for command in ("solve", "eval"):
        monkeypatch.setattr(f"loopjax.cli.{command}.model_and_task_of", lambda _: {"model": model})
    (path := tmp_path / "a.txt").write_text("\n".join(task.written(x, x) for x in puzzles.inputs))
    flags = ["--batch-size=3", *(f"--{name}={value}" for name, value in NOISY.items())]
    main(["solve", "run", str(path), "--choose=vote", *flags])
    expected = loopjax.solve(model, path, batch_size=3, choose="vote", **NOISY)
    assert capsys.readouterr().out.split() == [result["answer"] for result in expected]
    main(["eval", "run", f"--task=sudoku={path}", "--loops=1,3", *flags])
    assert "majority@4" in capsys.readouterr().out


def test_the_study_spends_equal_segments_in_each_way(sudoku, tmp_path):
    options = ConfigDict({"puzzles": 24, "clues": 6, "segments": 2, "copies": 2, "noise": 0.5})
    run = loopjax.Run("trm", 0, loopjax.load_config("trm:smoke"), options, tmp_path)
    rows = [row for row in wide.measure(sudoku[0], run) if row["metric"] == "by_vote"]
    assert [(row["copies"], row["loop"]) for row in rows] == [(1, 2), (1, 2), (2, 1)]
