"""A model's generation_config.json, which goes with the model into runs and exports."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loopjax.data.files import read_json
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.tokenizer_files import GENERATION_FILE, ID_KEYS, Fields, as_list, require_ids
from loopjax.storage.paths import write_whole

END = "eos_token_id"
# The fields that can change what transformers writes, each at the value with which it does not.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "max_time", "stop_strings"), None),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "watermarking_config"), None),
    **dict.fromkeys(("do_sample", "token_healing", "remove_invalid_values"), False),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("top_k", "min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "num_beams", "num_return_sequences"), 1),
    "top_h": None,
    "max_length": 20,  # The default, which older releases wrote into every config.json.
}


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """The fields are held as JSON, since what a model holds besides arrays must be hashable."""

    text: str

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "GenerationConfig":
        return cls(json.dumps(dict(fields), sort_keys=True))

    @property
    def fields(self) -> Fields:
        return json.loads(self.text)


def read_generation_config(file: Path) -> GenerationConfig:
    return _checked(read_json(file), file)


def of_model_folder(file: Path | None, model: Fields, with_ends: bool) -> GenerationConfig | None:
    """`model` is the folder's config.json, where transformers looks if there is no such `file`."""
    if file:
        fields = read_generation_config(file).fields
    else:
        fields = {name: model[name] for name in NEUTRAL if is_set(name, model.get(name))}
    if not with_ends:
        fields.pop(END, None)
    else:
        unset = (name for name in ID_KEYS if fields.get(name) is None)
        fields |= {name: model[name] for name in unset if model.get(name) is not None}
    return _checked(fields, "config.json") if file or fields else None


def is_set(name: str, value: Any) -> bool:
    return value not in (None, [], NEUTRAL[name])


def end_tokens(config: GenerationConfig | None, tokenizer: Tokenizer | None) -> list[int]:
    """The ids that end the output of a model that has these two."""
    own = as_list(config.fields.get(END)) if config else []
    return list(dict.fromkeys([*own, *(tokenizer.end_tokens if tokenizer else [])]))


def write_generation_config(
    folder: Path, config: GenerationConfig | None, tokenizer: Tokenizer | None
) -> None:
    """With all the end tokens, since transformers looks for them nowhere else."""
    fields = config.fields if config else {}
    if ends := end_tokens(config, tokenizer):
        fields[END] = ends if len(ends) > 1 else ends[0]
    write_whole(folder / GENERATION_FILE, json.dumps(fields, indent=2) + "\n")


def _checked(fields: Fields, origin: Path | str) -> GenerationConfig:
    require_ids(origin, fields, [END])
    return GenerationConfig.of(fields)
