"""From NAME=PATH to what is scored, and whether the tasks use the options that were given."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from loopjax.data.config import DataConfig
from loopjax.errors import require, unknown
from loopjax.evaluation.benchmarks import FORMATS, TASKS, Benchmark, read_benchmark
from loopjax.evaluation.exact_match import ANSWERS, GSM8K, Questions, read_answers, read_gsm8k
from loopjax.evaluation.perplexity import TextTask
from loopjax.limits import require_counts
from loopjax.tasks.puzzles import PUZZLES

TEXT, OLMES = "text", "olmes"
NAMES = (*TASKS, TEXT, ANSWERS, GSM8K, *PUZZLES)
# The tasks whose prompts loopjax words. OLMES's request files hold finished ones.
_WORDED = {*TASKS, GSM8K} - {OLMES}
_WRITTEN = frozenset((ANSWERS, GSM8K))
_USERS = {
    "format": _WORDED,
    "shots": _WORDED | {ANSWERS},
    "seed": _WORDED | {ANSWERS, *PUZZLES},
    "samples": _WRITTEN | {*PUZZLES},
    "noise": {*PUZZLES},
    **dict.fromkeys(("temperature", "top_k", "top_p", "contrast"), _WRITTEN),
    **dict.fromkeys(("max_new_tokens", "outputs"), _WRITTEN),
    **dict.fromkeys(("think_end_token", "generation_config"), _WRITTEN),
    **dict.fromkeys(("enable_thinking", "chat_template_args"), frozenset([ANSWERS])),
    **dict.fromkeys(("max_length", "schedule", "readout"), {*NAMES} - {*PUZZLES}),
}

NamedPaths = Mapping[str, str | os.PathLike] | Sequence[str] | str


class EvalTask(NamedTuple):
    """What one path holds. `suffix` tells apart the paths that were given under one name."""

    name: str
    suffix: str
    benchmarks: list[Benchmark]
    text: TextTask | None = None
    questions: Questions | None = None


def named_paths(given: NamedPaths) -> list[tuple[str, str]]:
    if isinstance(given, Mapping):
        given = [f"{name}={path}" for name, path in given.items()]
    pairs = []
    for entry in [given] if isinstance(given, str) else given:
        name, _, path = str(entry).partition("=")
        require(path, f"'{entry}' is not NAME=PATH. Write, for instance, piqa=valid.jsonl.")
        if name not in NAMES:
            raise unknown("task", name, NAMES)
        pairs.append((name, path))
    return list(dict.fromkeys(pairs))


def require_used(tasks: NamedPaths, options: Mapping[str, Any], section: str = "") -> None:
    """Refuses an option that is not None, and that none of the tasks reads."""
    names = list(dict.fromkeys(name for name, _ in named_paths(tasks)))
    require(names, "No task was given. Name one as NAME=PATH, such as piqa=valid.jsonl.")
    for option, value in options.items():
        require(
            value is None or not _USERS[option].isdisjoint(names),
            f"{section}{option} has no effect on the task{'s' * (len(names) > 1)} "
            f"{', '.join(names)}. Leave it out.",
        )


def read_tasks(
    tasks: NamedPaths,
    format: str | None = None,
    shots: int | None = None,
    examples: NamedPaths = (),
    limit: int | None = None,
    seed: int | None = None,
    data: DataConfig | None = None,
    draws_answers: bool = False,
) -> list[EvalTask]:
    """`data` is that of the run whose own tasks these are. A seed may be for `draws_answers`."""
    paths, data = named_paths(tasks), data or DataConfig()
    names = [name for name, _ in paths]
    pools = _example_paths(examples, names)
    require(
        seed is None or draws_answers or (shots and _USERS["shots"] & set(names) - set(pools)),
        "seed has no effect: it is used only to draw samples, or to draw few-shot examples when "
        "no file of examples is given. Leave it out.",
    )
    format = FORMATS[0] if format is None else format
    shots, seed = (0 if count is None else count for count in (shots, seed))
    require_counts(0, shots=shots, seed=seed)
    require_counts(1, limit=1 if limit is None else limit)
    if format not in FORMATS:
        raise unknown("prompt format", format, FORMATS)
    read = []
    for name, path in paths:
        require(
            name not in PUZZLES,
            f"Score the task '{name}' in a call of its own, without text or benchmarks. To score "
            "it during training, name its file in data.valid.",
        )
        task = EvalTask(name, f"/{path}" if names.count(name) > 1 else "", [])
        asked: dict[str, Any] = {"shots": shots, "examples": pools.get(name)}
        asked |= {"limit": limit, "seed": seed}
        if name == TEXT:
            task = task._replace(text=TextTask(path, limit, data))
        elif name == ANSWERS:
            task = task._replace(questions=read_answers(path, data, **asked))
        elif name == GSM8K:
            task = task._replace(questions=read_gsm8k(path, format=format, **asked))
        else:
            task = task._replace(benchmarks=read_benchmark(name, path, format=format, **asked))
        read.append(task)
    return read


def _example_paths(examples: NamedPaths, names: Sequence[str]) -> dict[str, str]:
    pools: dict[str, str] = {}
    for name, path in named_paths(examples):
        require(
            name in names and name in _USERS["shots"],
            f"The examples for '{name}' would not be used. Name a task that is being scored, "
            "other than text or olmes.",
        )
        require(name not in pools, f"The examples for '{name}' are given twice. Keep one path.")
        pools[name] = path
    return pools


def scored_digests(tasks: Sequence[str], data: DataConfig, shots: int = 0) -> dict[str, str]:
    """A SHA-256 for each NAME=PATH, under `NAME/POSITION`, counted from 0.

    With `shots`, it also covers the examples, which may come from a folder's training split.
    """
    digests = {}
    for position, entry in enumerate(tasks):
        # A limit leaves a text on its disk until it is asked for, where a benchmark must be whole.
        limit = 1 if entry.startswith("text=") else None
        [task] = read_tasks([entry], shots=shots, limit=limit, data=data)
        digest = hashlib.sha256()
        for part in _content(task):
            digest.update(part)
        digests[f"{task.name}/{position}"] = digest.hexdigest()
    return digests


def _content(task: EvalTask) -> Iterator[bytes]:
    if task.text:
        for text, ends_document in task.text.pieces():
            yield text.encode() + b"\xff" * ends_document  # a byte that UTF-8 never has
    if questions := task.questions:
        for item, shots in zip(questions.items, questions.shots, strict=True):
            yield _as_json([(example.is_chat, example.messages) for example in (*shots, item)])
            yield _as_json(dict(item.variables)) if item.variables else b""
    for benchmark in task.benchmarks:
        for each in benchmark.items:
            requests = [(r.context, r.continuation) for r in each.requests + each.unconditional]
            yield _as_json([requests, each.gold])


def _as_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()
