"""MANO and parity, against a stack machine and a count."""

from types import SimpleNamespace

import numpy as np
import pytest
from flax import nnx

from loopjax import LoopedTransformer, ModelConfig, UserError
from loopjax.tasks.graded import FIRST_DIGIT, START, ManoTask, ParityTask


def questions(batch):
    for inputs, targets, weights in zip(
        *map(batch.get, ("inputs", "targets", "weights")), strict=True
    ):
        [asked] = np.flatnonzero(weights)
        assert inputs[0] == START and not inputs[asked:].any()
        yield tuple(inputs[1:asked].tolist()), targets[asked]


def evaluate(tokens):
    stack = []
    for token in reversed(tokens):
        if token >= FIRST_DIGIT:
            stack.append(token - FIRST_DIGIT)
        else:
            a, b = stack.pop(), stack.pop()
            stack.append({2: a + b, 3: a - b, 4: a * b}[token])
    [value] = stack
    return value


@pytest.mark.parametrize("modulus", [2, 3, 23])
def test_mano_answers_are_the_values_of_the_expressions(modulus):
    batch = ManoTask(200, 0, difficulty=10, stage_steps=0, modulus=modulus).batch(3)
    assert set(batch["difficulty"]) == set(range(1, 11))
    for (tokens, answer), level in zip(questions(batch), batch["difficulty"], strict=True):
        assert answer == evaluate(tokens) % modulus
        assert sum(token < FIRST_DIGIT for token in tokens) == level


def test_parity_answers_count_the_ones():
    batch = ParityTask(200, 0, difficulty=12, stage_steps=0).batch(0)
    for (tokens, answer), level in zip(questions(batch), batch["difficulty"], strict=True):
        assert (len(tokens), answer) == (level, tokens.count(FIRST_DIGIT + 1) % 2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(ManoTask, {"difficulty": 2, "modulus": 2}), (ParityTask, {"difficulty": 7})],
)
def test_no_question_is_in_two_splits_even_where_there_are_few(kind, options):
    task = kind(2000, 0, stage_steps=0, **options)
    batches = task.batch(0), task.held_out("validation", 500), task.held_out("test", 500)
    train, validation, test = ({tokens for tokens, _ in questions(batch)} for batch in batches)
    assert min(map(len, (train, validation, test))) >= 10
    assert not (train & validation or train & test or validation & test)
    other_seed = kind(2000, 1, stage_steps=0, **options)
    np.testing.assert_array_equal(other_seed.held_out("test", 500)["inputs"], batches[2]["inputs"])
    assert (other_seed.batch(0)["inputs"] != batches[0]["inputs"]).any()


def test_the_curriculum_waits_for_accuracy():
    def solver(longest):
        def call(inputs):
            solves = (inputs >= FIRST_DIGIT).sum(1, keepdims=True) <= longest
            answers = (inputs == FIRST_DIGIT + 1).cumsum(1) % 2 * solves
            return SimpleNamespace(logits=np.eye(2)[answers])

        return lambda: call

    task = ParityTask(64, 0, difficulty=6, stage_steps=2)
    for longest, reached in ((2, 3), (99, 6)):
        for step in range(1, 21):
            task.advance(step, solver(longest))
        assert task.batch(0)["difficulty"].max() == reached


def test_the_curriculum_reads_a_gated_model_where_it_stops(monkeypatch):
    def right_only_at_its_exit(self, inputs, readout=None, **rule):
        answers = ((inputs == FIRST_DIGIT + 1).cumsum(1) + (readout != "gate")) % 2
        return SimpleNamespace(logits=np.eye(2)[answers])

    config = ModelConfig(vocab_size=7, width=8, heads=1, gate="linear")
    model, task = (
        LoopedTransformer(config, nnx.Rngs(0)),
        ParityTask(8, 0, difficulty=6, stage_steps=1),
    )
    monkeypatch.setattr(type(model), "__call__", right_only_at_its_exit)
    task.advance(1, lambda: model)
    assert task.stage == 1


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (ParityTask, {"difficulty": 5}, "at least 6"),
        (ParityTask, {"modulus": 3}, "modulus of 2"),
        (ManoTask, {"modulus": 1}, "2 to 251"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(UserError, match=message):
        kind(1, 0, **options)
