"""A converted model's size, and its loss on held-out text before and after healing."""

from collections.abc import Iterator

import jax

import loopjax
from loopjax.config.run import parse_config
from loopjax.parallel.placement import mesh_of
from loopjax.pretrained.convert import sizes
from loopjax.pretrained.loading import open_model
from loopjax.report.results import Row
from loopjax.training.start import start_from
from loopjax.training.step import Learner
from loopjax.training.validation import Validator
from loopjax_experiments.common.text import guess_loss, validation_batches


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    own, source = sizes(model), sizes(open_model(run.config.init.source).skeleton)
    values = {
        "loss_before": _loss_before(model, run),
        "loss": loopjax.read_metrics(run.folder)[-1]["valid/loss"],
        "rank": model.config.lora_rank,
        **{
            f"{name}_share": own[name] / source[name]
            for name in ("block_parameters", "flops_per_token")
        },
        "guess_loss": guess_loss(model, run),
    }
    yield from ({"metric": name, "value": value} for name, value in values.items())


def _loss_before(model: loopjax.LoopedTransformer, run: loopjax.Run) -> float:
    config, start = start_from(parse_config(run.config), None)
    learner = Learner(config, mesh := mesh_of(model))
    with jax.set_mesh(mesh):
        scores = Validator(learner)(start.parameters(learner), validation_batches(model, run))
    return scores["valid/loss"]
