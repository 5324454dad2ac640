"""What a study is, and the runs that it asks for."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from ml_collections import ConfigDict
from pydantic import Field, NonNegativeInt, PositiveFloat

from loopjax.config.names import Condition, find_module, load_config
from loopjax.config.origins import Origin, as_config, dotted, origins_of
from loopjax.config.overrides import override, sets
from loopjax.config.run import parse_config
from loopjax.config.unread import refuse_unread, unread_keys
from loopjax.errors import UserError, require, unknown
from loopjax.model.network import Network
from loopjax.report.generic import report_metrics
from loopjax.report.page import Page
from loopjax.report.results import Results, Row
from loopjax.runs.metrics import NORMS, read_metrics
from loopjax.settings import Settings, build
from loopjax.training.objectives import make_objective

STUDY_PACKAGE = "loopjax_experiments"
LONGEST_NAME = 64
STUDY_KEYS = ("seeds", "conditions", "measure", "rate_factors")


class Run(NamedTuple):
    """One condition at one seed.

    Args:
        condition, seed: Which run it is.
        config: What trained it.
        options: The study's `measure.*` keys.
        folder: Its run folder.
    """

    condition: str
    seed: int
    config: ConfigDict
    options: ConfigDict
    folder: Path


def logged_scores(model: Network, run: Run) -> Iterable[Row]:
    """The last training loss and validation scores, by `loop` where they depend on it."""
    last = read_metrics(run.folder)[-1]
    for key, value in last.items():
        name, _, depth = key.rpartition("_at_")
        if name and depth.isdecimal():
            yield {"metric": f"{name}_by_loop", "value": value, "loop": int(depth)}
        elif key == "loss" or ("/" in key and key.partition("/")[0] not in NORMS):
            yield {"metric": key, "value": value}


@dataclasses.dataclass(frozen=True)
class Study:
    """A training config, conditions that override its keys, and what to measure and show.

    Args:
        config: Anything that `load_config` takes.
        conditions: By name, a dict of dotted keys, or a function from the config to one.
        seeds: How many runs each condition has.
        title: The report's.
        default_conditions: Those that run unless others are asked for. Empty: all of them.
        options: The `measure.*` keys, with their defaults.
        measure: `measure(model, run)` gives rows: dicts of `metric`, `value` and any coordinates.
            A row of the metric `learned` with value 0 marks a run that did not learn.
        report: `report(results, page)` draws. docs/guides/studies.md has examples.
        check: `check(config, options)` refuses, before any training, what would fail after it.
        rate_factors: Each condition first tries these multiples of its learning rate, at a seed
            that is not reported, and then takes the one with the least validation loss. While that
            one is the lowest or the highest, the search goes on beyond it.
        rate_from: Conditions that take another's rate, and have no search of their own.
    """

    config: Any
    conditions: Mapping[str, Condition]
    seeds: int = 1
    title: str = "Study"
    default_conditions: tuple[str, ...] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    measure: Callable[[Any, Run], Iterable[Row]] = logged_scores
    report: Callable[[Results, Page], None] = report_metrics
    check: Callable[[ConfigDict, ConfigDict], None] | None = None
    rate_factors: tuple[float, ...] = ()
    rate_from: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        require(
            isinstance(self.conditions, Mapping) and self.conditions,
            "A study's conditions are a dict from each name to its config overrides.",
        )
        for name in self.conditions:
            require(
                isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST_NAME,
                f"A condition's name is one line of 1 to {LONGEST_NAME} characters, not {name!r}.",
            )
        for name in {*self.rate_from, *self.rate_from.values()} - set(self.conditions):
            raise unknown("condition in rate_from,", name, self.conditions)
        require(
            len({name.casefold() for name in self.conditions}) == len(self.conditions),
            "Two conditions have names that differ only in upper and lower case. Each name "
            "becomes a folder, and some file systems ignore case, so rename one of them.",
        )


@dataclasses.dataclass(frozen=True)
class Selection(Settings):
    """The keys that choose among a study's runs."""

    section = "config"

    seed: NonNegativeInt
    seeds: Annotated[int, Field(ge=1, le=2**10)]
    conditions: tuple[str, ...]
    rate_factors: tuple[PositiveFloat, ...]


def find_study(source: Study | str | os.PathLike) -> Study:
    if isinstance(source, Study):
        return source
    module, size = find_module(os.fspath(source), STUDY_PACKAGE, "get_study")
    found = module.get_study() if size is None else module.get_study(size)
    require(isinstance(found, Study), f"get_study() in {source} must return a loopjax.Study.")
    return found


def is_shipped(source: Study | str | os.PathLike) -> bool:
    return isinstance(source, str) and ".py" not in source


def _set_by_user(config: ConfigDict) -> list[str]:
    return [key for key, origin in origins_of(config).items() if origin == Origin.USER]


class Design:
    """A study with the user's overrides applied. Every condition is checked on construction.

    In one that `is_recipe`, as a shipped one is, only those overrides are the user's to answer for.
    """

    def __init__(self, study: Study, overrides: Mapping[str, Any], is_recipe: bool = False) -> None:
        self.study, self.is_recipe = study, is_recipe
        # By condition: saved values, which hold unless the user sets their keys.
        self.pinned: dict[str, dict[str, Any]] = {}
        # Digests of what measures the runs. A run that other digests measured is measured again.
        self.measured: dict[str, str] = {}
        whole = load_config(study.config)
        if is_recipe:
            whole = as_config(whole, dict.fromkeys(_set_by_user(whole), Origin.INHERITED))
        whole.seeds, whole.conditions = study.seeds, tuple(study.default_conditions)
        whole.measure, whole.rate_factors = dict(study.options), tuple(study.rate_factors)
        whole = override(whole, overrides)
        chosen = build(Selection, "config", {key: whole[key] for key in Selection.__annotations__})
        self.options, self.rate_factors = whole.measure, sorted(set(chosen.rate_factors))
        self.search = Results([], [], None)
        for key in STUDY_KEYS:
            del whole[key]
        self.config = whole

        for name in chosen.conditions:
            if name not in study.conditions:
                raise unknown("condition", name, study.conditions)
        conditions = list(dict.fromkeys(chosen.conditions or study.conditions))
        self.conditions: dict[str, Mapping[str, Any]] = {}
        for name, given in study.conditions.items():
            try:
                condition = self.conditions[name] = given(whole) if callable(given) else given
                require(
                    isinstance(condition, Mapping) and "seed" not in condition,
                    "it must be a dict that maps dotted config keys to values. It must not set "
                    "`seed`, because all conditions share seeds.",
                )
                run = parse_config(self.run_config(name, chosen.seed + chosen.seeds - 1))
                if name in conditions:
                    # Without an option of its own, a condition would not be what its name says.
                    spare = {x for x in run.objective.spare if f"objective.{x}" not in condition}
                    make_objective(dataclasses.replace(run.objective, spare=frozenset(spare)))
            except UserError as error:
                raise UserError(f"Condition '{name}': {error}") from None
        self._refuse_unread()
        for key in overrides:
            require(
                not all(self._overrules(name, key, overrides) for name in conditions),
                f"{key} would have no effect: each condition sets it. Edit the conditions instead.",
            )
        # Seed by seed, so that a study stopped early still has pairs to compare.
        seeds = range(chosen.seed, chosen.seed + chosen.seeds)
        self.asked = [(condition, seed) for seed in seeds for condition in conditions]

    def run_config(self, condition: str, seed: int) -> ConfigDict:
        own = self.conditions[condition]
        config = override(self.config, {**own, "seed": seed})
        # A key for all conditions may suit only some of them.
        unread = unread_keys(dotted(config))
        spared = [
            key
            for key in _set_by_user(config)
            if (self.is_recipe if sets(own, key) else key in unread)
        ]
        config = as_config(config, dict.fromkeys(spared, Origin.INHERITED))
        if not (pinned := self.pinned.get(condition)):
            return config
        return as_config(override(config, pinned), dict.fromkeys(pinned, Origin.INHERITED))

    def _refuse_unread(self) -> None:
        """A key for all conditions must suit one. Machines may each be asked for only some."""
        keys, values = _set_by_user(self.config), dotted(self.config)
        if self.options.get("tasks"):  # `measure.shots` and the like default to these.
            keys = [key for key in keys if not key.startswith("eval.")]
        for name in self.conditions:
            values = dotted(self.run_config(name, 0))
            keys = [key for key in keys if key in unread_keys(values) or key not in values]
        refuse_unread(unread_keys(values), {key: values[key] for key in keys if key in values})

    def _overrules(self, name: str, key: str, overrides: Mapping[str, Any]) -> bool:
        """Whether a condition sets `key`, and to nothing that follows from the user's value."""
        given, is_set = self.study.conditions[name], key in self.conditions[name]
        if not (is_set and callable(given)):
            return is_set
        others = {k: v for k, v in overrides.items() if k.partition(".")[0] not in STUDY_KEYS}
        del others[key]
        without = load_config(self.study.config, others)
        try:
            return without != self.config and given(without) == self.conditions[name]
        except UserError:  # the other overrides make no sense without this one
            return False
