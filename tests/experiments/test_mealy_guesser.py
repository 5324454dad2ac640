import collections
import itertools

import jax
import numpy as np
import pytest

from loopjax.tasks import mealy
from loopjax_experiments.mealy.guesser import guessed

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize("seed", range(3))
def test_the_guess_is_the_commonest_answer_of_all_traces_with_that_last_action(seed):
    machine = mealy.draw_machine(jax.random.key(seed), (3, 4), (2,))
    traces = np.array(list(itertools.product(range(machine.states), *[range(2)] * 4)))
    batch = mealy.MachineTrace(traces[:, 0], traces[:, 1:])
    tokens, answers = (
        np.asarray(jax.vmap(job, (None, 0))(machine, batch))
        for job in (mealy.encode, mealy.execute)
    )
    right = guessed(tokens, answers)
    for last in range(2):
        rows = traces[:, -1] == last
        counts = collections.Counter(map(tuple, answers[rows, -1].tolist()))
        assert right[rows].sum() == max(counts.values())
