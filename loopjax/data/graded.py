"""A released path. The code is in `loopjax.tasks.graded`."""

from loopjax.tasks.graded import GradedTask, ManoTask, ParityTask

__all__ = ["GradedTask", "ManoTask", "ParityTask"]
