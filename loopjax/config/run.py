"""A whole run's settings: a `ConfigDict` at the edge, frozen dataclasses inside."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from flax import nnx
from pydantic import Field

from loopjax.config.depth import DepthConfig
from loopjax.config.init import InitConfig
from loopjax.config.optimizer import OptimizerConfig
from loopjax.config.origins import Origin, Values, dotted, origins_of, recipe_of
from loopjax.config.reuse import ReuseConfig
from loopjax.config.sections import DEFAULT_KINDS, SECTIONS, EvalConfig, TrainConfig
from loopjax.config.unread import refuse_unread, unread_keys
from loopjax.data.config import DataConfig
from loopjax.errors import UserError, require, unknown
from loopjax.limits import MOST_LOOPS
from loopjax.model.config import ModelConfig
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.mesh import MeshConfig, MeshShape, choose_shape
from loopjax.settings import build, convert, keys_in
from loopjax.tasks.kinds import EXAMPLE_TASKS, TASKS, TEXT_KEYS, TEXT_TASKS
from loopjax.tasks.puzzles import PUZZLES
from loopjax.tasks.puzzles.arc_identifiers import ArcIdentifiers
from loopjax.tasks.rollouts import RolloutKeys

Seed = Annotated[int, Field(ge=0, le=2**31 - 1)]


@dataclasses.dataclass(frozen=True)
class Component:
    """A section whose `kind` is a shipped name or the user's own code; other keys are options."""

    section: str
    kind: str | Callable
    options: Mapping[str, Any]
    # Options that the user did not just set. They may be meant for another kind.
    spare: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    def options_for(self, factory: Callable) -> dict[str, Any]:
        """Without the spare ones that it has no argument for."""
        if not self.spare:
            return dict(self.options)
        takes = inspect.signature(factory).parameters
        if any(each.kind == each.VAR_KEYWORD for each in takes.values()):
            return dict(self.options)
        return {k: v for k, v in self.options.items() if k in takes or k not in self.spare}

    def defaults(self, shipped: Mapping[str, Callable]) -> dict[str, Any]:
        """The plain values that its options have when they are left out, by dotted key."""
        if not (factory := shipped.get(self.kind) if isinstance(self.kind, str) else self.kind):
            return {}
        return {
            f"{self.section}.{name}": argument.default
            for name, argument in inspect.signature(factory).parameters.items()
            if isinstance(argument.default, int | float | str | tuple | None)
        }

    def make(self, shipped: Mapping[str, Callable], **supplied: Any) -> Any:
        if isinstance(self.kind, str) and self.kind not in shipped:
            others = TEXT_TASKS if self.section == "task" else ()
            raise unknown(f"{self.section}.kind", self.kind, [*shipped, *others])
        factory = shipped[self.kind] if isinstance(self.kind, str) else self.kind
        options = self.options_for(factory)
        if dataclasses.is_dataclass(factory) and isinstance(factory, type):
            return build(factory, self.section, {**options, **supplied})
        try:
            inspect.signature(factory).bind(**options, **supplied)
        except TypeError as error:
            raise UserError(
                f"{factory!r} cannot be called with the keys in config.{self.section}: {error}. "
                "Make the keys match its arguments."
            ) from None
        return factory(**options, **supplied)


@dataclasses.dataclass(frozen=True)
class RunConfig:
    seed: int
    model: ModelConfig | Component
    task: Component
    objective: Component
    data: DataConfig
    depth: DepthConfig
    optimizer: OptimizerConfig
    train: TrainConfig
    mesh: MeshConfig
    init: InitConfig
    eval: EvalConfig
    reuse: ReuseConfig
    # The dotted keys that the user set, as against those of a recipe and the defaults.
    chosen: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    # Those of them that the user set just now, and so must have an effect, with their values.
    asked: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    from_recipe: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    recipe: str | None = dataclasses.field(default="", compare=False)
    # What the user's own config said, before any override.
    named: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # Those that the weights already know, if they come from `init.source` or from a checkpoint.
    arc_tasks: ArcIdentifiers | None = dataclasses.field(default=None, compare=False)

    @property
    def transformer(self) -> ModelConfig | None:
        return self.model if isinstance(self.model, ModelConfig) else None

    def mesh_shape(self, devices: int, slices: int = 1) -> MeshShape:
        size, parts = self.train.batch_size, self.train.micro_batches
        return choose_shape(self.mesh, devices, size, parts, self.transformer, slices)

    @property
    def rollout_keys(self) -> RolloutKeys | None:
        return self.task.make(TEXT_KEYS) if self.task.kind == "rollouts" else None

    def text_model(self) -> tuple[ModelConfig, int]:
        """The model and the length of a sequence, for a run whose task is text."""
        for name in () if self.rollout_keys else self.task.options.keys() - self.task.spare:
            raise unknown("config key", f"task.{name}", [f"data.{key}" for key in vars(self.data)])
        model = self.transformer
        if model is None:
            raise UserError(
                "Training on text needs loopjax's own transformer. Put your own code in model.cell."
            )
        require(
            model.visibility == "causal"
            or (model.visibility == "prefix" and self.task.kind in EXAMPLE_TASKS),
            "On text, the model learns to predict the next token, and "
            f"model.visibility='{model.visibility}' would let it see that token. Use 'causal', or "
            "'prefix' with task.kind='answers', or a task of your own.",
        )
        length = self.train.length or model.context
        require(
            length <= model.context,
            f"train.length={length} exceeds the model's context of {model.context}. "
            "Lower it, or raise model.context.",
        )
        return model, length

    @property
    def has_puzzles(self) -> bool:
        return isinstance(self.task.kind, str) and self.task.kind in PUZZLES

    def make_task(self, batch_size: int | None = None) -> Any:
        """Any but a task of text."""
        files = {"data": self.data} if self.has_puzzles else {}
        size = batch_size or self.train.batch_size
        task = self.task.make(TASKS, batch_size=size, seed=self.seed, **files)
        if self.arc_tasks:
            task.go_on_from(self.arc_tasks)
        return task

    def sized_for(self, task: Any) -> "RunConfig":
        """A model with no vocabulary takes that from its task, and other sizes that are unset."""
        model = self.transformer
        if not (model and self.has_puzzles):
            return self
        sizes = task.model_sizes
        if not model.vocab_size:
            unset = {k: v for k, v in sizes.items() if getattr(model, k) == getattr(ModelConfig, k)}
            model = dataclasses.replace(model, **unset)
        if self.init.source and "identifiers" in sizes:  # Tuning adds those of new tasks.
            model = dataclasses.replace(model, identifiers=sizes["identifiers"])
        for key, needed in sizes.items():
            has = getattr(model, key)
            require(
                has == needed if key in ("context", "identifiers") else has >= needed,
                f"These puzzles need model.{key}={needed:,}, and it is {has:,}.",
            )
        require(
            model.visibility == "bidirectional",
            "A puzzle model must see the whole puzzle at every position. Set model.visibility to "
            "'bidirectional'.",
        )
        return dataclasses.replace(self, model=model)

    def make_network(self, rngs: nnx.Rngs) -> Network:
        if isinstance(self.model, ModelConfig):
            return LoopedTransformer(self.model, rngs)
        return self.model.make({}, rngs=rngs)

    def to_dict(self) -> dict[str, Any]:
        def section(value: Any) -> Any:
            if isinstance(value, Component):
                return {"kind": value.kind, **value.options}
            if isinstance(value, ModelConfig):
                return vars(value) | {"options": value.options.to_dict()}
            return dict(vars(value)) if dataclasses.is_dataclass(value) else value

        settings = (field.name for field in dataclasses.fields(self) if field.compare)
        return {name: section(getattr(self, name)) for name in settings}


def parse_config(config: Values) -> RunConfig:
    """Validates a `ConfigDict` or a nested dict. Whatever it leaves out takes its default.

    A key that nothing would read is refused if the user set it, and is otherwise dropped.
    """
    values, origins = dotted(config), origins_of(config)
    seed = convert("seed", values.pop("seed", 0), Seed)
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS | DEFAULT_KINDS}
    asked = {key: value for key, value in values.items() if origins[key] == Origin.USER}
    unread = unread_keys(values)
    if values.get("init.source"):
        # Its model may read what this one would not. `check_with_source` looks at those keys.
        for key in keys_in(unread, "model"):
            del values[key], origins[key], unread[key]
    for key, value in values.items():
        name, _, inner = key.partition(".")
        if name not in sections:
            raise unknown("config key", name, ["seed", *sections])
        require(inner or value == {}, f"config.{name} must be a section, not {value!r}.")
        if key in unread and key not in asked:
            continue
        if inner.startswith("options."):
            sections[name].setdefault("options", {})[inner.removeprefix("options.")] = value
        elif inner:
            sections[name][inner] = value

    parsed: dict[str, Any] = {}
    for name, section in sections.items():
        if name in DEFAULT_KINDS or (name == "model" and "kind" in section):
            kind = section.pop("kind", DEFAULT_KINDS.get(name))
            spare = {key for key in section if f"{name}.{key}" not in asked}
            parsed[name] = Component(name, kind, section, frozenset(spare))
        else:
            parsed[name] = build(SECTIONS[name], name, section)
    refuse_unread(unread, asked)
    run = RunConfig(
        seed=seed,
        **parsed,
        chosen=frozenset(key for key, origin in origins.items() if origin >= Origin.INHERITED),
        asked=asked,
        from_recipe=frozenset(key for key, origin in origins.items() if origin == Origin.RECIPE),
        recipe=recipe_of(config),
    )
    if not run.init.source:  # otherwise the model is not yet known
        _check_depth(run)
    return run


def require_data(run: RunConfig) -> None:
    """A size that is meant for a real corpus would otherwise repeat a few built-in megabytes."""
    if not (run.train.needs_data and (run.task.kind in TEXT_TASKS or run.has_puzzles)):
        return
    names = run.data.train
    is_absent = "data.train" in run.from_recipe and not os.path.exists(str(names))
    require(
        names and not is_absent,
        f"{run.recipe or 'This config'} is sized for a real data set. Name one with "
        "--config.data.train=PATH. To repeat the few built-in examples instead, set "
        "data.train=None and train.needs_data=False.",
    )


def check_with_source(run: RunConfig) -> None:
    """What `parse_config` could not check, for a run whose model is now that of `init.source`."""
    values = dotted(run.to_dict())
    unread = unread_keys(values | dict(run.asked), source_is_read=True)
    refuse_unread(unread, run.asked)
    for key in set(keys_in(run.asked, "model")) - run.chosen - unread.keys():
        value = run.asked[key]
        require(
            values[key] == (tuple(value) if isinstance(value, list) else value),
            f"{key} is set to {value!r}, but it is {values[key]!r} in the model of "
            f"init.source={run.init.source}. This key cannot be changed in a trained model, so "
            "leave it out.",
        )
    _check_depth(run)


def _check_depth(run: RunConfig) -> None:
    run.reuse.check_model(run.transformer)
    require(
        not run.depth.by_row
        or (
            run.transformer
            and run.transformer.resumes
            and not run.reuse.share
            and (run.objective.kind == "last_loop" or callable(run.objective.kind))
        ),
        "depth.by_row cannot be used with these settings. A row with fewer loops skips the first "
        "iterations, so the model must be a transformer whose iterations are all alike: none may "
        "depend on its number or have weights of its own. The config must also have "
        "reuse.share=0, and objective.kind='last_loop' or your own objective. Change those "
        "settings, or leave out depth.by_row.",
    )
    if run.depth.kind == "fixed_point":
        require(
            (run.objective.kind in ("last_loop", "distill") or callable(run.objective.kind))
            and not run.reuse.share,
            "depth.kind='fixed_point' keeps no iteration except the last, so nothing in training "
            "can use the earlier ones. Set objective.kind to 'last_loop', 'distill' or your own "
            "objective, and set reuse.share to 0.",
        )
        require(
            not run.transformer or run.transformer.cell or run.transformer.injection_mechanism,
            "depth.kind='fixed_point' runs the loop until it converges, and the result does not "
            "depend on the starting state. The input would be lost unless it is fed into every "
            "iteration. Set model.injection.",
        )
    if model := run.transformer:
        require(
            (deepest := run.depth.deepest(model.loops)) <= MOST_LOOPS,
            f"config.depth can draw {deepest:,} loops, past the limit of {MOST_LOOPS:,}. Lower it.",
        )
        require(
            not model.depth_limit or deepest <= model.loops,
            f"The depth.* settings can choose up to {deepest} loops for a training step, but the "
            f"model has {model.depth_limit} for only {model.loops} loops. Change those settings "
            f"so that no step runs more than {model.loops} loops.",
        )
        require(
            run.depth.min_loops <= model.loops + run.depth.extra,
            f"depth.min_loops={run.depth.min_loops} exceeds model.loops={model.loops}.",
        )
