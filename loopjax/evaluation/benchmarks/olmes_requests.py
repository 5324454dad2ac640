"""Reads the request files that OLMES saves, whose prompts are already written out."""

from collections import Counter, defaultdict
from itertools import takewhile
from pathlib import Path

from loopjax.data.scored import task_sources
from loopjax.data.sources import Source
from loopjax.errors import require
from loopjax.evaluation.benchmarks.items import Benchmark, Item, Request
from loopjax.evaluation.benchmarks.rows import BenchmarkRow, read_rows

# OLMES files an item's unconditional requests under its `doc_id` plus this.
UNCONDITIONAL_OFFSET = 1_000_000


def read_olmes_requests(path: str, limit: int | None) -> list[Benchmark]:
    """A benchmark for each file, named `olmes/TASK`; files of one task add their own paths."""
    sources = task_sources("olmes", path)
    files = [source.path for source in sources]
    contents = [_read_file(source) for source in sources]
    uses = Counter(task for task, _ in contents)
    benchmarks = []
    for file, (task, items) in zip(files, contents, strict=True):
        if uses[task] > 1:
            root = next(p for p in file.parents if all(p in other.parents for other in files))
            variant = file.parent if file.name.startswith("requests.") else file
            task = f"{task}/{variant.relative_to(root).as_posix().removeprefix(f'{task}/')}"
        shots = _shots(file, items)
        benchmarks.append(Benchmark(f"olmes/{task}", "olmes", shots, tuple(items[:limit])))
    return benchmarks


def _read_file(file: Source) -> tuple[str, list[Item]]:
    documents: defaultdict[int, list[BenchmarkRow]] = defaultdict(list)
    for row in read_rows(file):
        documents[row.whole_number("doc_id")].append(row)
    questions = [number for number in sorted(documents) if number < UNCONDITIONAL_OFFSET]
    require(questions, f"{file} holds no requests.")
    task = documents[questions[0]][0].text("task_name")
    items = [
        _item(task, documents[number], documents.get(number + UNCONDITIONAL_OFFSET, []))
        for number in questions
    ]
    if len(questions) < len(documents):
        for number, item in zip(questions, items, strict=True):
            if len(item.unconditional) != len(item.requests):
                raise documents[number][0].error(
                    f"the item has {len(item.requests)} choices but {len(item.unconditional)} "
                    "unconditional requests. Is the file cut short?"
                )
    return task, items


def _item(task: str, rows: list[BenchmarkRow], unconditional: list[BenchmarkRow]) -> Item:
    requests = _requests(task, rows)
    choices = rows[0].get("doc.choices")
    if isinstance(choices, list) and len(choices) > len(requests):
        raise rows[-1].error(
            f"the item has {len(choices)} choices but {len(requests)} requests. "
            "Is the file cut short?"
        )
    # With one request, `label` is the answer's text and not a position.
    gold = rows[0].gold("label", range(len(requests))) if len(requests) > 1 else 0
    is_last_word = task.startswith("lambada") and len(requests) == 1
    return Item(requests, gold, _requests(task, unconditional), is_last_word)


def _requests(task: str, rows: list[BenchmarkRow]) -> tuple[Request, ...]:
    requests = []
    for position, row in enumerate(sorted(rows, key=lambda row: row.whole_number("idx"))):
        if row.text("task_name") != task:
            raise row.error(f"the task changes from '{task}'. Keep one task in each file.")
        if row.get("request_type") == "generate_until":
            raise row.error(
                "the request is for generation and has no continuation to score. "
                "Use the task's rc, mc or bpb requests."
            )
        if row.whole_number("idx") != position:
            raise row.error(
                f"'idx' is {row.get('idx')} where choice {position} of this item is due. "
                "A request is missing or repeated."
            )
        context = row.text("request.context", may_be_blank=True)
        requests.append(Request(context, row.text("request.continuation")))
    return tuple(requests)


def _shots(file: Path, items: list[Item]) -> int:
    config_path = file.with_name("config.json")
    if config_path.is_file():
        for config in read_rows(Source("json", str(config_path))):
            if config.get("task_config.num_shots") is not None:
                return config.whole_number("task_config.num_shots")
    # Fixed examples open every context alike, and each ends in a blank line.
    paragraphs = [item.requests[0].context.split("\n\n")[:-1] for item in items]
    shared = takewhile(lambda texts: len(set(texts)) == 1, zip(*paragraphs, strict=False))
    return sum(not texts[0].startswith("Solution:") for texts in shared)
