"""A config that knows who set each of its keys, so that unset never looks like the default."""

import copy
import enum
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from loopjax.config.sections import DEFAULTS

Values: TypeAlias = Mapping[str, Any] | ConfigDict


class Origin(enum.IntEnum):
    """Where a key's value came from, from the weakest claim to the strongest."""

    DEFAULT = 0
    # A shipped config set it, or a run's folder holds it.
    RECIPE = 1
    # It came with a whole section that the user gave, and may never have been looked at.
    LISTED = 2
    # The user set it, but beside other settings: in an earlier command, or under later overrides.
    INHERITED = 3
    USER = 4


class Config(ConfigDict):
    """A `ConfigDict` that takes each assignment for the user's."""

    _origins: dict[str, Origin]
    # The shipped `NAME:SIZE` that it began as. It is empty if there is none, and None if unknown.
    _recipe: str | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(_origins={}, _recipe="")  # Attributes would become keys.
        super().__init__(*args, **kwargs)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._origins[key] = Origin.USER

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # It assigns every key again.
        self.__dict__.update(_origins=dict(state["_origins"]), _recipe=state["_recipe"])


def dotted(config: Values) -> dict[str, Any]:
    """Each value under its dotted key."""
    return {key: value for key, value, _ in _entries(config)}


def origins_of(config: Values) -> dict[str, Origin]:
    return {key: origin for key, _, origin in _entries(config)}


def recipe_of(config: Values) -> str | None:
    return config._recipe if isinstance(config, Config) else ""


def make_config(
    values: Mapping[str, Any], origins: Mapping[str, Origin], recipe: str | None = ""
) -> Config:
    """From dotted keys. Types are checked when it is used, by key, rather than on assignment."""
    config = Config(type_safe=False)
    object.__setattr__(config, "_recipe", recipe)
    for key, value in values.items():
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            if parent not in section:
                section[parent] = Config(type_safe=False)
                section._origins[parent] = Origin.DEFAULT
            section = section[parent]
        section[last] = copy.deepcopy(value)
        section._origins[last] = origins.get(key, Origin.DEFAULT)
    return config


def as_config(values: Values, origins: Mapping[str, Origin] | None = None) -> Config:
    """A deep copy of a nested dict or a `ConfigDict`, in which some keys may take new `origins`."""
    entries = list(_entries(values))
    own = {key: origin for key, _, origin in entries} | dict(origins or {})
    return make_config({key: value for key, value, _ in entries}, own, recipe_of(values))


def as_recipe(values: Values, name: str = "") -> Config:
    """A copy that no user has chosen any key of."""
    origins = {key: min(origin, Origin.RECIPE) for key, origin in origins_of(values).items()}
    return make_config(dotted(values), origins, name)


def _entries(section: Values, prefix: str = "") -> Iterator[tuple[str, Any, Origin]]:
    is_listing = not isinstance(section, Config) and _is_listing(section, prefix)
    for name, value in section.items():
        key = f"{prefix}{name}"
        may_be_section = not prefix or key == "model.options"
        if may_be_section and isinstance(value, Mapping | ConfigDict) and len(value) > 0:
            is_given = isinstance(section, Config) and section._origins.get(name) == Origin.USER
            for inner, leaf, origin in _entries(value, f"{key}."):
                yield inner, leaf, Origin.LISTED if is_given and origin == Origin.RECIPE else origin
            continue
        value = value.to_dict() if isinstance(value, ConfigDict) else value
        if isinstance(section, Config):
            yield key, value, section._origins.get(name, Origin.USER)
        elif is_listing and _is_default(key, value):
            yield key, value, Origin.LISTED
        else:
            yield key, value, Origin.USER


def _is_default(key: str, value: Any) -> bool:
    return key in DEFAULTS and (tuple(value) if isinstance(value, list) else value) == DEFAULTS[key]


def _is_listing(section: Values, prefix: str) -> bool:
    """Whether it spells out most of its keys, as `to_dict()` and a run's `config.json` do."""
    return 2 * len(section) > sum(key.startswith(prefix) for key in DEFAULTS)
