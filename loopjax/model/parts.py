"""The cell and the block that a config names, and the options that they declare."""

import pkgutil
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

from ml_collections import FrozenConfigDict

from loopjax.errors import require, unknown

# What `model.cell` and `model.block` may name. These need the config, so they are imported later.
SHIPPED = {
    "trm": "loopjax.families.trm.cell:TinyRecursive",
    "hrm": "loopjax.families.trm.cell:Hierarchical",
    "hrm_text": "loopjax.families.hrm_text.cell:HierarchicalText",
    "parcae": "loopjax.families.parcae.cell:Parcae",
    "mor_expert": "loopjax.families.mor.cell:ExpertChoice",
    "mor_token": "loopjax.families.mor.cell:TokenChoice",
    "mixer": "loopjax.families.trm.mixer:MixerBlock",
}

ShippedCell = Literal["trm", "hrm", "hrm_text", "parcae", "mor_expert", "mor_token"]


def resolve(code: Callable | str | None) -> Any:
    return pkgutil.resolve_name(SHIPPED[code]) if isinstance(code, str) else code


def with_defaults(given: Any, declared: dict[str, Any]) -> FrozenConfigDict:
    given = {} if given is None else given
    require(hasattr(given, "items"), f"model.options must be a section, not {given!r}.")
    for name, value in (declared | dict(given.items())).items():
        key = f"model.options.{name}"
        if name not in declared:
            require(declared, f"{key} is not among the default_options of a model.cell or block.")
            raise unknown("config key", key, [f"model.options.{known}" for known in declared])
        kinds = {_kind(each) for each in (value, declared[name]) if each is not None}
        require(
            len(kinds) < 2 and None not in kinds,
            f"{key} must be {_kind(declared[name]) or 'a number, text or a list'}, not {value!r}.",
        )
    values = (declared | dict(given.items())).items()  # JSON gives a tuple back as a list.
    return FrozenConfigDict({k: tuple(v) if isinstance(v, list) else v for k, v in values})


def _kind(value: Any) -> str | None:
    """Options are saved as JSON."""
    words = {bool: "True or False", Real: "a number", str: "text", Sequence: "a list"}
    return next((word for kind, word in words.items() if isinstance(value, kind)), None)
