"""A converted model's size, and its loss on held-out text before and after healing."""

import math
import tempfile
from collections.abc import Iterator

import jax

import loopjax
from loopjax.config.run import parse_config
from loopjax.parallel.placement import mesh_of
from loopjax.pretrained.convert import sizes
from loopjax.pretrained.loading import open_model
from loopjax.report.results import Row
from loopjax.studies.text import guess_rows, validation_batches
from loopjax.training.start import start_from
from loopjax.training.step import Learner
from loopjax.training.validation import Validator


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
    }
    yield from ({"metric": name, "value": value} for name, value in values.items())
    for row in guess_rows(model, run):
        if row["metric"] == "guess_perplexity":
            yield {"metric": "guess_loss", "value": math.log(row["value"])}


def _loss_before(model: loopjax.LoopedTransformer, run: loopjax.Run) -> float:
    with tempfile.TemporaryDirectory() as no_run_yet:
        config, start = start_from(parse_config(run.config), no_run_yet)
    learner = Learner(config, mesh := mesh_of(model))
    with jax.set_mesh(mesh):
        scores = Validator(learner)(start.parameters(learner), validation_batches(model, run))
    return scores["valid/loss"]
