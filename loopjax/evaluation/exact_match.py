"""Has a model write answers at each depth, and counts those that equal the reference."""

import json
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopjax.data.config import DataConfig
from loopjax.data.examples import Example, report_left_out
from loopjax.data.generation_config import end_tokens
from loopjax.data.messages import calls_of
from loopjax.data.scored import scored_examples, text_format
from loopjax.data.sources import training_split_beside
from loopjax.data.splits import Use
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.tokenizer_files import as_list
from loopjax.data.turns import example_prompt, has_template
from loopjax.errors import require
from loopjax.evaluation.benchmarks import read_benchmark
from loopjax.evaluation.benchmarks.metrics import Estimate, mean, ratio
from loopjax.evaluation.numbers import GSM8K_NEW_TOKENS, GSM8K_STOPS, harness_matches
from loopjax.evaluation.replies import Answer, ReplyReader
from loopjax.evaluation.samples import Measured, Samples, item_scores, require_samples
from loopjax.evaluation.scoring import Scorer
from loopjax.generation.contrast import checked_contrast
from loopjax.generation.depth import Depth
from loopjax.generation.generate import NotFinite, generate
from loopjax.generation.prompting import prompt_ids
from loopjax.generation.result import Generated
from loopjax.generation.sampling import Sampling
from loopjax.generation.settings import LENGTHS, SettingsLike, require_given_once, settings_for
from loopjax.generation.thinking import (
    end_of_thinking,
    require_read,
    template_arguments,
    templates_of,
)
from loopjax.limits import require_counts
from loopjax.model.token_flops import exit_flops, forward_flops
from loopjax.model.transformer import LoopedTransformer
from loopjax.storage.formats import Format
from loopjax.storage.paths import write_whole

log = logging.getLogger("loopjax")

ANSWERS, GSM8K = "answers", "gsm8k_answers"
OUTPUTS = Format("loopjax.outputs", 1, "a file of outputs")
BETWEEN_SHOTS = "\n\n"


class Questions(NamedTuple):
    """Each item is a chat that ends with its reference answer, and comes after its `shots`."""

    items: list[Example]
    shots: list[list[Example]]
    shot_count: int
    is_gsm8k: bool = False
    is_harness_gsm8k: bool = False
    # How many rows are no item, as their answer is not text alone.
    unscored: int = 0

    @property
    def references(self) -> list[str]:
        return [item.messages[-1]["content"] for item in self.items]


class Writing(NamedTuple):
    """The options for written answers, as `evaluate` takes them."""

    max_new_tokens: int | None = None
    enable_thinking: bool | None = None
    think_end_token: str | int | None = None
    chat_template_args: Mapping[str, Any] | None = None
    generation_config: SettingsLike = True
    contrast: float | None = None
    # Without samples, each answer is written once, greedily.
    samples: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return template_arguments(self.enable_thinking, self.chat_template_args)

    @property
    def fields(self) -> Mapping[str, Any]:
        return self.generation_config if isinstance(self.generation_config, Mapping) else {}

    @property
    def sampling(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}

    def check(self) -> None:
        """As far as that needs no model."""
        require_counts(1, max_new_tokens=1 if self.max_new_tokens is None else self.max_new_tokens)
        if self.samples is None:
            for name, value in self.sampling.items():
                require(value is None, f"{name} is for sampled answers. Give samples (--samples).")
            return
        require_samples(self.samples)
        require(
            self.temperature != 0,
            "At temperature 0, all the samples would be the same. Raise it, or leave out samples.",
        )
        Sampling.checked(**self.sampling)

    def choosing(self, model: LoopedTransformer) -> dict[str, Any]:
        """The arguments by which `generate` chooses tokens. The model's settings fill them in."""
        asked: dict[str, Any] = {} if self.contrast is None else {"contrast": self.contrast}
        if self.samples is None:
            return asked
        require_given_once(self.fields, max_new_tokens=None, **self.sampling)
        fields = settings_for(model, self.generation_config, samples=True)
        used = Sampling.filled_in(fields, **self.sampling)
        asked |= {"temperature": used.temperature, "seed": self.seed or 0}
        asked |= {"top_k": used.top_k} if used.top_k else {}
        return asked | ({"top_p": used.top_p} if used.top_p < 1 else {})

    @property
    def given(self) -> dict[str, Any]:
        defaults = self._field_defaults
        return {name: x for name, x in self._asdict().items() if x is not defaults[name]}


class Prompts(NamedTuple):
    """Ids that leave `room` tokens for an answer, which also ends at any of `stops`."""

    ids: list[list[int]]
    are_cut: list[bool]
    room: int
    stops: list[str]


def read_gsm8k(path: str, **prompting: Any) -> Questions:
    """The examples are already part of each item's prompt."""
    [benchmark] = read_benchmark("gsm8k", path, **prompting)
    items = []
    for [request] in (item.requests for item in benchmark.items):
        messages = [{"content": request.context}, {"content": request.continuation}]
        items.append(Example(messages, False, path))
    return Questions(
        items, [[] for _ in items], benchmark.shots, True, benchmark.format == "harness"
    )


def read_answers(
    path: str, data: DataConfig, *, shots: int, examples: str | None, limit: int | None, seed: int
) -> Questions:
    require(
        shots or not examples,
        f"Examples were given in {examples}, but no shots. Set shots (--shots) to the number of "
        "examples to show.",
    )
    rows = _read(path, data, "scoring")
    items = pool = list(filter(_is_comparable, rows))
    require(
        items,
        f"Every row of {path} ends in a tool call or in reasoning alone, so there is no "
        "text to compare the model's answers with. Score a file whose answers are text.",
    )
    if shots and (others := examples or training_split_beside(path, text_format(data))):
        pool = list(filter(_is_comparable, _read(others, data, "examples")))
    draws = random.Random(seed)

    def solved(item: Example) -> list[Example]:
        """The first of a file of examples, or else others that are drawn."""
        spare = min(len(pool), 2 * shots + 1)
        some = pool[:spare] if examples else draws.sample(pool, spare)
        others = [each for each in some if each.messages[:-1] != item.messages[:-1]][:shots]
        require(len(others) == shots, f"There are too few examples for {shots} shots.")
        return others

    if limit and limit < len(items):
        items = items[:limit]
        rows = rows[: rows.index(items[-1]) + 1]
    if unscored := len(rows) - len(items):
        log.info(f"Leaving out {unscored:,} row(s) of {path} whose last answer is not text alone.")
    return Questions(items, list(map(solved, items)), shots, unscored=unscored)


def _read(path: str, data: DataConfig, use: Use) -> list[Example]:
    left_out: set[str] = set()
    examples = list(scored_examples(path, data, left_out, use))
    report_left_out(left_out)
    return examples


def _is_comparable(example: Example) -> bool:
    answer = example.messages[-1]
    return bool(answer.get("content", "").strip()) and not calls_of(answer)


def _prompts(
    scorer: Scorer, questions: Questions, arguments: Mapping[str, Any]
) -> tuple[list[list[int]], list[str]]:
    """Their ids, and the texts that end an output."""
    tokenizer, items = scorer.tokenizer, questions.items
    if questions.is_gsm8k:
        ids = [prompt_ids(scorer.model, item.messages[0]["content"]) for item in items]
        return ids, [*GSM8K_STOPS, *filter(None, [tokenizer.config.names.get("eos_token")])]
    require_read(tokenizer, arguments)
    for name, value in arguments.items():
        require(
            any(item.variables.get(name, value) == value for item in items),
            f"{name} has no effect, as every row gives the template its own value. Leave it out.",
        )
    prompts, stops = [], []
    for item, shots in zip(items, questions.shots, strict=True):
        if has_template(tokenizer, item):
            opening = [message for message in item.messages[:1] if message["role"] == "system"]
            solved = [m for shot in shots for m in shot.messages if m["role"] != "system"]
            chat = item._replace(messages=[*opening, *solved, *item.messages[len(opening) :]])
            prompts.append(example_prompt(tokenizer, chat, **arguments).tolist())
        else:
            texts = ["".join(message["content"] for message in shot.messages) for shot in shots]
            text = BETWEEN_SHOTS.join([*texts, item.messages[0]["content"]])
            prompts.append(prompt_ids(scorer.model, text))
            stops = [BETWEEN_SHOTS] if shots else []
    is_inside = any(BETWEEN_SHOTS in text.strip() for text in questions.references)
    return prompts, [] if is_inside else stops


def _reader(tokenizer: Tokenizer, writing: Writing) -> ReplyReader:
    end = end_of_thinking(tokenizer, writing.think_end_token)
    return ReplyReader(tokenizer, end, must_think=bool(writing.arguments.get("enable_thinking")))


def _room(scorer: Scorer, questions: Questions, writing: Writing, longest_prompt: int) -> int:
    """For the longest reference, spelt with other tokens, and for any thinking before it."""
    tokenizer = scorer.tokenizer
    if questions.is_gsm8k:
        room, template = GSM8K_NEW_TOKENS, ""
    else:
        longest = max(map(len, tokenizer.encode_prompts(questions.references, start=False)))
        room, template = 8 + 5 * longest // 4, templates_of(tokenizer)
    if _reader(tokenizer, writing).is_in(template):
        room = max(room, scorer.length - longest_prompt)
    return min(room, max(1, scorer.length // 2))


def fitted_prompts(scorer: Scorer, questions: Questions, writing: Writing) -> Prompts:
    """Also refuses any part of `writing` that this model cannot follow."""
    end_of_thinking(scorer.tokenizer, writing.think_end_token)
    fields = settings_for(scorer.model, writing.generation_config, writing.samples is not None)
    require(
        writing.samples or "do_sample" not in fields,
        "Answers are written greedily. Leave out do_sample, or give samples (--samples).",
    )
    for loops in scorer.depths if writing.contrast is not None else ():
        depth = Depth(loops, readout=scorer.exit.readout if scorer.exit else None)
        checked_contrast(scorer.model.config, depth, writing.contrast)
    prompts, stops = _prompts(scorer, questions, writing.arguments)
    stops += as_list(fields.get("stop_strings"))
    require(
        writing.fields.get("max_length") is None,
        "The setting max_length does not limit the length of generated answers here. "
        "Give max_new_tokens (--max-new-tokens) in its place.",
    )
    require_given_once(writing.fields, max_new_tokens=writing.max_new_tokens)
    new = writing.fields.get("max_new_tokens")
    require_counts(1, max_new_tokens=1 if new is None else new)
    new = new or writing.max_new_tokens or _room(scorer, questions, writing, max(map(len, prompts)))
    require(
        (kept := scorer.length - new) > 0,
        f"{new} new tokens leave no room for a prompt in a context of {scorer.length} "
        "tokens. Lower max_new_tokens (--max-new-tokens).",
    )
    are_cut = [len(prompt) > kept for prompt in prompts]
    return Prompts([prompt[-kept:] for prompt in prompts], are_cut, new, stops)


def measure_answers(
    scorer: Scorer, questions: Questions, writing: Writing
) -> Iterator[tuple[int, Measured, list[dict[str, Any]]]]:
    """Each of the scorer's depths, with its metrics and a row for each output."""
    prompts = fitted_prompts(scorer, questions, writing)
    model, tokenizer, references = scorer.model, scorer.tokenizer, questions.references
    reader, ends = _reader(tokenizer, writing), end_tokens(model.generation_config, tokenizer)
    wanted = [
        Decimal(text) if item.is_number else reader.reference(text, questions.is_gsm8k)
        for item, text in zip(questions.items, references, strict=True)
    ]
    commonest = max(Counter(x for x in wanted if x is not None).values(), default=0)
    names_end = writing.think_end_token is not None
    settings, options = writing.generation_config, writing.choosing(model)
    if isinstance(settings, Mapping):  # Its length is in `prompts.room`.
        settings = {name: x for name, x in settings.items() if name not in (*LENGTHS, *options)}
    options |= {"generation_config": settings, "return_depths": True}
    count = writing.samples or 1
    copies = [ids for ids in prompts.ids for _ in range(count)]
    options["stop"] = None if names_end else prompts.stops  # Thinking may hold a stop string.

    for loops in scorer.depths:
        log.info(f"Writing {len(copies):,} answers at {loops} loop(s).")
        try:
            written = generate(model, copies, prompts.room, **options | scorer.decoding(loops))
        except NotFinite:
            if not scorer.lenient:
                raise
            yield loops, Measured({"exact_match": Estimate(np.nan)}), []
            continue
        rows, published = list[dict[str, Any]](), defaultdict[str, list[bool]](list)
        answers = []
        for place, new in enumerate(each.output for each in written):
            index, sample = divmod(place, count)
            ids, reference = prompts.ids[index], references[index]
            ended = len(new) < prompts.room or new[-1] in ends
            reply = reader.reply(ids, new, prompts.stops, ended)
            answers.append(reader.answer(reply, wanted[index]))
            matches = {}
            if questions.is_harness_gsm8k:  # It sets thinking aside only if it is told the end.
                matches = harness_matches(reply.text if names_end else reply.whole, reference)
            for name, is_match in matches.items():
                published[name].append(is_match)
            rows.append(
                {
                    "loops": loops,
                    **({"sample": sample} if writing.samples else {}),
                    "right": reader.is_right(reply, wanted[index]),
                    **matches,
                    "output": reply.whole,
                    "reference": reference,
                    "prompt": tokenizer.decode_verbatim(ids, special=True),
                    "cut_prompt": prompts.are_cut[index],
                    "cut_answer": reply.ran_out,
                }
            )
        right = [row["right"] for row in rows]
        # Errors are over items, since the samples of one are not independent.
        metrics = {
            name: mean(np.reshape(matched, (-1, count)).mean(1).tolist())
            for name, matched in {"exact_match": right, **published}.items()
        }
        metrics["commonest_answer"] = Estimate(commonest / len(wanted))
        if questions.unscored:
            metrics["unscored_items"] = Estimate(questions.unscored)
        if scorer.exit:
            spent = np.array([(sum(each.depths), len(each.depths)) for each in written], float)
            metrics["mean_depth"] = ratio(*spent.reshape(-1, count, 2).sum(1).T)
        flops = None
        if writing.samples:
            metrics |= _of_samples(answers, right, count)
            depth = metrics["mean_depth"].value if scorer.exit else loops
            flops = _mean_flops(scorer, copies, written, depth, bool(writing.contrast))
        yield loops, Measured(metrics, flops), rows


def _of_samples(answers: list[Answer], right: list[bool], count: int) -> dict[str, Estimate]:
    items = (slice(start, start + count) for start in range(0, len(right), count))
    scores = [item_scores(Samples(answers[own]), np.array(right[own])) for own in items]
    return {name: mean([own[name] for own in scores]) for name in scores[0]}


def _mean_flops(
    scorer: Scorer,
    prompts: Sequence[Sequence[int]],
    written: Sequence[Generated],
    depth: float,
    contrasts: bool,
) -> float:
    """Of one sample, which reads its prompt for itself. The head runs only to choose a token."""
    config, new = scorer.model.config, np.array([len(each.output) for each in written])
    lengths = np.array(list(map(len, prompts))) + new - 1
    # A token's cost is linear in the length of its text, so the mean over tokens stands for all.
    length = round((lengths**2).sum() / lengths.sum())
    token = exit_flops(config, length, depth, scorer.exit.readout if scorer.exit else None)
    if contrasts:
        token += forward_flops(config.changed(prelude=0, value_tables=False), length, 0)
    heads = 2 * config.width * config.classes * (1 + contrasts)
    return float(lengths.mean() * (token - heads) + new.mean() * heads)


def require_free(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            is_ours = f'"{OUTPUTS.name}"'.encode() in file.readline(2**24)
        require(
            is_ours,
            f"{path} is an existing file that loopjax did not write, and its content would be "
            "lost. Name another file.",
        )


def write_outputs(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    require_free(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(row | OUTPUTS.marked(), ensure_ascii=False) + "\n" for row in rows)
    write_whole(path, "".join(lines))
