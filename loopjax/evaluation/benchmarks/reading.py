"""From a task's name and files to benchmarks that are ready to score."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from loopjax.data.scored import training_split_of
from loopjax.errors import require
from loopjax.evaluation.benchmarks.items import Benchmark, Item, Request
from loopjax.evaluation.benchmarks.olmes_requests import read_olmes_requests
from loopjax.evaluation.benchmarks.prompts import PROMPTS, math_subject, solved_example
from loopjax.evaluation.benchmarks.rows import read_task_rows

TASKS = (*PROMPTS, "olmes")
FORMATS = ("harness", "olmes")


def read_benchmark(
    task: str,
    path: str | Path,
    *,
    format: str = "harness",
    shots: int = 0,
    examples: str | Path | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> list[Benchmark]:
    """Reads a task's files. `math` gives the whole and then each subject; `olmes`, each file.

    Few-shot examples are the first `shots` rows of the file `examples`, or else are drawn for
    each item: from a folder's training split, or from the evaluated rows. `limit` keeps the first
    items of each subject or request file. Request files hold finished prompts, so `format`, `shots`
    and `examples` leave them be.
    """
    path = str(path)
    if task == "olmes":
        return read_olmes_requests(path, limit)
    require(
        shots or examples is None,
        f"Examples were given in {examples}, but no shots. Set shots (--shots) to the number of "
        "examples to show.",
    )

    rows = read_task_rows(task, path)
    pool = [PROMPTS[task](row, format) for row in rows]
    groups: defaultdict[str, list[Item]] = defaultdict(list)
    for row, item in zip(rows, pool, strict=True):
        groups[f"math/{math_subject(row)}" if task == "math" else task].append(item)
    if others := shots and (examples or training_split_of(task, path)):
        example_rows = read_task_rows(task, str(others), for_examples=True)
        pool = [PROMPTS[task](row, format) for row in example_rows]

    benchmarks = []
    for name in sorted(groups):
        items = groups[name][:limit]
        if shots:
            draws = seed if examples is None else None
            items = with_examples(items, pool, shots, format, draws, is_own_pool=not others)
        benchmarks.append(Benchmark(name, format, shots, tuple(items)))
    if task == "math":
        every_item = tuple(item for subject in benchmarks for item in subject.items)
        benchmarks.insert(0, Benchmark(task, format, shots, every_item))
    return benchmarks


def first_examples(item: Item, pool: Sequence[Item], shots: int) -> list[Item]:
    """The same examples for every item, in the file's order, as OLMES has them."""
    return list(islice((example for example in pool if example != item), shots))


def drawn_examples(
    item: Item, pool: Sequence[Item], shots: int, rng: random.Random, spare: int
) -> list[Item]:
    """Draws as the harness does, with a `spare` one in case the item itself comes up."""
    examples = first_examples(item, rng.sample(pool, min(shots + spare, len(pool))), shots)
    if len(examples) == shots:
        return examples
    others = [example for example in pool if example != item]
    return rng.sample(others, min(shots, len(others)))


def with_examples(
    items: Sequence[Item],
    pool: Sequence[Item],
    shots: int,
    format: str,
    seed: int | None,
    is_own_pool: bool,
) -> list[Item]:
    """Examples are drawn from `pool` for each item, or with no `seed` are its first ones."""
    rng = random.Random(seed)
    prompted = []
    for item in items:
        if seed is None:
            examples = first_examples(item, pool, shots)
        else:
            examples = drawn_examples(item, pool, shots, rng, spare=is_own_pool)
        require(
            len(examples) == shots,
            f"{shots} shots were asked for, but there are only {len(examples)} examples besides "
            "the question itself. Ask for fewer, or give a larger file of examples.",
        )
        preamble = "".join(solved_example(example, format) for example in examples)
        requests = tuple(Request(preamble + r.context, r.continuation) for r in item.requests)
        prompted.append(replace(item, requests=requests))
    return prompted
