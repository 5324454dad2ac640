"""MANO and parity, against a stack machine and a count."""

from types import SimpleNamespace

import numpy as np
import pytest
from flax import nnx

from loopjax import LoopedTransformer, ModelConfig, UserError
from loopjax.tasks.mano import ManoTask
from loopjax.tasks.parity import ParityTask
from loopjax.tasks.questions import FIRST_DIGIT, START
from loopjax_experiments.halting.guessers import guess_accuracy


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
    task = kind(2000, 0, stage_steps=0, split_by="tokens", **options)
    batches = task.batch(0), task.held_out("validation", 500), task.held_out("test", 500)
    train, validation, test = ({tokens for tokens, _ in questions(batch)} for batch in batches)
    assert min(map(len, (train, validation, test))) >= 10
    assert not (train & validation or train & test or validation & test)
    other_seed = kind(2000, 1, stage_steps=0, split_by="tokens", **options)
    np.testing.assert_array_equal(other_seed.held_out("test", 500)["inputs"], batches[2]["inputs"])
    assert (other_seed.batch(0)["inputs"] != batches[0]["inputs"]).any()


def rewritings(tokens):
    """Each expression that one swap of the operands of a + or an x gives."""

    def end(at):
        return at + 1 if tokens[at] >= FIRST_DIGIT else end(end(at + 1))

    for at, token in enumerate(tokens):
        if token in (2, 4):
            middle, last = end(at + 1), end(at)
            yield tokens[: at + 1] + tokens[middle:last] + tokens[at + 1 : middle] + tokens[last:]


def test_equivalent_expressions_share_a_split_and_only_they_share_a_form():
    task = ManoTask(3000, 0, difficulty=3, stage_steps=0, modulus=3, split_by="equivalents")
    trained, values = {tokens for tokens, _ in questions(task.batch(0))}, {}
    tested = {tokens for tokens, _ in questions(task.held_out("test", 500))}
    twins = {twin for tokens in tested for twin in rewritings(tokens)}
    assert len(twins) > 200 and not twins & trained
    for tokens in trained | tested | twins:
        assert values.setdefault(task.normal_form(tokens), evaluate(tokens)) == evaluate(tokens)
    # (0 - 1) + 2 and 0 - (1 - 2)
    assert task.normal_form([2, 3, 5, 6, 7]) == task.normal_form([3, 5, 3, 6, 7])


def test_no_tested_count_of_ones_is_trained_on_at_its_length():
    task = ParityTask(2000, 0, difficulty=14, stage_steps=0, split_by="equivalents")
    trained, tested = (
        {(len(tokens), tokens.count(FIRST_DIGIT + 1)) for tokens, _ in questions(batch)}
        for batch in (task.batch(0), task.held_out("test", 200))
    )
    assert {ones % 2 for _, ones in tested} == {0, 1} and not trained & tested


def test_parts_are_labelled_with_their_values_unless_they_are_held_out():
    options = {"modulus": 3, "split_by": "equivalents", "labels": "parts"}
    task = ManoTask(200, 0, difficulty=5, stage_steps=0, **options)
    batch, withheld = task.batch(0), 0
    for inputs, targets, weights in zip(
        batch["inputs"].tolist(), batch["targets"], batch["weights"], strict=True
    ):
        for at in (at for at, token in enumerate(inputs) if START < token < FIRST_DIGIT):
            needed = 1 + np.cumsum([1 if token < FIRST_DIGIT else -1 for token in inputs[at:]])
            part = inputs[at : at + 1 + np.flatnonzero(needed == 0)[0]]
            is_held_out = len(part) >= 7 and task.split_of(part) != "train"
            assert weights[at] == (not is_held_out)
            assert is_held_out or targets[at] == evaluate(part) % 3
            withheld += is_held_out
    assert withheld > 10


def test_the_floor_is_the_best_guesser_that_computes_nothing():
    mano = ManoTask(1, 0, difficulty=4, stage_steps=0, modulus=3, split_by="equivalents")
    test = mano.held_out("test", 500)
    commonest = np.bincount([answer for _, answer in questions(test)]).max() / 500
    assert commonest <= guess_accuracy(mano, test) < 0.7
    # Where only the order of the bits is new, their count gives the answer away.
    parity = ParityTask(1, 0, difficulty=8, stage_steps=0, split_by="tokens")
    assert guess_accuracy(parity, parity.held_out("test", 200)) > 0.95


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
        (ManoTask, {"modulus": 1}, "modulus must be at least 2"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(UserError, match=message):
        kind(1, 0, **options)
