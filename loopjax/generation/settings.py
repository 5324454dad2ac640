"""Which fields of a model's generation_config.json hold for a call, and which we must refuse."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from loopjax.data.generation_config import END, NEUTRAL, Fields, is_set
from loopjax.data.tokenizer_files import GENERATION_FILE, as_list
from loopjax.errors import UserError, require, unknown
from loopjax.model.transformer import LoopedTransformer

# True applies the model's fields, and False none. A mapping replaces some of them.
SettingsLike = bool | Mapping[str, Any]

USUAL_NEW_TOKENS = 32
LENGTHS = ("max_new_tokens", "max_length")
SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"),
)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) < math.inf


def _all(holds: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and bool(value) and all(map(holds, value))


def _pair(first: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def holds(value: Any) -> bool:
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        return is_pair and first(value[0]) and _is_number(value[1])

    return holds


_IDS = _all(_is_count)
_NGRAMS = ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
_COUNTS = (*LENGTHS, *_NGRAMS, "min_new_tokens", "min_length", "top_k")
_FACTORS = ("repetition_penalty", "encoder_repetition_penalty")
# The fields that we apply, with the form that each must have.
_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_COUNTS, ("a whole number", _is_count)),
    **dict.fromkeys(_FACTORS, ("above 0", lambda x: _is_number(x) and x > 0)),
    **dict.fromkeys(("top_p", "min_p"), ("from 0 to 1", lambda x: _is_number(x) and 0 <= x <= 1)),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), ("a list of ids", _IDS)),
    **dict.fromkeys(("do_sample", "remove_invalid_values"), ("true or false", lambda x: x is True)),
    "temperature": ("0 or more", lambda x: _is_number(x) and x >= 0),
    "forced_bos_token_id": ("an id", _is_count),
    "forced_eos_token_id": ("an id, or a list of them", lambda x: _IDS(as_list(x))),
    "bad_words_ids": ("a list of lists of ids", _all(_IDS)),
    "sequence_bias": ("a list of [ids, bias]", _all(_pair(_IDS))),
    "exponential_decay_length_penalty": ("[start, factor]", _pair(_is_count)),
    "stop_strings": ("strings", lambda x: all(isinstance(s, str) and s for s in as_list(x))),
}


def require_settings(asked: SettingsLike) -> None:
    require(
        isinstance(asked, bool | Mapping),
        f"generation_config must be True, False or a mapping of fields, not {asked!r:.60}.",
    )
    for name in asked if isinstance(asked, Mapping) else ():
        require(
            name != END,
            f"generation_config cannot set {END}. Give those ids to loopjax.generate as "
            f"stop_tokens, or put them in the model's {GENERATION_FILE}.",
        )
        if name not in NEUTRAL:
            raise unknown("generation setting", name, NEUTRAL)


def rule_fields(model: LoopedTransformer, asked: SettingsLike) -> Fields:
    """The fields that have the same effect whether a request samples or not."""
    require_settings(asked)
    if asked is False:
        return {}
    given = dict(asked) if isinstance(asked, Mapping) else {}
    return settings_for(model, given | dict.fromkeys((*SAMPLING, "penalty_alpha")))


def settings_for(model: LoopedTransformer, asked: SettingsLike, samples: bool = False) -> Fields:
    """The fields that have an effect. `samples` says whether the call's other arguments do."""
    require_settings(asked)
    if asked is False:
        return {}
    given = dict(asked) if isinstance(asked, Mapping) else {}
    own = model.generation_config.fields if model.generation_config else {}
    own.pop("do_sample", None)  # Only the call chooses between greedy and sampled.
    fields = {name: x for name, x in (own | given).items() if name in NEUTRAL and is_set(name, x)}
    if given.get("max_length") is not None:
        fields["max_length"] = given["max_length"]

    if samples or "do_sample" in fields:
        fields.pop("penalty_alpha", None)  # It chooses contrastive search in place of greedy.
    else:
        for name in SAMPLING:
            require(
                fields.pop(name, None) is None or name not in given,
                f"{name} in generation_config has no effect on greedy decoding. Leave it out.",
            )
    for name, value in fields.items():
        _require_usable(model, name, value, is_given=name in given)
    return fields


def _require_usable(model: LoopedTransformer, name: str, value: Any, is_given: bool) -> None:
    form, holds = _FORMS.get(name, ("", None))
    vocabulary = model.config.vocab_size
    if holds is None:
        fault = "which loopjax does not implement"
    elif not holds(value):
        fault = f"which must be {form}"
    elif max(_written_ids(name, value), default=0) >= vocabulary:
        fault = f"but the model's ids end at {vocabulary - 1}"
    elif name == "stop_strings" and model.tokenizer is None:
        fault = "but the model has no tokenizer"
    else:
        return
    if is_given:
        raise UserError(f"The call asks for {name}={value!a:.60}, {fault}.")
    raise UserError(
        f"The model's {GENERATION_FILE} has {name}={value!a:.60}, {fault}. To decode without that "
        f"field, give generation_config={{'{name}': None}}. To decode without the file, give "
        "generation_config=False (--no-generation-config, or eval.generation_config=False)."
    )


def _written_ids(name: str, value: Any) -> list[int]:
    if name == "sequence_bias":
        return [index for ids, _ in value for index in ids]
    if name == "bad_words_ids":
        return [index for ids in value for index in ids]
    return as_list(value) if name.startswith("forced_") else []


def require_given_once(asked: SettingsLike, **arguments: Any) -> None:
    """A call's own argument overrules the field of that name, which would then do nothing."""
    arguments["max_length"] = arguments["max_new_tokens"]
    for name, value in asked.items() if isinstance(asked, Mapping) else ():
        require(
            value is None or arguments.get(name) is None,
            f"The setting {name} has no effect, as another option sets the same thing. Leave out "
            "one of them.",
        )


def usual_new_tokens(fields: Fields, prompt: int, context: int) -> int:
    """For a prompt of that length, in a call that gives no `max_new_tokens`."""
    if "max_new_tokens" in fields:
        wanted = fields["max_new_tokens"]
    elif "max_length" in fields:
        wanted = fields["max_length"] - prompt
        require(
            wanted > 0,
            f"A prompt of {prompt} tokens leaves no room within the max_length of "
            f"{fields['max_length']} in the model's {GENERATION_FILE}. Give max_new_tokens.",
        )
    else:
        wanted = USUAL_NEW_TOKENS
    return min(wanted, max(1, context - prompt))
