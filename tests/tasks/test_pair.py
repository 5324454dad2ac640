import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopjax import UserError
from loopjax.tasks.facts import FactsTask, name_tokens
from loopjax.tasks.permutations import PermutationsTask


@given(st.integers(2, 4), st.integers(1, 9), st.integers(0, 99))
def test_each_target_is_the_order_of_cards_shuffled_by_hand(items, length, step):
    batch = PermutationsTask(3, 0, items, length).batch(step)
    orders = list(itertools.permutations(range(items)))
    for shuffles, targets in zip(batch["inputs"], batch["targets"], strict=True):
        cards = range(items)
        for shuffle, target in zip(shuffles, targets, strict=True):
            cards = tuple(cards[place] for place in orders[shuffle])
            assert orders[target] == cards


def test_seeds_train_on_their_own_shuffles_and_share_the_test_rows():
    one, other = (PermutationsTask(16, seed) for seed in (0, 1))
    assert not np.array_equal(one.batch(0)["inputs"], other.batch(0)["inputs"])
    assert not np.array_equal(one.batch(0)["inputs"], one.test_rows(16)["inputs"])
    np.testing.assert_array_equal(one.test_rows(16)["inputs"], other.test_rows(16)["inputs"])


@given(st.integers(1, 300), st.integers(1, 40))
def test_validation_asks_each_fact_once_with_the_answer_that_training_gives(facts, batch_size):
    task = FactsTask(32, 5, facts, answers=7)

    def asked(batches):
        rows = (zip(b["inputs"], b["targets"], b["weights"], strict=True) for b in batches)
        return [(frozenset(x[0]), y[0]) for x, y, weight in itertools.chain(*rows) if weight[0]]

    every = asked(task.validation_batches(batch_size))
    assert len(every) == len(dict(every)) == facts
    assert max(max(names) for names, _ in every) < name_tokens(facts)
    assert set(asked(map(task.batch, range(3)))) <= set(every)


def test_a_task_too_large_to_tabulate_is_refused():
    with pytest.raises(UserError, match=r"task\.items"):
        PermutationsTask(1, 0, items=12)
    with pytest.raises(UserError, match=r"task\.facts"):
        FactsTask(1, 0, facts=10**12)
