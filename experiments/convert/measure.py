"""A converted model's size, and its loss on held-out text before and after healing."""

from collections.abc import Iterator

import jax

import loopjax
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.config.run import parse_config
from loopjax.generation.policy import Policy
from loopjax.model.network import Batch
from loopjax.parallel.placement import mesh_of
from loopjax.pretrained.convert import sizes
from loopjax.pretrained.loading import open_model
from loopjax.report.results import Row
from loopjax.training.start import start_from
from loopjax.training.step import Learner
from loopjax.training.validation import Validator
from loopjax_experiments.common.lookups import accuracy_rows
from loopjax_experiments.common.text import guess_loss, validation_batches


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    own, source = sizes(model), sizes(open_model(run.config.init.source).skeleton)
    if run.config.task.kind == "text":
        batches, floor = list(validation_batches(model, run)), guess_loss(model, run)
    else:
        task = parse_config(run.config).make_task()
        batches, floor = (
            list(task.validation_batches(run.config.train.batch_size)),
            task.floors()[1],
        )
        yield from accuracy_rows(Passes(model, model.loops), Policy(model.loops), batches, run)
    values = {
        "loss_before": _loss_before(model, run, batches),
        "loss": loopjax.read_metrics(run.folder)[-1]["valid/loss"],
        "rank": model.config.lora_rank,
        **{
            f"{name}_share": own[name] / source[name]
            for name in ("block_parameters", "flops_per_token")
        },
        "guess_loss": floor,
    }
    yield from ({"metric": name, "value": value} for name, value in values.items())


def _loss_before(model: loopjax.LoopedTransformer, run: loopjax.Run, batches: list[Batch]) -> float:
    config, start = start_from(parse_config(run.config), None)
    learner = Learner(config, mesh := mesh_of(model))
    with jax.set_mesh(mesh):
        scores = Validator(learner)(start.parameters(learner), batches)
    return scores["valid/loss"]
