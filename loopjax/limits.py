"""The greatest sizes that are accepted, far above real use. See docs/reference/limits.md."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from loopjax.errors import require

MOST_LOOPS = 2**16
MOST_BLOCKS = 2**10
MOST_ROWS = 2**20
MOST_POSITIONS = 2**24
MOST_SIDE = 2**10 + 1

# By config key, or by the name of an argument.
LIMITS = {
    **dict.fromkeys(
        (
            "loops",
            "model.loops",
        ),
        MOST_LOOPS,
    ),
    **dict.fromkeys(("model.prelude", "model.groups", "model.blocks", "model.coda"), MOST_BLOCKS),
    **dict.fromkeys(("batch_size", "max_batch_size"), MOST_ROWS),
    **dict.fromkeys(("model.context", "model.vocab_size", "model.outputs"), MOST_POSITIONS),
    **dict.fromkeys(("model.ffn_width", "model.local_slots", "model.global_slots"), 2**20),
    **dict.fromkeys(("model.heads", "model.kv_heads", "model.head_size"), 2**12),
    **dict.fromkeys(("model.lora_loops",), MOST_BLOCKS),
    **dict.fromkeys(("model.identifiers",), MOST_POSITIONS),
    **dict.fromkeys(("model.width", "model.registers", "model.identifier_width"), 2**16),
    "lookahead": 2**10,
}


def require_within_limits(values: Mapping[str, Any]) -> None:
    for name in values.keys() & LIMITS.keys():
        given = values[name] if isinstance(values[name], tuple) else (values[name],)
        for value in given:
            require(
                not isinstance(value, Integral) or int(value) <= LIMITS[name],
                f"{name}={value} is past the limit of {LIMITS[name]:,}. Lower it.",
            )


def require_counts(least: int, **values: object) -> None:
    for name, value in values.items():
        require(
            isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least,
            f"{name} must be a whole number from {least}, not {value!r}.",
        )
    require_within_limits(values)
