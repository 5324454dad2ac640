"""A request's options, checked once for however many prompts share them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loopjax.data.generation_config import Fields
from loopjax.errors import require
from loopjax.generation.contrast import checked_contrast
from loopjax.generation.depth import Depth
from loopjax.generation.hooks import require_own_start
from loopjax.generation.language_model import tokenizer_of
from loopjax.generation.prompting import stop_ids, stop_strings
from loopjax.generation.sampling import Sampling
from loopjax.generation.settings import SettingsLike, require_given_once, settings_for
from loopjax.generation.thinking import end_of_thinking, template_arguments
from loopjax.limits import require_counts
from loopjax.model.transformer import LoopedTransformer


class Options(NamedTuple):
    depth: Depth
    # Those of the generation_config.json that hold for the request.
    fields: Fields
    max_new_tokens: int | None
    sampling: Sampling
    seed: int
    stop_tokens: list[int]
    stops: list[str]
    think_end: str | int | None
    template_arguments: dict[str, Any]
    warm_start: bool
    contrast: float
    alternatives: int


def checked_options(
    model: LoopedTransformer,
    generation_config: SettingsLike,
    depth: Depth,
    max_new_tokens: int | None,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Sequence[int] | None = None,
    stop: str | Sequence[str] | None = None,
    enable_thinking: bool | None = None,
    think_end_token: str | int | None = None,
    chat_template_args: Mapping[str, Any] | None = None,
    warm_start: bool = False,
    contrast: float | None = None,
    alternatives: int = 0,
) -> Options:
    sampling = Sampling.checked(temperature, top_k, top_p)
    fields = settings_for(model, generation_config, samples=sampling.temperature > 0)
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    require_given_once(generation_config, max_new_tokens=max_new_tokens, **given)
    if sampling.temperature or "do_sample" in fields:
        require(temperature != 0, "do_sample has no effect at temperature 0. Leave out one.")
        sampling = Sampling.filled_in(fields, **given)
    require(
        seed is None or sampling.temperature,
        "seed has no effect on greedy decoding. Give a temperature above 0, or leave it out.",
    )
    seed = 0 if seed is None else seed
    require_counts(0, max_new_tokens=0 if max_new_tokens is None else max_new_tokens, seed=seed)
    require_counts(0, alternatives=alternatives)
    if think_end_token is not None:
        think_end_token = end_of_thinking(tokenizer_of(model), think_end_token)
    require(isinstance(warm_start, bool), f"warm_start must be True or False, not {warm_start!r}.")
    if warm_start:
        require_own_start(model, "warm_start")
        require(
            model.config.groups == 1,
            "warm_start needs a model with one loop (model.groups=1), since the last group's "
            "state cannot start the first group. Leave it out.",
        )
    return Options(
        depth=depth,
        fields=fields,
        max_new_tokens=max_new_tokens,
        sampling=sampling,
        seed=int(seed),
        stop_tokens=stop_ids(model, stop_tokens),
        stops=stop_strings(model, stop),
        think_end=think_end_token,
        template_arguments=template_arguments(enable_thinking, chat_template_args),
        warm_start=warm_start,
        contrast=checked_contrast(model.config, depth, contrast),
        alternatives=int(alternatives),
    )
