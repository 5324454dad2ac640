"""From a saved model to the one that a run, or `convert`, asks for: its settings and weights."""

import dataclasses
import fnmatch
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import nnx

from loopjax.config.init import InitConfig
from loopjax.errors import listing, require
from loopjax.layers.expert_keys import BALANCING
from loopjax.layers.parameters import Parameters
from loopjax.model.config import EXECUTION, ModelConfig
from loopjax.pretrained.mapping import explicit_settings, incidental_keys
from loopjax.pretrained.regrouping import regrouped_parameters, regrouped_settings
from loopjax.registry import registered
from loopjax.runs.folder import as_json

# Besides the mechanisms, each key that adds a part to a trained model, and those that go with it.
_PARTS = {
    "loop_norm": (),
    "lora_rank": ("lora_loops", "lora_blocks"),
    "cell": ("options",),
    "block": ("options",),
}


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
            "init.gate needs a model with model.groups=1 that can predict after every iteration, "
            f"and {init.source} is not one.",
        )
        source = dataclasses.replace(source, gate=init.gate)
    # No weight depends on these.
    open_keys = "visibility", "cache_sharing", *(BALANCING if source.experts else ())
    free = (*EXECUTION, *(key for key in open_keys if key in chosen))
    changes = {key: getattr(asked, key) for key in free} | _additions(source, asked, chosen)
    model = dataclasses.replace(source, loops=loops, context=context, **changes)

    given, explicit, incidental = vars(asked), explicit_settings(model), incidental_keys()
    differing = [key for key in chosen if given[key] not in (getattr(model, key), explicit[key])]
    conflicts = [
        f"model.{key} is {as_json(given[key])!r} here and {as_json(explicit[key])!r} there"
        for key in differing
        if key not in incidental and (key, given[key]) != ("vocab_size", 0)
    ]
    require(
        not conflicts,
        f"The config disagrees with the model of init.source={init.source}: "
        f"{'; '.join(conflicts)}. Remove those keys, or train the config 'finetune', which has "
        "no model of its own.",
    )
    for key in differing:
        require(
            key not in incidental or (insisted is not None and key not in insisted),
            f"model.{key} has no effect: the weights come from init.source. Leave it out.",
        )
    return model


def _additions(source: ModelConfig, asked: ModelConfig, chosen: Collection[str]) -> dict[str, Any]:
    """The settings of each part that was `chosen`, and that `source` lacks."""
    by_value = {"injection": asked.injection_mechanism, "gate": asked.gate_mechanism}
    mechanisms = registered("cell", "MECHANISMS") | by_value
    # One that sizes the updates would change what the trained blocks compute.
    joining = {key: each for key, each in mechanisms.items() if each and not each.sizes_updates}
    parts = _PARTS | {key: each.joins_with for key, each in joining.items()}
    absent, has, wants = vars(ModelConfig()), vars(source), vars(asked)
    added = [key for key in parts if key in chosen and has[key] == absent[key] != wants[key]]
    return {key: wants[key] for name in added for key in (name, *parts[name]) if key in chosen}


def chosen_keys(asked: ModelConfig, overridden: Collection[str]) -> list[str]:
    """`overridden` names the keys that the user set, which may have been set to their defaults."""
    defaults = vars(ModelConfig())
    return [
        k for k, value in vars(asked).items() if value != defaults[k] or f"model.{k}" in overridden
    ]


def derived_parameters(
    old: Parameters,
    source: ModelConfig,
    model: ModelConfig,
    init: InitConfig,
    wanted: Mapping[str, Any],
    draw: Callable[[Collection[str]], Parameters],
) -> Parameters:
    """`wanted` has the new model's shapes and shardings, and `draw` gives its first values."""
    trained = _without_gate(old, source) if init.gate else old
    if init.regroups:
        adapters = draw(fnmatch.filter(wanted, "*.lora_*") if init.rank else [])
        trained = regrouped_parameters(trained, source, init, adapters)
    fresh = draw([name for name in wanted if name not in trained])
    new, has_looped = fresh | trained, source.loops > 1 or bool(init.fold)
    for mechanism in model.mechanisms:  # A user's own weights stay as they were drawn.
        mechanism.make_neutral(new, fresh, has_looped)
    if model.positions == "learned":
        new["position_embedding"] = new["position_embedding"][: model.registers + model.context]
    lost = [name for name in new if name not in wanted or new[name].shape != wanted[name].shape]
    require(
        not lost,
        f"Your cell or block has no place for these weights of {init.source}: {listing(lost)}. "
        "Subclass loopjax.Cell or loopjax.Block, and keep the parts that it makes.",
    )
    return {name: jax.device_put(new[name], shape.sharding) for name, shape in wanted.items()}


def _without_gate(parameters: Parameters, config: ModelConfig) -> Parameters:
    if not (gate := config.gate_mechanism):
        return parameters
    parts = jax.eval_shape(lambda: gate.weights(config, nnx.Rngs(0)))
    prefixes = tuple(f"groups.0.{part}." for part in parts)
    return {name: x for name, x in parameters.items() if not f"{name}.".startswith(prefixes)}
