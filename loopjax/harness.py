"""Any loopjax model in lm-evaluation-harness, which the extra `harness` installs.

python -m loopjax.harness --model loopjax --model_args pretrained=run,loops=4 --tasks sciq
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import lm_eval.models  # noqa: F401 (lists its own models only while the registry is empty)
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import Collator, normalize_gen_kwargs, postprocess_generated_text

from loopjax.data.chat import choose_template
from loopjax.data.generation_config import NEUTRAL, end_tokens
from loopjax.data.tokenizer_files import as_list
from loopjax.errors import UserError, require
from loopjax.evaluation.benchmarks import Request
from loopjax.evaluation.evaluate import loaded
from loopjax.evaluation.scoring import Scorer
from loopjax.evaluation.windows import document_windows
from loopjax.generation.generate import generate
from loopjax.generation.prompting import prompt_ids
from loopjax.generation.settings import SAMPLING, SettingsLike, require_settings, settings_for
from loopjax.generation.thinking import end_of_thinking, require_read, template_arguments
from loopjax.generation.transcript import Transcript
from loopjax.limits import require_counts
from loopjax.model.network import Network
from loopjax.parallel.batch_size import decoding_rows, free_bytes
from loopjax.parallel.placement import mesh_with_shape

__all__ = ["LoopjaxLM"]

USUAL_NEW_TOKENS = 256


@register_model("loopjax")
class LoopjaxLM(LM):
    """`pretrained` is a model, or anything that `loopjax.load` reads. It runs at one depth.

    `dtype` and `param_dtype` are as for `loopjax.load`. With a `batch_size` of None or "auto", the
    batch follows the devices' memory, up to `max_batch_size`. The harness also passes `device`,
    which has no effect: JAX chooses the devices.

    `enable_thinking`, `think_end_token` and `chat_template_args` are as for the harness's `HFLM`,
    and `generation_config` is as for `loopjax.generate`.
    """

    def __init__(
        self,
        pretrained: Network | str | os.PathLike,
        loops: int | None = None,
        max_length: int | None = None,
        seed: int = 0,
        *,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        dtype: Any = None,
        param_dtype: Any = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        generation_config: SettingsLike = True,
    ) -> None:
        super().__init__()
        require_counts(1, loops=1 if loops is None else loops)
        self._arguments = template_arguments(enable_thinking, chat_template_args)
        self._thinks, self._uses_template = enable_thinking is True, False
        require(
            not self._thinks or think_end_token is not None,
            "With enable_thinking=True, the thinking would be scored as the answer. Say where it "
            "ends, as in think_end_token=</think>.",
        )
        # A task's own settings go on top, so "none" is spelt out field by field.
        require_settings(generation_config)
        if isinstance(generation_config, bool):
            generation_config = {} if generation_config else dict.fromkeys(NEUTRAL)
        self._settings = dict(generation_config)
        require(
            not self._settings.get("do_sample"),
            "A task chooses whether to sample. Give do_sample in --gen_kwargs.",
        )
        mesh = None if isinstance(pretrained, Network) else mesh_with_shape(None)
        model = loaded(pretrained, mesh, None, dtype, param_dtype)
        self._seed, self._rows = seed, _count("batch_size", batch_size)
        self._template: str | None = None
        self._cut_prompts = self._cut_answers = 0
        self._scorer = scorer = Scorer(model, loops, max_length, batch_size=self._rows)
        require_read(scorer.tokenizer, self._arguments)
        self._think_end = end_of_thinking(scorer.tokenizer, think_end_token)
        if self._rows is None and (most := _count("max_batch_size", max_batch_size)):
            scorer.batch_size = min(most, scorer.default_rows(scorer.length))
            room = free_bytes(model, scorer.mesh), scorer.length, scorer.depths
            self._rows = min(most, decoding_rows(scorer.model.config, scorer.mesh, *room))

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds these to its results' `config`. Cuts are of all requests so far."""
        cuts = {"cut_prompts": self._cut_prompts, "cut_answers": self._cut_answers}
        return {"loops": self._scorer.depths[0], **self._scorer.settings, **cuts}

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of requests, which holds rendered chats."""
        tokenizer = self._scorer.tokenizer
        chat = ascii(
            (tokenizer.config.templates, tokenizer.config.names, self._template, self._arguments)
        )
        return hashlib.sha256(f"{tokenizer.fingerprint}{chat}".encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The harness passes on its `apply_chat_template` here, which may name a template."""
        if not chat_template:
            return None
        self._uses_template = True
        self._template = chat_template if isinstance(chat_template, str) else None
        return choose_template(self._scorer.tokenizer.config.templates, self._template)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        self._uses_template = True

        def render(messages: list[dict[str, str]]) -> str:
            return self._scorer.tokenizer.render_chat(
                messages,
                template=self._template,
                continue_last=not add_generation_prompt,
                **self._arguments,
            )

        try:
            return render(chat_history)
        except UserError:
            if [message["role"] for message in chat_history[:2]] != ["system", "user"]:
                raise
        # A template that refuses a system message must not cost a task its instructions.
        system, user, *later = chat_history
        return render([user | {"content": f"{system['content']}\n\n{user['content']}"}, *later])

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        self._require_template()
        require(
            not self._thinks,
            "With enable_thinking=True, a choice would be scored as the start of the thinking. "
            "Run tasks that score choices without it.",
        )
        scores = self._scorer.requests([Request(*r.args) for r in requests], "loglikelihood")
        self._cut_prompts += sum(scores.are_cut)
        return list(
            zip(scores.log_probability[0].tolist(), scores.is_greedy[0].tolist(), strict=True)
        )

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        scorer, documents = self._scorer, [request.args[0] for request in requests]
        windows = document_windows(scorer.tokenizer, documents, scorer.length, as_prompts=True)
        return scorer.sums(windows, "loglikelihood_rolling").log_probability[0].tolist()

    def generate_until(self, requests: list[Instance]) -> list[str]:
        self._require_template()
        alike = Collator([r.args for r in requests], lambda args: 0, group_by="gen_kwargs")
        texts = []
        for group in alike.get_batched(n=0):
            texts += self._generate([context for context, _ in group], group[0][1])
        return alike.get_original(texts)

    def _generate(self, contexts: Sequence[str], asked: dict[str, Any]) -> list[str]:
        scorer = self._scorer
        options = dict(normalize_gen_kwargs(asked, min(USUAL_NEW_TOKENS, scorer.length // 2)))
        stops, count = list(filter(None, options.pop("until"))), options.pop("max_gen_toks")
        samples = options.pop("do_sample") and options.get("temperature") != 0
        # A greedy task may still carry a top_p.
        options = {name: x for name, x in options.items() if samples or name not in SAMPLING}
        settings = self._settings | options | {"do_sample": samples}
        # The harness's own models stop at the tokenizer's end token, whatever the config's are.
        stops += filter(None, [scorer.tokenizer.config.names.get("eos_token")])
        own_stops = as_list(settings_for(scorer.model, settings).get("stop_strings"))
        require(
            count < scorer.length,
            f"The task asks for {count} new tokens, which leaves no room for a prompt in "
            f"{scorer.length}. Lower it with --gen_kwargs max_gen_toks=N.",
        )
        wholes, kept = [prompt_ids(scorer.model, text) for text in contexts], scorer.length - count
        prompts = [whole[-kept:] for whole in wholes]
        self._cut_prompts += sum(len(whole) > kept for whole in wholes)

        outputs = generate(
            scorer.model,
            prompts,
            count,
            loops=scorer.depths[0],
            batch_size=self._rows,
            seed=self._seed if samples else None,
            stop=stops if self._think_end is None else None,  # Thinking may hold a stop string.
            generation_config=settings,
        )
        return [self._answer(new, [*stops, *own_stops], count) for new in outputs]

    def _answer(self, new: list[int], stops: list[str], room: int) -> str:
        model, tokenizer = self._scorer.model, self._scorer.tokenizer
        read = Transcript(tokenizer, [], stops, think_end=self._think_end)
        read.follow(new)
        has_ended = len(new) < room or new[-1] in end_tokens(model.generation_config, tokenizer)
        self._cut_answers += not (has_ended or read.has_stop)
        if self._think_end is not None:
            return read.text.lstrip()
        return postprocess_generated_text(tokenizer.decode_verbatim(new), stops, None)

    def _require_template(self) -> None:
        if self._arguments and not self._uses_template:
            raise UserError(
                f"{next(iter(self._arguments))} is for the chat template, which is not being "
                "applied. Add --apply_chat_template, or leave it out."
            )


def _count(name: str, given: Any) -> int | None:
    """The harness's command line gives text, in which `auto` may have a suffix such as `:4`."""
    if given is None or str(given).startswith("auto"):
        return None
    count = int(given) if str(given).isdecimal() else given
    require_counts(1, **{name: count})
    return count


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
