"""The shipped configs and studies by name, and what any config would train."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from loopjax.config.names import CONFIG_PACKAGE, shipped_modules
from loopjax.config.run import parse_config
from loopjax.layers.parameters import count_parameters, skeleton_of
from loopjax.model.token_flops import forward_flops
from loopjax.planning.inputs import planned_run
from loopjax.runs.folder import flat_settings
from loopjax.studies.definition import STUDY_PACKAGE


def shipped() -> dict[str, list[dict[str, Any]]]:
    """Names the configs and the studies that come with loopjax.

    Returns:
        Under `configs` and under `studies`, a dict for each: its `name`, its `sizes`, the
        `default` size, the `relatives` that can follow a size, and a `summary`.
    """
    return {
        "configs": list(_found(CONFIG_PACKAGE, "get_config")),
        "studies": list(_found(STUDY_PACKAGE, "get_study")),
    }


def _found(package: str, function: str) -> Iterator[dict[str, Any]]:
    for name, module in shipped_modules(package, function).items():
        size, *_ = inspect.signature(getattr(module, function)).parameters.values()
        relatives = getattr(module, "RELATIVES", ()) if package == CONFIG_PACKAGE else ()
        yield {
            "name": name,
            "sizes": list(module.SIZES),
            "default": size.default,
            "relatives": list(relatives),
            "summary": str(module.__doc__).splitlines()[0],
        }


def describe(config: Any, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Works out what a config would train, without any data or weights.

    Args:
        config: Anything that `load_config` takes.
        overrides: Values by dotted key.

    Returns:
        Every key's value under `config`, and the `changed` keys, which differ from their defaults.
        Also the model's `parameters` and, for the transformer, its `flops_per_token` in a forward
        pass at the training length.
    """
    run, batch = planned_run(config, overrides or {})
    settings, usual = flat_settings(run), flat_settings(parse_config({}))
    model, length = run.transformer, batch["inputs"].shape[1]
    return {
        "config": settings,
        "changed": [key for key in settings if key not in usual or settings[key] != usual[key]],
        "parameters": count_parameters(skeleton_of(run.make_network)),
        "flops_per_token": model and forward_flops(model, length, model.loops),
    }
