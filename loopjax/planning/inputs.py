"""A run's model and the shapes of its batches, settled without its data."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from loopjax.config.names import load_config
from loopjax.config.run import TEXT_TASKS, RunConfig, parse_config
from loopjax.data.prepare import bpe_size
from loopjax.data.sources import HUB, TFDS, find_sources, split_names
from loopjax.data.store import TokenStore
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require
from loopjax.model.config import ModelConfig
from loopjax.pretrained.files import names_a_model
from loopjax.storage.paths import in_bucket, local_path
from loopjax.tasks.kinds import EXAMPLE_TASKS
from loopjax.tasks.mealy import MealyTask
from loopjax.tasks.preferences import REJECTED
from loopjax.tasks.task import require_rows
from loopjax.training.objectives import make_objective
from loopjax.training.rollouts import rollout_shapes
from loopjax.training.tasks import example_task

Shapes = dict[str, jax.ShapeDtypeStruct]

# A task's batches may differ in size, so the largest of this many stands for them.
SAMPLED_BATCHES = 8


def planned_run(config: Any, overrides: Mapping[str, Any]) -> tuple[RunConfig, Shapes]:
    run = parse_config(load_config(config, overrides))
    run, tokenizer = _with_source_model(run) if run.init.source else (run, None)
    make_objective(run.objective)
    if run.task.kind in EXAMPLE_TASKS and run.data.train and "train.length" not in run.chosen:
        run = _with_examples_length(run, tokenizer)
    return settled(run)


def planned_model(source: Any, overrides: Mapping[str, Any]) -> ModelConfig:
    """Of a config, or of a model's folder, in which no weights are read."""
    if names_a_model(source):
        from loopjax.pretrained.loading import model_settings

        require(not overrides, f"{source} is a model, and has no config keys to set.")
        with _on_this_machine(source, f"{source} must be a local folder or be downloaded already."):
            model = model_settings(source)
    else:
        for key in overrides:
            is_unread = key.startswith(("train.", "optimizer.", "mesh.", "eval."))
            require(
                not is_unread or key == "train.length",  # which a shorter context may need
                f"{key} has no effect on the jobs generate and score. Leave it out.",
            )
        model = planned_run(source, overrides)[0].model
    if not isinstance(model, ModelConfig):
        raise UserError("A network of your own does not generate or score text. Plan its training.")
    return model


@contextlib.contextmanager
def _on_this_machine(source: str, remedy: str) -> Iterator[None]:
    remedy = f"Planning makes no network request, so {remedy}"
    require(not in_bucket(source), remedy)
    try:
        yield
    except UserError as error:
        # The hub's own message would blame the connection.
        if "Hugging Face hub" in str(error) and not local_path(source).exists():
            raise UserError(remedy) from None
        raise


def settled(run: RunConfig) -> tuple[RunConfig, Shapes]:
    """The run with its vocabulary known, and the shapes of its batch."""
    if run.task.kind in TEXT_TASKS:
        return _text(run)
    if run.has_puzzles:
        names = _data_names(run)
        require(
            not any(map(in_bucket, names)),
            "Planning reads no puzzles from a bucket. Name a local copy.",
        )
        for name in (name for name in names if name.startswith(HUB)):
            with _on_this_machine(name, f"{name} must be downloaded already."):
                find_sources([name], validation=name not in split_names(run.data.train), quiet=True)
    task = run.make_task()
    return run.sized_for(task), _task_shapes(task, run.train.batch_size)


def _data_names(run: RunConfig) -> tuple[str, ...]:
    return (*split_names(run.data.train), *split_names(run.data.valid))


def _with_source_model(run: RunConfig) -> tuple[RunConfig, Tokenizer | None]:
    from loopjax.training.start import start_from

    source = run.init.source
    remedy = (
        f"init.source={source} must be a local folder or be downloaded already. "
        "Or leave it empty, and give the model's sizes in config.model."
    )
    require(
        not in_bucket(run.data.tokenizer),
        "Planning reads no tokenizer from a bucket. Name a local copy.",
    )
    with _on_this_machine(source, remedy):
        run, start = start_from(run, None)
    return run, start.tokenizer


def _with_examples_length(run: RunConfig, tokenizer: Tokenizer | None) -> RunConfig:
    """Rows grow to hold the longest example, so the examples must be read."""
    model, length = run.text_model()
    if length == model.context and not run.rollout_keys:  # Those of rollouts may shrink.
        return run
    names = _data_names(run)
    require(
        not any(in_bucket(name) or name.startswith((HUB, TFDS)) for name in names),
        "train.length is worked out from the examples, and planning does not download "
        "remote data. Set train.length yourself.",
    )
    task = example_task(
        run,
        run.data,
        length=length,
        context=model.context,
        batch_size=run.train.batch_size,
        seed=run.seed,
        tokenizer=tokenizer,
    )
    return dataclasses.replace(run, train=dataclasses.replace(run.train, length=task.length))


def _task_shapes(task: Any, size: int) -> Shapes:
    if isinstance(task, MealyTask):  # its sequences grow with its curriculum
        task.stage = len(task.stages) - 1
    batches = map(task.batch, range(SAMPLED_BATCHES))
    largest = max(batches, key=lambda batch: sum(map(np.size, batch.values())))
    require_rows(largest, size)
    return jax.eval_shape(lambda batch: batch, dict(largest))


def _text(run: RunConfig) -> tuple[RunConfig, Shapes]:
    model, length = run.text_model()
    model = dataclasses.replace(model, vocab_size=model.vocab_size or _vocabulary(run))
    types: dict[str, type] = {"inputs": np.int32, "targets": np.int32, "weights": np.float32}
    if run.data.mask_documents or run.task.kind in EXAMPLE_TASKS:
        types |= {"segments": np.int32, "positions": np.int32}
    if model.visibility == "prefix" or (run.task.kind in EXAMPLE_TASKS and run.train.teacher):
        types["prefix"] = np.int32
    shape = (run.train.batch_size, length)
    shapes = {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in types.items()}
    if run.task.kind == "preferences":
        shapes |= {REJECTED + name: each for name, each in shapes.items()}
    if keys := run.rollout_keys:
        shapes |= rollout_shapes(keys, *shape)
    return dataclasses.replace(run, model=model), shapes


def _vocabulary(run: RunConfig) -> int:
    """The size of the tokenizer that training would choose."""
    name, remedy = run.data.tokenizer, "Set model.vocab_size to the size of the tokenizer."
    if size := bpe_size(name):
        return size
    if name:
        failure = f"data.tokenizer={name} is not on this machine, and planning downloads nothing."
        require(not in_bucket(name), f"{failure} {remedy}")
        try:
            return Tokenizer.load(name).vocab_size
        except UserError:
            if local_path(name).exists():
                raise
            raise UserError(f"{failure} {remedy}") from None
    for source in _data_names(run):
        if source.startswith((HUB, TFDS)):
            continue
        found = []
        if not in_bucket(source):
            with contextlib.suppress(UserError):
                found = find_sources(source, format=run.data.format, quiet=True)
        require(
            found,
            f"The data {source} cannot be read on this machine, and may be a prepared folder with "
            f"a tokenizer of its own. {remedy}",
        )
        if stores := [each for each in found if each.kind == "store"]:
            return TokenStore.open(stores[0].path).tokenizer.vocab_size
    return Tokenizer.load("bytes").vocab_size
