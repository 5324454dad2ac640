"""Training that starts from a saved model, whose layers it may turn into a loop."""

import dataclasses
import fnmatch
import logging
import os
from collections.abc import Collection

import jax

from loopjax.config.run import RunConfig, check_depth
from loopjax.data.prepare import bpe_size
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require
from loopjax.model.config import EXECUTION, ModelConfig
from loopjax.model.parameters import Parameters, named_parameters
from loopjax.pretrained.family import INCIDENTAL, explicit_settings
from loopjax.pretrained.loading import open_model
from loopjax.pretrained.looping import former_name, with_loop
from loopjax.runs.folder import RunFolder, as_json
from loopjax.runs.saved import Saved
from loopjax.training.step import Learner

log = logging.getLogger("loopjax")

GATE = "groups.0.gate*"


@dataclasses.dataclass(frozen=True)
class SavedStart:
    saved: Saved
    tokenizer: Tokenizer | None

    def parameters(self, learner: Learner) -> Parameters:
        old = named_parameters(self.saved.load(learner.mesh))
        before, after = self.saved.settings, learner.config.model
        if not (isinstance(before, ModelConfig) and isinstance(after, ModelConfig)):
            return old
        shapes = learner.abstract_state.parameters
        new = learner.drawn(fnmatch.filter(shapes, GATE) if learner.config.init.gate else [])
        new |= {name: old[former_name(name, before, after)] for name in shapes.keys() - new}
        if "position_embedding" in new and after.context < before.context:
            table = new["position_embedding"][: after.context]
            layout = shapes["position_embedding"].sharding
            new["position_embedding"] = jax.device_put(table, layout)
        return new


def start_from(
    run: RunConfig, workdir: str | os.PathLike, overridden: Collection[str] = ()
) -> tuple[RunConfig, SavedStart]:
    """`run` with the model of `init.source`, and the weights to start it from.

    `overridden` names the keys that the user set, which may have been set to their defaults.
    """
    folder = RunFolder(workdir)
    # A run that has begun holds all that it needs, so its source may have moved or changed.
    resuming = folder.latest_checkpoint() is not None
    if resuming:
        began = folder.record()["config"]["init"]
        require(
            began == as_json(vars(run.init)),
            f"{folder.path} holds a different run, whose init section is {began}. "
            "Restore those settings to resume it, or name another folder.",
        )
    saved = open_model(folder.path if resuming else run.init.source, run.to_dict())

    if isinstance(saved.settings, ModelConfig) and isinstance(run.model, ModelConfig):
        defaults = vars(ModelConfig())
        chosen = [
            key
            for key, value in vars(run.model).items()
            if value != defaults[key] or f"model.{key}" in overridden
        ]
        model = _model(run, run.model, chosen, saved.settings, resuming)
        train = run.train
        if run.task.kind == "text" and train.length is None:
            train = dataclasses.replace(train, length=min(run.model.context, model.context))
        run = dataclasses.replace(run, model=model, train=train)
        check_depth(run)
        log.info("The model is that of %s, at %d loop(s).", run.init.source, model.loops)
    else:
        require(
            saved.settings == run.model
            and not (run.init.loop_layers or run.init.loops or run.init.gate),
            "With a network of your own, config.model must equal that of init.source, "
            "and init.loop_layers, init.loops and init.gate must be unset.",
        )
    return run, SavedStart(saved, _tokenizer(run, saved, resuming))


def _model(
    run: RunConfig, asked: ModelConfig, chosen: list[str], source: ModelConfig, resuming: bool
) -> ModelConfig:
    """The source's settings, with those of `chosen` that its weights allow."""
    init = run.init
    require(
        "loops" not in chosen or init.loops in (None, asked.loops),
        f"init.loops={init.loops} and model.loops={asked.loops} disagree. Set one of them.",
    )
    loops = init.loops or (asked.loops if "loops" in chosen or init.loop_layers else source.loops)
    require(
        source.step_scale is None or loops == source.loops,
        f"{init.source} has a step scale for each of its {source.loops} loops, so it cannot be "
        f"trained at {loops}. Leave the depth unset, or vary it with config.depth.",
    )
    context = asked.context if "context" in chosen else source.context
    require(
        source.positions != "learned" or context <= source.context,
        f"model.context={context} exceeds the {source.context} learned positions of "
        f"{init.source}. Lower it.",
    )
    if init.loop_layers and not resuming:
        source = with_loop(source, *init.loop_layers)
    if init.gate:
        require(
            source.shares_prefix,
            f"init.gate needs a model with one loop whose every state is an answer, which "
            f"{init.source} is not.",
        )
        source = dataclasses.replace(source, gate=init.gate)
    # No weight depends on these.
    free = (*EXECUTION, *(key for key in ("visibility", "cache_sharing") if key in chosen))
    model = dataclasses.replace(
        source, loops=loops, context=context, **{key: getattr(asked, key) for key in free}
    )

    given, explicit = vars(asked), explicit_settings(model)
    differing = [key for key in chosen if given[key] not in (getattr(model, key), explicit[key])]
    conflicts = [
        f"model.{key} is {given[key]!r} here and {explicit[key]!r} there"
        for key in differing
        if key not in INCIDENTAL and (key, given[key]) != ("vocab_size", 0)
    ]
    require(
        not conflicts,
        f"The config disagrees with the model of init.source={init.source}: "
        f"{'; '.join(conflicts)}. Remove those keys, or train the config 'finetune', which has "
        "no model of its own.",
    )
    for key in differing:
        if key in INCIDENTAL:
            log.warning("model.%s has no effect: the weights come from init.source.", key)
    return model


def _tokenizer(run: RunConfig, saved: Saved, resuming: bool) -> Tokenizer | None:
    own, name, model = saved.skeleton.tokenizer, run.data.tokenizer, run.transformer
    is_text = run.task.kind == "text"
    # The built-in synthetic tasks have ids of their own.
    if model is None or not (is_text or callable(run.task.kind)):
        return None
    if not (is_text or name):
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
