"""From a saved model to the one that a run, or `convert`, asks for: its settings and weights."""

import dataclasses
import fnmatch
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from loopjax.config.init import InitConfig
from loopjax.errors import listing, require
from loopjax.layers.parameters import Parameters
from loopjax.model.config import EXECUTION, ModelConfig
from loopjax.pretrained.added_mechanisms import additions, with_additions
from loopjax.pretrained.mapping import INCIDENTAL, explicit_settings
from loopjax.pretrained.regrouping import regrouped_parameters, regrouped_settings
from loopjax.runs.folder import as_json

GATE = "groups.0.gate*"


def derived_settings(
    source: ModelConfig,
    init: InitConfig,
    asked: ModelConfig,
    chosen: Collection[str],
    is_converted: bool = False,
    insisted: Collection[str] | None = None,
) -> ModelConfig:
    """The source's settings, with those `chosen` of `asked` that its weights allow.

    Those that are not `insisted` on came with a recipe. By default there are none such.
    """
    require(
        "loops" not in chosen or init.loops in (None, asked.loops),
        f"init.loops={init.loops} and model.loops={asked.loops} disagree. Set one of them.",
    )
    usual = init.fold or (asked.loops if init.loop_layers else source.loops)
    loops = init.loops or (asked.loops if "loops" in chosen else usual)
    require(
        not source.depth_limit or loops == source.loops,
        f"{init.source} has {source.depth_limit} for its {source.loops} loops, so it cannot be "
        f"trained at {loops}. Leave the depth unset, or vary it with config.depth.",
    )
    context = asked.context if "context" in chosen else source.context
    require(
        source.positions != "learned" or context <= source.context,
        f"model.context={context} exceeds the {source.context} learned positions of "
        f"{init.source}. Lower it.",
    )
    if init.regroups and not is_converted:
        source = regrouped_settings(source, init)
    if init.gate:
        require(
            source.shares_prefix,
            f"init.gate needs a model with one loop whose every state is an answer, which "
            f"{init.source} is not.",
        )
        source = dataclasses.replace(source, gate=init.gate)
    # No weight depends on these.
    free = (*EXECUTION, *(key for key in ("visibility", "cache_sharing") if key in chosen))
    changes = {key: getattr(asked, key) for key in free} | additions(source, asked, chosen)
    model = dataclasses.replace(source, loops=loops, context=context, **changes)

    given, explicit = vars(asked), explicit_settings(model)
    differing = [key for key in chosen if given[key] not in (getattr(model, key), explicit[key])]
    conflicts = [
        f"model.{key} is {as_json(given[key])!r} here and {as_json(explicit[key])!r} there"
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
        require(
            key not in INCIDENTAL or (insisted is not None and key not in insisted),
            f"model.{key} has no effect: the weights come from init.source. Leave it out.",
        )
    return model


def chosen_keys(asked: ModelConfig, overridden: Collection[str]) -> list[str]:
    """`overridden` names the keys that the user set, which may have been set to their defaults."""
    defaults = vars(ModelConfig())
    return [
        k for k, value in vars(asked).items() if value != defaults[k] or f"model.{k}" in overridden
    ]


def derived_parameters(
    old: Parameters,
    source: ModelConfig,
    init: InitConfig,
    wanted: Mapping[str, Any],
    draw: Callable[[Collection[str]], Parameters],
) -> Parameters:
    """`wanted` has the new model's shapes and shardings, and `draw` gives its first values."""
    trained = {
        name: x for name, x in old.items() if not (init.gate and fnmatch.fnmatch(name, GATE))
    }
    if init.regroups:
        adapters = draw(fnmatch.filter(wanted, "*.lora_*") if init.rank else [])
        trained = regrouped_parameters(trained, source, init, adapters)
    fresh = draw([name for name in wanted if name not in trained])
    new = with_additions(trained, fresh, has_looped=source.loops > 1 or bool(init.fold))
    if "position_embedding" in new:
        new["position_embedding"] = new["position_embedding"][
            : wanted["position_embedding"].shape[0]
        ]
    lost = [name for name in new if name not in wanted or new[name].shape != wanted[name].shape]
    require(
        not lost,
        f"Your cell or block has no place for these weights of {init.source}: {listing(lost)}. "
        "Subclass loopjax.Cell or loopjax.Block, and keep the parts that it makes.",
    )
    return {name: jax.device_put(new[name], shape.sharding) for name, shape in wanted.items()}
