import functools
import itertools

import jax
import numpy as np
import pytest

import loopjax
from loopjax.layers.parameters import named_parameters
from loopjax.tasks import mealy
from loopjax.tasks.mealy import MealyTask
from loopjax_experiments.mealy.examples import draw_examples

pytestmark = pytest.mark.interpreted

SIZES = {"states": (4, 6, 8), "inputs": (2, 4)}


def interpret(tokens):
    """The table and the answers, from nothing but the tokens that a model is given."""
    table, answers = {}, []
    for first, symbol, after, output in np.asarray(tokens).tolist():
        if first >= mealy.ACTION:
            state, emitted = table[state, first - mealy.ACTION]
            answers.append([state, emitted])
        elif first >= mealy.START:
            state = first - mealy.START
        elif first != mealy.BLANK:
            row = (first - mealy.ROW_STATE, symbol - mealy.ROW_INPUT)
            table[row] = (after - mealy.ROW_NEXT, output - mealy.ROW_OUTPUT)
    return frozenset(table.items()), answers


@functools.cache
def batch_of(supervise):
    task = MealyTask(128, 0, length=12, supervise=supervise, shorter_share=0, **SIZES)
    task.stage = 5
    return jax.device_get(task.batch(0))


def test_targets_equal_a_plain_interpreter_for_every_size():
    batch, rows = batch_of("all"), set()
    for tokens, targets in zip(batch["inputs"], batch["targets"], strict=True):
        table, answers = interpret(tokens)
        assert targets[-len(answers) :].tolist() == answers
        rows.add(len(table))
    assert rows == {states * inputs for states in (4, 6, 8) for inputs in (2, 4)}


def test_conditions_share_examples_and_differ_in_the_positions_supervised():
    final, every, sampled = (batch_of(name) for name in ("final", "all", "sampled"))
    np.testing.assert_array_equal(final["inputs"], sampled["inputs"])
    header = 8 * 4 + 1
    assert final["loops"] == 6
    assert (final["weights"][:, header:] == [0, 0, 0, 0, 0, 1, 0, 0]).all()
    assert (every["weights"][:, header:] == [1, 1, 1, 1, 1, 1, 0, 0]).all()
    assert (sampled["weights"].sum(1) == 1).all()
    assert set(sampled["weights"].argmax(1) - header) == set(range(6))


def test_stages_share_a_few_lengths():
    task, lengths = MealyTask(128, 0, length=12, **SIZES), set()
    for task.stage in range(12):
        lengths.add(task.batch(task.stage)["inputs"].shape[1] - 33)
    assert lengths == {4, 8, 12}


def test_evaluation_machines_are_never_trained_on_and_pairs_are_exact():
    # Two states allow only 256 machines, so separate seeds alone would overlap.
    trained = MealyTask(2048, 0, states=(2,), length=1, transitions="random").batch(0)["inputs"]
    trained = {interpret(tokens)[0] for tokens in np.asarray(trained)}
    examples, pairs = jax.device_get(draw_examples((2,), (2,), 64, 1, 6, 3, "random"))
    held_out = {interpret(tokens)[0] for tokens in examples.tokens}
    assert len(trained) > 200 and len(held_out) > 10 and not trained & held_out

    assert 0 < pairs.differs.sum() < 64
    for base, answers, source, counterfactual, differs in zip(*examples[:2], *pairs, strict=True):
        assert interpret(base)[1] == answers.tolist()
        assert interpret(source) == (interpret(base)[0], counterfactual.tolist())
        np.testing.assert_array_equal(source[-3:], base[-9:-6])
        assert differs == (counterfactual[5].tolist() != answers[5].tolist())


def permuting_tables(states):
    """Those of training, and the held-out ones."""
    task = MealyTask(512, 0, states=states, length=1, transitions="permutation")
    examples, _ = draw_examples(states, (2,), 64, 1, 2, 1, "permutation")
    sets = task.batch(0)["inputs"], examples.tokens
    return [[dict(interpret(row)[0]) for row in np.asarray(tokens)] for tokens in sets]


def test_permuting_machines_forget_nothing_and_have_no_period():
    sizes = set()
    for table in itertools.chain(*permuting_tables((3, 4))):
        sizes.add(count := len(table) // 2)
        states = set(range(count))
        assert all({table[state, symbol][0] for state in states} == states for symbol in (0, 1))
        reached = {0}
        for _ in range(count**2):
            reached = {table[state, symbol][0] for state in reached for symbol in (0, 1)}
        assert reached == states
    assert sizes == {3, 4}


def test_no_held_out_permuting_machine_is_a_trained_one_renamed():
    def however_named(table):
        namings = itertools.product(itertools.permutations(range(3)), (0, 1), (0, 1))
        return min(
            tuple(sorted((new[s], x ^ a, new[t], y ^ b) for (s, x), (t, y) in table.items()))
            for new, a, b in namings
        )

    trained, held_out = (set(map(however_named, tables)) for tables in permuting_tables((3,)))
    assert len(trained) > 50 and len(held_out) > 3 and not trained & held_out


@pytest.mark.parametrize(("probe", "stage"), [("last", 2), ("supervised", 3)])
def test_the_curriculum_can_ask_what_training_asks(probe, stage):
    def wrong_at_the_third(inputs, loops):
        answers = np.zeros((*inputs.shape[:2], 2), int)
        answers[:, -4:] = [interpret(tokens)[1] for tokens in inputs]
        answers[:, -2, 1] ^= 1
        return type("Output", (), {"logits": np.eye(8)[answers]})

    task = MealyTask(256, 0, length=4, supervise="sampled", pass_accuracy=0.5, probe=probe)
    task.stage = 2
    task.advance(25, lambda: wrong_at_the_third)
    assert task.stage == stage


def test_the_curriculum_waits_for_accuracy():
    task = MealyTask(256, 0, length=3, stage_steps=5)

    def oracle(errors):
        def model(inputs, loops):
            answers = np.zeros((*inputs.shape[:2], 2), int)
            answers[:, -3:] = [interpret(tokens)[1] for tokens in inputs]
            answers[:errors, :, 1] ^= 1
            return type("Output", (), {"logits": np.eye(8)[answers]})

        return lambda: model

    for step, errors, stage in [(4, 0, 0), (5, 20, 0), (10, 5, 1), (15, 0, 2), (20, 0, 2)]:
        task.advance(step, oracle(errors))
        assert task.stage == stage


def test_a_run_stopped_inside_the_curriculum_resumes_exactly(tmp_path, monkeypatch):
    overrides = {"train.checkpoint_every": 3, "train.log_every": 1, "mesh.data": 1}
    overrides |= {"mesh.fsdp": 1, "mesh.tensor": 1}
    unbroken, advance = loopjax.train("mealy:smoke", tmp_path / "a", overrides), MealyTask.advance

    def fail_late(self, step, model):
        if step == 5:
            raise RuntimeError
        advance(self, step, model)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(MealyTask, "advance", fail_late)
        loopjax.train("mealy:smoke", tmp_path / "b", overrides)
    resumed = loopjax.train("mealy:smoke", tmp_path / "b", overrides)
    stages = [row.get("stage", 0) for row in loopjax.read_metrics(tmp_path / "b")]
    assert stages == [0, 1, 1, 2, 2, 2]
    for name, value in named_parameters(unbroken).items():
        np.testing.assert_array_equal(value, named_parameters(resumed)[name])
