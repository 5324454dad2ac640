"""What a config.json says of rotary positions, in the spellings of transformers 4 and 5."""

import json
from numbers import Real
from typing import Any

from loopjax.errors import require

# In the order of `ModelConfig.rotary_scaling`.
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def read_rotary(fields: dict[str, Any], may_scale: bool) -> dict[str, Any]:
    """`rope_theta` where a section holds it, and `rope_scaling` as our setting."""
    found: dict[str, Any] = {"rope_scaling": ()}
    for option in ("rope_parameters", "rope_scaling"):
        section = fields.get(option) or {}
        rest = dict(section) if isinstance(section, dict) else {"rope_type": section}
        if "rope_theta" in rest:
            found["rope_theta"] = rest.pop("rope_theta")
        if rest.get("partial_rotary_factor") == 1:
            del rest["partial_rotary_factor"]
        kind = rest.pop("rope_type", rest.pop("type", "default"))
        is_scaled = may_scale and kind == "llama3" and rest.keys() <= {*_LLAMA3}
        require(
            is_scaled or (kind == "default" and not rest),
            f"{option} is {json.dumps(section)}, which loopjax does not implement. It loads models "
            f"whose rotary positions are not scaled{', or scaled as in Llama 3' * may_scale}.",
        )
        if is_scaled:
            found["rope_scaling"] = _llama3(option, rest, fields)
    return found


def rotary_fields(scaling: tuple[float, ...]) -> dict[str, Any]:
    if not scaling:
        return {}
    values = (*scaling[:-1], int(scaling[-1]))
    return {"rope_scaling": {"rope_type": "llama3", **dict(zip(_LLAMA3, values, strict=True))}}


def _llama3(option: str, section: dict[str, Any], fields: dict[str, Any]) -> tuple[float, ...]:
    context = _LLAMA3[-1]
    section[context] = fields.get(
        context, section.get(context, fields.get("max_position_embeddings"))
    )
    for name in _LLAMA3:
        require(isinstance(section.get(name), Real), f"{option} needs a number as {name}. Add it.")
    return tuple(section[name] for name in _LLAMA3)
