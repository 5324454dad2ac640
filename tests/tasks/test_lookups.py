import itertools
import math

import numpy as np
import pytest

from loopjax import UserError
from loopjax.tasks.lookups import LookupsTask


def test_every_state_follows_from_its_chain_and_the_floors_are_those_of_the_text():
    task = LookupsTask(batch_size=4, seed=0, length=30, states=5, longest=2, valid_rows=8)
    [batch], surprise, states = task.diagnosis_batches(8), 0.0, 0
    ends_after = [0, 2 / 3, 1]  # Chains of one move are twice as likely as those of two.
    for inputs, targets, lookups in zip(
        batch["inputs"], batch["targets"], task.lookups(batch), strict=True
    ):
        assert (inputs[1:] == targets[:-1]).all()
        state, moves = inputs[0], 0
        for token, count in zip(targets, lookups, strict=True):
            if token < 5:
                assert (token, count) == (state, moves)
                surprise, states, moves = surprise - math.log(ends_after[moves]), states + 1, 0
            else:
                assert count == 0
                surprise -= math.log((1 - ends_after[moves]) / 5)
                state, moves = task.table[token - 5, state], moves + 1
    assert task.floors() == pytest.approx((surprise / 240, (surprise + states * math.log(5)) / 240))


def test_short_chains_are_the_commonest_and_every_seed_has_the_same_table():
    task, other = (LookupsTask(batch_size=256, seed=seed, length=256) for seed in (0, 1))
    counts = np.bincount(task.lookups(task.batch(0)).ravel())[1:]
    np.testing.assert_allclose(counts / counts[0], 1 / np.arange(1, 6), rtol=0.1)
    assert (task.table == other.table).all()
    assert (task.batch(0)["inputs"] != other.batch(0)["inputs"]).any()


def test_no_two_moves_amount_to_one_or_commute():
    table = LookupsTask(batch_size=1, seed=0).table
    pairs = {tuple(b[a]) for a, b in itertools.product(table, repeat=2)}
    assert len(pairs | set(map(tuple, table))) == len(table) ** 2 + len(table)


def test_a_chain_must_fit_a_row():
    with pytest.raises(UserError, match=r"task\.longest must be below"):
        LookupsTask(batch_size=1, seed=0, length=4, longest=4)
