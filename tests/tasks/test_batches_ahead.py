"""Batches that are made on another thread are those that would be made in turn."""

import threading

import numpy as np
import pytest

from loopjax import Task
from loopjax.tasks.puzzles import SudokuTask


class Counting(Task):
    works_ahead = True

    def batch(self, step):
        if step == 12:
            raise ValueError("There is no such batch.")
        return {"made": (step, self.stage), "thread": threading.current_thread()}


def test_each_batch_has_its_step_and_stage_and_an_error_waits_for_its_turn():
    task, stages = Counting(), [0, 0, 0, 1, 2, 2, 2, 0, 0, 0]
    batches, taken = task.batches(2), []
    for stage in stages:
        task.stage = stage
        taken.append(next(batches))
        task.stage = 9  # As on a host whose own probe is then overruled.
    assert [batch["made"] for batch in taken] == list(enumerate(stages, 2))
    here = [batch["made"][0] for batch in taken if batch["thread"] is threading.current_thread()]
    assert here == [2, 5, 6, 9]
    task.stage = 0
    with pytest.raises(ValueError, match="no such batch"):
        next(batches)


def test_puzzles_resume_with_the_same_batches():
    task = SudokuTask(batch_size=4, size=4, count=64)
    assert task.works_ahead
    for step, batch in zip(range(5, 11), task.batches(5), strict=False):
        np.testing.assert_equal(batch, task.batch(step))
