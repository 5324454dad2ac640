"""Turns a saved model into a looped one, and writes it."""

import functools
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import jax

from loopjax.config.init import InitConfig
from loopjax.config.names import load_config
from loopjax.config.run import parse_config
from loopjax.config.unread import unread_keys
from loopjax.errors import UserError, require
from loopjax.layers.parameters import (
    Parameters,
    count_parameters,
    draw_parameters,
    named_parameters,
    skeleton_of,
    with_parameters,
)
from loopjax.model.config import ModelConfig
from loopjax.model.network import hand_on
from loopjax.model.token_flops import forward_flops
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.mesh import make_mesh
from loopjax.parallel.sharding import laid_out
from loopjax.pretrained.card import Origin, released_ancestor
from loopjax.pretrained.derived import chosen_keys, derived_parameters, derived_settings
from loopjax.pretrained.export import require_empty, write
from loopjax.pretrained.loading import open_model
from loopjax.storage.paths import local_path

# Attention's FLOPs depend on a length.
LENGTH = 1024


@without_mesh()
def convert(
    source: str | os.PathLike,
    out: str | os.PathLike,
    *,
    loop_layers: tuple[int, int] | None = None,
    prelude: int | None = None,
    coda: int | None = None,
    loops: int | None = None,
    fold: int | None = None,
    fold_by: Literal["mean", "stride", "lowest"] | None = None,
    rank: int | None = None,
    config: Any = None,
    seed: int | None = None,
    **added: Any,
) -> dict[str, dict[str, Any]]:
    """Makes a loop of a model's layers, and writes the result as an export. Train it afterwards.

    Args:
        source: Anything that `loopjax.load` reads.
        out: A new or empty folder.
        loop_layers: The first and the last layer of the loop, from 0. With `fold`, all by default.
        prelude, coda: How many of the first and the last layers stay. By default none is dropped.
        loops: The depth: by default `fold`, or else 4.
        fold: The loop's layers become a stack that is run this many times.
        fold_by: A shared layer is the `mean` of those it stands for (the default), one of evenly
            spaced layers (`stride`), or one of the `lowest`.
        rank: Of an adapter for each iteration and matrix, which starts from what folding lost.
        config: A config with your own cell or block. Only those and their options are read.
        seed: Draws the new weights, if any are random. By default it is 0.
        **added: Keys of the `model` section that add a mechanism, such as `injection="adapter"`.
            They may be spelt in full, as `model.injection`.

    Returns:
        For `before` and `after`: `parameters`, `block_parameters`, `loops`, and `flops_per_token`
        in a sequence of 1,024.
    """
    looping = {"loop_layers": loop_layers, "loops": loops, "prelude": prelude, "coda": coda}
    keys = {"source": os.fspath(source), **looping, "fold": fold, "fold_by": fold_by, "rank": rank}
    given: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
    init = InitConfig(**given)
    for key, reason in unread_keys({f"init.{name}": x for name, x in given.items()}).items():
        raise UserError(f"{key} has no effect {reason}. Leave it out.")
    theirs = None if config is None else load_config(config)
    own_code = (
        {key: theirs.model.get(key) for key in ("cell", "block", "options")} if theirs else {}
    )
    require(
        config is None or own_code["cell"] or own_code["block"],
        "config (--config) has no effect: only its cell or block is read, and it has neither. "
        "Leave it out.",
    )
    overrides = _model_keys(added)
    require_empty(out)
    saved = open_model(source, theirs)
    # Some keys are read only by a model with experts.
    experts = {"experts": count} if (count := getattr(saved.settings, "experts", 0)) else {}
    settings = {"model": own_code | experts, "seed": 0 if seed is None else seed}
    asked = parse_config(load_config(settings, overrides)).transformer
    if not (isinstance(saved.settings, ModelConfig) and asked):
        raise UserError(
            "Only loopjax's own transformer can be converted, and not a network of your own."
        )
    chosen = chosen_keys(asked, overrides)
    make = functools.partial(
        LoopedTransformer, derived_settings(saved.settings, init, asked, chosen)
    )
    require(
        init.changes or set(chosen) - experts.keys(),
        "Nothing was asked for. Give loop_layers, fold, or a model option to add, such as "
        "injection.",
    )

    drawn: Parameters = {}

    def draw(names: Collection[str]) -> Parameters:
        values = draw_parameters(make, seed or 0, {name: wanted[name].sharding for name in names})
        drawn.update(values)
        return values

    skeleton = skeleton_of(make)
    mesh = make_mesh((1, 1, 1), jax.local_devices())
    hand_on(saved.skeleton, skeleton)
    old, wanted = named_parameters(saved.load(mesh)), laid_out(skeleton, mesh)
    new = derived_parameters(old, saved.settings, skeleton.config, init, wanted, draw)
    if seed is not None:
        # Most new weights start at fixed values, or are overwritten with neutral ones.
        others = draw_parameters(make, seed + 1, {name: wanted[name].sharding for name in drawn})
        require(
            any(((new[n] == drawn[n]) & (drawn[n] != others[n])).any() for n in drawn),
            "seed (--seed) has no effect: this conversion draws no weights. Leave it out.",
        )
    write(with_parameters(skeleton, new), local_path(out), Origin(released_ancestor(source)))
    return {"before": sizes(saved.skeleton), "after": sizes(skeleton)}


def _model_keys(added: Mapping[str, Any]) -> dict[str, Any]:
    keys = {}
    for name, value in added.items():
        key = f"model.{name.removeprefix('model.')}"
        require(key not in keys, f"{key} is given twice. Keep one.")
        keys[key] = value
    return keys


def sizes(model: Any) -> dict[str, Any]:
    """`block_parameters` leaves out the embeddings, the final norm and the head."""
    in_stacks = functools.partial(re.match, r"prelude|groups|coda")
    blocks = [value for name, value in named_parameters(model).items() if in_stacks(name)]
    return {
        "parameters": count_parameters(model),
        "block_parameters": count_parameters(blocks),
        "loops": model.loops,
        "flops_per_token": forward_flops(model.config, LENGTH, model.loops),
    }
