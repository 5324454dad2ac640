"""How a released config.json and its tensors map onto the one model class, in both directions."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require
from loopjax.model.config import EXECUTION, ModelConfig
from loopjax.pretrained.tensors import Tensor, Weight
from loopjax.registry import registered
from loopjax.runs.remote_code import RemoteCode

Fields = dict[str, Any]
# Those of the stored tensors, by key.
Shapes = Mapping[str, tuple[int, ...]]

# Options that several families share, with the values that change nothing.
COMMON_OPTIONS: dict[str, tuple] = {
    "quantization_config": (None,),
    "sliding_window": (None,),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "pruned_heads": ({}, None),
}


class RotaryScaling(Protocol):
    """A way to scale rotary positions, as `rope_type` names it."""

    rope_type: str
    # The other fields that its section may have.
    names: tuple[str, ...]

    def read(self, option: str, section: Fields, fields: Fields) -> tuple[float, ...]:
        """The value of `model.rotary_scaling`."""


class CheckpointMapping:
    """A family's checkpoint.py offers its instances in `CHECKPOINTS`.

    Run folders record a subclass by its name (see `remote_code`), so that name has to stay.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str | None] = None
    # The classes in the release's Python files, if `transformers` has none of its own.
    auto_map: ClassVar[dict[str, str]] = {}
    # Each field of config.json that is one of our settings under another name.
    renamed: ClassVar[Fields]
    # What a field means when it is absent. Any other renamed field must be there.
    defaults: ClassVar[Fields] = {}
    # Our settings that every model of the family has.
    fixed: ClassVar[Fields]
    # Fields of which we implement only these values. An export writes the first.
    options: ClassVar[dict[str, tuple]] = {}
    # The key of an untied head. A tied model may hold a copy of its embedding there.
    head = "lm_head"
    # Matches the keys of buffers that follow from the config.
    recomputed = r".*\.inv_freq"
    # What some releases leave off the front of every key.
    optional_prefix = ""
    # The scaling that the family's own code knows.
    rotary_scaling: RotaryScaling | None = None
    # Whether an export may take its layout. Not if nothing else could read that.
    is_written = True
    # Whether it has no loop and `transformers` has its code, so that a model can unroll into it.
    is_plain = False
    # Of the mappings that describe a config.json, or that fit a model, the highest is taken.
    precedence = 0

    def describes(self, fields: Fields) -> bool:
        return fields.get("model_type") == self.model_type

    def states_sizes(self, fields: Fields) -> bool:
        """Whether the config can be checked before the tensors have been seen."""
        return True

    def revised(self, fields: Fields, shapes: Shapes) -> Fields:
        """The config, with whatever only the stored tensors can tell."""
        return fields

    def remote_code(self, fields: Fields) -> RemoteCode | None:
        if not fields.get("auto_map"):
            return None
        kept = {name: fields[name] for name in ("architectures", "auto_map") if fields.get(name)}
        return RemoteCode(type(self).__name__, kept)

    def remote_fields(self, code: RemoteCode | None) -> Fields:
        """For an export in this layout. Another family's files could not read it."""
        return code.fields if code and code.family == type(self).__name__ else {}

    def has_foreign_ids(self, fields: Fields) -> bool:
        """Whether the config's token ids are known to be those of another vocabulary."""
        return False

    def completed(self, tokenizer: Tokenizer, fields: Fields) -> Tokenizer:
        """The folder's tokenizer, with whatever only the authors' code says about text."""
        return tokenizer

    def code_changes(self, fields: Fields, config: ModelConfig) -> dict[str, str]:
        """How a user's own code differs from that which trained the weights."""
        return {}

    def copies(self, config: ModelConfig, layout: list[Tensor]) -> dict[str, str]:
        """Keys under which a file may repeat a tensor, each with the key that is read."""
        [embedding] = (tensor.key for tensor in layout if tensor.names == ("embedding",))
        return {f"{self.head}.weight": embedding} if config.tie_head else {}

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        """Every tensor but the head. Those whose parameters the model lacks are passed over."""
        raise NotImplementedError

    def buffers(self, config: ModelConfig, parameters: Mapping[str, Any]) -> dict[str, Weight]:
        """Redundant tensors that the family's own code expects in a file."""
        return {}

    def settings(self, fields: Fields) -> Fields:
        """Our settings. Extend this, and `fields`, for whatever is more than a change of name."""
        scaling = {"rotary_scaling": fields["rope_scaling"]} if self.rotary_scaling else {}
        renamed = {ours: fields[theirs] for theirs, ours in self.renamed.items()}
        return self.fixed | renamed | scaling

    def fields(self, config: ModelConfig) -> Fields:
        """The content of a config.json. It describes `config` only if that fits the family."""
        settings = explicit_settings(config)
        return {
            "model_type": self.model_type,
            **({"architectures": [self.architecture]} if self.architecture else {}),
            **({"auto_map": dict(self.auto_map)} if self.auto_map else {}),
            **{theirs: settings[ours] for theirs, ours in self.renamed.items()},
            **{option: values[0] for option, values in self.options.items()},
        }

    def read(self, fields: Fields) -> ModelConfig:
        fields = self.defaults | fields
        fields |= _read_rotary(fields, self.rotary_scaling)
        if fields.get("use_sliding_window") is False:
            fields["sliding_window"] = None
        for option, values in (self.options | COMMON_OPTIONS).items():
            require_implemented(option, fields.get(option, values[0]), values)
        for theirs in self.renamed:
            require(theirs in fields, f"the field {theirs} is missing. Add it.")
        try:
            return ModelConfig.of(self.settings(fields))
        except UserError as error:
            names = {f"model.{ours}": theirs for theirs, ours in self.renamed.items()}
            names["model.rotary_scaling"] = "rope_scaling"
            message = re.sub(r"model\.\w+", lambda key: names.get(key[0], key[0]), str(error))
            raise UserError(message) from None

    def fits(self, config: ModelConfig) -> bool:
        return self.is_written and not self.misfits(config)

    def misfits(self, config: ModelConfig) -> list[str]:
        """The settings that would be lost in this family's config.json."""
        ours = function_of(config)
        try:
            theirs = function_of(self.read(self.fields(config)))
        except UserError:
            theirs = {}
        return [
            f"model.{key}={ours[key]!r}" for key in ours if (key, ours[key]) not in theirs.items()
        ]

    def layout(self, config: ModelConfig, parameters: Mapping[str, Any]) -> list[Tensor]:
        head = Tensor(f"{self.head}.weight", ("head.kernel",), transposed=True)
        tensors = (*self.tensors(config), head)
        return [tensor for tensor in tensors if all(name in parameters for name in tensor.names)]


def mappings() -> list[CheckpointMapping]:
    return list(registered("checkpoint", "CHECKPOINTS").values())


def mapping_that(suits: Callable[[CheckpointMapping], bool]) -> CheckpointMapping | None:
    """The one of the highest precedence, so that the names of the folders decide nothing."""
    suited = [mapping for mapping in mappings() if suits(mapping)]
    highest = max((mapping.precedence for mapping in suited), default=0)
    best = [mapping for mapping in suited if mapping.precedence == highest]
    require(
        len(best) < 2,
        f"the model is both {' and '.join(type(mapping).__name__ for mapping in best)}. Remove the "
        "fields of one from its config, or give one of those mappings a higher precedence.",
    )
    return best[0] if best else None


def _read_rotary(fields: Fields, scaling: RotaryScaling | None) -> Fields:
    """`rope_theta`, and `rope_scaling` as our setting, in the spellings of transformers 4 and 5."""
    found: Fields = {"rope_scaling": ()}
    for option in ("rope_parameters", "rope_scaling"):
        section = fields.get(option) or {}
        rest = dict(section) if isinstance(section, dict) else {"rope_type": section}
        if "rope_theta" in rest:
            found["rope_theta"] = rest.pop("rope_theta")
        if rest.get("partial_rotary_factor") == 1:
            del rest["partial_rotary_factor"]
        kind = rest.pop("rope_type", rest.pop("type", "default"))
        if scaling and kind == scaling.rope_type and rest.keys() <= {*scaling.names}:
            found["rope_scaling"] = scaling.read(option, rest, fields)
            continue
        known = f", or have the rope_type {scaling.rope_type}" if scaling else ""
        require(
            kind == "default" and not rest,
            f"{option} is {json.dumps(section)}, which loopjax does not implement. It loads models "
            f"whose rotary positions are not scaled{known}.",
        )
    return found


def require_implemented(option: str, value: Any, values: tuple) -> None:
    require(
        value in values,
        f"{option} is {json.dumps(value)}, which loopjax does not implement. "
        f"It loads models where that is {' or '.join(map(json.dumps, values))}.",
    )


def explicit_settings(config: ModelConfig) -> Fields:
    """With the sizes that may be left as None worked out."""
    return vars(config) | {
        "kv_heads": config.key_heads,
        "head_size": config.head_width,
        "ffn_width": config.hidden_width,
    }


def incidental_keys() -> set[str]:
    """They choose first weights, or how the work is done, and not what given weights compute."""
    own = {"init_std", "embedding_std", "residual_init", "router_z_loss", *EXECUTION}
    return own | (_init_keys() - registered("cell", "MECHANISMS").keys())


def _init_keys() -> set[str]:
    tables = (registered("cell", table) for table in ("INJECTIONS", "MECHANISMS", "GATES"))
    return {key for table in tables for each in table.values() for key in each.init_keys}


def function_of(config: ModelConfig) -> Fields:
    """The settings that decide what a model computes from its weights."""
    settings, incidental = explicit_settings(config), incidental_keys()
    for switch in _init_keys() - incidental:  # Only whether it is on matters.
        settings[switch] = settings[switch] != getattr(ModelConfig, switch)
    return {key: value for key, value in settings.items() if key not in incidental}
