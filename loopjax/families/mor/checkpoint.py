"""Mixture-of-Recursions: a Llama's config, with three sections of the authors' training YAML."""

from collections.abc import Iterator
from typing import Any

from loopjax.errors import UserError, require
from loopjax.families.llama.checkpoint import Llama, layer
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import Fields, require_implemented
from loopjax.pretrained.tensors import Tensor, linear, norm, same

# By dotted name, the values that we implement. The first is what an absent field means.
_OPTIONS: dict[str, tuple] = {
    "recursive.sharing": ("middle_cycle",),
    "recursive.ln_share": (True,),
    "recursive.residual": (None,),
    "mor.rand_router": (False,),
    "mor.router_type": ("linear",),
    "mor.temp": (1,),
    "kv_sharing.update_cache": (False,),
}
_OF_ROUTER: dict[str, dict[str, tuple]] = {
    "expert": {
        "router_func": ("sigmoid",),
        "gating": ("weighted",),
        "sampling": ("aux_loss",),
        "include_first": (True,),
    },
    "token": {
        "router_func": ("softmax",),
        "gating": ("weighted",),
        "alpha": (1,),
        "balancing": ("loss",),
    },
}


def _field(fields: Any, dotted: str, default: Any = None) -> Any:
    for name in dotted.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return default if fields is None else fields


class MixtureOfRecursions(Llama):
    is_written = is_plain = False
    precedence = 1  # It has Llama's model_type.

    def describes(self, fields: Fields) -> bool:
        routes = _field(fields, "mor.enable") or fields.get("architectures") == [
            "MoRLlamaForCausalLM"
        ]
        return bool(routes) and super().describes(fields)

    def settings(self, fields: Fields) -> Fields:
        kind, loops = _field(fields, "mor.type"), _field(fields, "recursive.num_recursion")
        require(
            kind and type(loops) is int and loops > 0,
            "a Mixture-of-Recursions needs mor.type and recursive.num_recursion. Copy the "
            "sections `recursive`, `mor` and `kv_sharing` from the YAML file that trained the "
            "model into its config.json.",
        )
        require_implemented("mor.type", kind, tuple(_OF_ROUTER))
        own = {f"mor.{kind}.{name}": values for name, values in _OF_ROUTER[kind].items()}
        for name, values in (_OPTIONS | own).items():
            require_implemented(name, _field(fields, name, values[0]), values)

        weight = _field(fields, f"mor.{kind}.coeff", 1e-3 if kind == "expert" else 0.1)
        options = {
            "z_weight": _field(fields, "mor.z_coeff", 1e-5) if _field(fields, "mor.z_loss") else 0
        }
        if kind == "token":
            options["balance_weight"] = weight
        else:
            options |= {"selection_weight": weight, "capacities": _capacities(fields)}
            options["update_scale"] = _field(fields, "mor.expert.alpha", 0.1)
        between = ModelConfig.of(super().settings(fields)).blocks - 2
        return super().settings(fields) | {
            "prelude": 1,
            "blocks": _field(fields, "recursive.base_depth", between // loops),
            "coda": 1,
            "loops": loops,
            "cell": f"mor_{kind}",
            "options": options,
            "cache_sharing": "first" if _field(fields, "kv_sharing.enable") else "none",
        }

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("model.embed_tokens.weight", "embedding")
        yield from layer("model.layers.0", "prelude.0")
        yield from _stack(config, 0)
        if by_expert := config.cell == "mor_expert":
            for n in range(config.loops):
                yield from linear(
                    f"model.layers.{n + 1}.mor_router.router", f"groups.0.routers.{n}"
                )
        yield from linear("model.layers.1.mor_router.router", "groups.0.router")
        yield from layer(f"model.layers.{config.loops + 1 if by_expert else 2}", "coda.0")
        yield from norm("model.norm", "final_norm")

    def copies(self, config: ModelConfig, layout: list[Tensor]) -> dict[str, str]:
        return super().copies(config, layout) | {
            copy.key: tensor.key
            for loop in range(1, config.loops)
            for copy, tensor in zip(_stack(config, loop), _stack(config, 0), strict=True)
        }


def _stack(config: ModelConfig, loop: int) -> Iterator[Tensor]:
    key = f"{loop + 1}.block" if config.cell == "mor_expert" else f"1.block_list.{loop}"
    for index in range(config.blocks):
        yield from layer(f"model.layers.{key}.{index}", f"groups.0.blocks.{index}")


def _capacities(fields: Fields) -> tuple[float, ...]:
    given = _field(fields, "mor.capacity", ())
    try:
        return tuple(map(float, given.split(",") if isinstance(given, str) else given))
    except (TypeError, ValueError):
        raise UserError(
            f"mor.capacity must be numbers with commas between, not {given!r}."
        ) from None


CHECKPOINTS = {"mor": MixtureOfRecursions()}
EXAMPLES = {"mor:expert": {"cell": "mor_expert"}, "mor:token": {"cell": "mor_token"}}
