"""Training as users call it: the trainer, joined to the layers above it."""

import os
from collections.abc import Mapping
from typing import Any

from loopjax.config import load_config
from loopjax.model.network import Network
from loopjax.model.weights_mesh import without_mesh
from loopjax.training import trainer
from loopjax.training.config import parse_config


@without_mesh()
def train(
    config: Any, workdir: str | os.PathLike, overrides: Mapping[str, Any] | None = None
) -> Network:
    """Trains `config` (a name, a file or a `ConfigDict`) in `workdir`, and returns the model.

    Called again, it resumes from the last checkpoint.
    """
    run, start, evaluate = parse_config(load_config(config, overrides)), None, None
    if run.init.source:
        from loopjax.pretrained.start import start_from

        run, start = start_from(run, workdir, overrides or ())
    if run.eval.tasks:
        from loopjax.inference.evaluation import training_evaluator

        evaluate = training_evaluator(run.eval)
    return trainer.train(run, workdir, start, evaluate)
