"""Training that starts from a saved model, whose layers it may turn into a loop."""

import dataclasses
import logging
import os

import jax.numpy as jnp

from loopjax.config.init import InitConfig
from loopjax.config.run import TEXT_TASKS, RunConfig, check_with_source
from loopjax.data.generation_config import GenerationConfig
from loopjax.data.prepare import bpe_size
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require
from loopjax.layers.parameters import Parameters, named_parameters
from loopjax.model.config import ModelConfig
from loopjax.pretrained.derived import chosen_keys, derived_parameters, derived_settings
from loopjax.pretrained.loading import open_weights
from loopjax.runs.folder import RunFolder
from loopjax.runs.saved import Saved
from loopjax.tasks.answers import USUAL_LENGTH
from loopjax.tasks.kinds import EXAMPLE_TASKS
from loopjax.training.step import Learner

log = logging.getLogger("loopjax")


@dataclasses.dataclass(frozen=True)
class Start:
    """Weights to start from. They are read only when there is no checkpoint to resume."""

    saved: Saved
    tokenizer: Tokenizer | None
    generation_config: GenerationConfig | None

    def parameters(self, learner: Learner) -> Parameters:
        if changed := self.saved.code_changes():
            log.info(
                "The weights of %s were trained with other code in %s than this run uses.",
                learner.config.init.source,
                " and ".join(changed),
            )
        old = named_parameters(self.saved.load(learner.mesh))
        before, after = self.saved.settings, learner.config.model
        if not (isinstance(before, ModelConfig) and isinstance(after, ModelConfig)):
            return old
        wanted = learner.abstract_state.parameters
        if learner.config.task.kind == "arc_agi" and before.identifiers:
            vectors = old.pop("identifier_vectors")
            if self.saved.skeleton.arc_tasks:
                added = after.identifiers - before.identifiers
                old["identifier_vectors"] = jnp.pad(vectors, ((0, added), (0, 0)))
            else:
                log.info("The source does not list its ARC tasks, so each gets a new vector.")
        return derived_parameters(old, before, after, learner.config.init, wanted, learner.drawn)


def start_from(run: RunConfig, workdir: str | os.PathLike | None) -> tuple[RunConfig, Start]:
    """`run` with the model of `init.source`, and the weights to start it from."""
    # A run that has begun holds all that it needs, so its source may have moved or changed.
    folder = None if workdir is None else RunFolder(workdir)
    resuming = folder is not None and folder.latest_checkpoint() is not None
    source = str(folder.path) if folder and resuming else run.init.source
    saved = open_weights(source, run.to_dict())

    if isinstance(saved.settings, ModelConfig) and isinstance(run.model, ModelConfig):
        own = _with_options_of(saved.settings, run.model, run.chosen | run.from_recipe)
        init, asked = _asked_for(run, own)
        insisted = [key for key in asked if f"model.{key}" in run.chosen]
        model = derived_settings(saved.settings, init, own, asked, resuming, insisted)
        train, chosen = run.train, run.chosen
        if run.task.kind in EXAMPLE_TASKS and train.length is None:
            # The examples of a new run may yet lengthen its rows.
            settled = folder and resuming and folder.record()["config"]["train"]["length"]
            train = dataclasses.replace(train, length=settled or min(USUAL_LENGTH, model.context))
            chosen -= {"train.length"}
        elif run.task.kind == "text" and train.length is None:
            train = dataclasses.replace(train, length=min(run.model.context, model.context))
        run = dataclasses.replace(run, model=model, train=train, init=init, chosen=chosen)
        check_with_source(run)
        if run.task.kind == "arc_agi" and not resuming:
            run = _with_known_tasks(run, saved)
        log.info("The model is that of %s, at %d loop(s).", run.init.source, model.loops)
    else:
        require(
            saved.settings == run.model and not run.init.changes,
            "With a network of your own, config.model must equal that of init.source, "
            "and the other keys of init must be unset.",
        )
    # The built-in synthetic tasks have ids of their own.
    if run.transformer is None or not (run.task.kind in TEXT_TASKS or callable(run.task.kind)):
        return run, Start(saved, None, None)
    tokenizer = _tokenizer(run, run.transformer, saved, resuming)
    return run, Start(saved, tokenizer, saved.skeleton.generation_config)


def _with_known_tasks(run: RunConfig, saved: Saved) -> RunConfig:
    if known := saved.skeleton.arc_tasks:
        known.require_found(run.init.source)
        require(
            "task.views" not in run.chosen or run.task.options["views"] == known.views,
            f"{run.init.source} was trained with {known.views:,} views of each task, and "
            "fine-tuning cannot change that number. Leave out task.views.",
        )
    return dataclasses.replace(run, arc_tasks=known)


def _with_options_of(source: ModelConfig, model: ModelConfig, given: frozenset[str]) -> ModelConfig:
    """Options of the cell and the block that nobody has set are the source's."""
    theirs = {k: x for k, x in source.options.items() if f"model.options.{k}" not in given}
    options = {name: theirs.get(name, value) for name, value in model.options.items()}
    return dataclasses.replace(model, options=options)


def _asked_for(run: RunConfig, model: ModelConfig) -> tuple[InitConfig, list[str]]:
    """The `init` section, and the keys of `model` that are meant for the source's model too."""
    # A recipe's sizes are those of a model from scratch, but any model can take its depth.
    depth = run.from_recipe & {"model.loops"}
    init, asked = run.init, chosen_keys(model, run.chosen | depth)
    # Either key gives the depth, and the user's overrules the recipe's.
    if "model.loops" in run.chosen and "init.loops" in run.from_recipe:
        init = dataclasses.replace(init, loops=None)
    if "init.loops" in run.chosen and depth:
        asked.remove("loops")
    return init, asked


def _tokenizer(
    run: RunConfig, model: ModelConfig, saved: Saved, resuming: bool
) -> Tokenizer | None:
    own, name = saved.skeleton.tokenizer, run.data.tokenizer
    if not (run.task.kind in TEXT_TASKS or name):
        return own
    if bpe_size(name) is not None:
        raise UserError(
            f"data.tokenizer={name} trains a new tokenizer, whose ids mean nothing to the model "
            "of init.source. Leave it empty, or name the model's own."
        )
    require(
        own or name,
        f"{run.init.source} has no tokenizer.json. Name the model's tokenizer in data.tokenizer.",
    )
    named = Tokenizer.load(name) if name else own
    require(
        own is None or named.ending_like(own) == own,
        f"data.tokenizer={name} is not the tokenizer of {run.init.source}. Leave it empty.",
    )
    require(
        named.vocab_size <= model.vocab_size,
        f"The tokenizer has {named.vocab_size} ids, and {run.init.source} has embeddings for only "
        f"{model.vocab_size}. Name the model's own tokenizer in data.tokenizer.",
    )
    if own is None:
        return named
    # The source knows more of its tokenizer than a lone tokenizer.json does.
    return own if resuming else own.ending_like(named)
