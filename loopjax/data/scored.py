"""The files that are scored, how a run's `data.` keys apply to them, and the text in them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from loopjax.data.config import DataConfig
from loopjax.data.examples import ASSISTANT, Example, read_examples
from loopjax.data.folders import CARD, SAVED_RECORDS
from loopjax.data.formats import DEFAULT_FIELD, HAVE_FIELDS, format_of, format_suffix
from loopjax.data.hub import HUB
from loopjax.data.records import read_records
from loopjax.data.sources import (
    Finder,
    Source,
    find_sources,
    is_system_file,
    without_split,
)
from loopjax.data.splits import Use, is_glob
from loopjax.errors import listing, require
from loopjax.storage.paths import as_path, matching

# The fields in which the benchmarks' rows, and OLMES's requests, say what is asked.
_ASKING = {
    *("question", "question_stem", "stem", "query", "goal", "problem", "premise"),
    *("ctx", "ctx_a", "context", "sentence", "article", "text"),
}

_NESTED = ("jsonl", "json", "parquet", "arrow")
_SHARD_NUMBER = re.compile(r"\d+(-of-\d+(-[0-9a-f]+)?)?")


class Scored(NamedTuple):
    """Whole files count, whatever `eval.limit` reads of them."""

    # Each field that holds text, with the files that have it there.
    texts: Sequence[tuple[str, list[Source]]] = ()
    examples: Sequence[Example] = ()
    questions: Sequence[str] = ()

    def as_text(self) -> list[str]:
        """The questions, and each example's last prompt, alone and with its answer."""
        texts = list(self.questions)
        for example in self.examples:
            last = max(n for n, each in enumerate(example.messages) if each["role"] == ASSISTANT)
            prompt, answer = (str(x.get("content", "")) for x in example.messages[last - 1 :][:2])
            texts += [prompt, *(prompt + gap + answer for gap in ("", " ", "\n"))]
        return texts


NOTHING_SCORED = Scored()


def read_scored(tasks: Sequence[str], data: DataConfig) -> Scored:
    """Each is NAME=PATH. It is for whoever scores them to refuse one that is malformed."""
    texts, examples, questions = dict[str, list[Source]](), list[Example](), list[str]()
    for name, _, path in (task.partition("=") for task in dict.fromkeys(tasks)):
        if name == "text":
            for source, field in scored_texts(path, data):
                texts.setdefault(field, []).append(source)
        elif name == "answers":
            examples += scored_examples(path, data, set())
        else:
            for source in task_sources(name, path):
                for _, row in read_records(source):
                    own = row.get("doc") or row.get("request") if name == "olmes" else row
                    questions += _questions(own or {})
    return Scored(list(texts.items()), examples, list(dict.fromkeys(questions)))


def scored_texts(path: str, data: DataConfig) -> list[tuple[Source, str]]:
    """Each file, with the field that holds its text."""
    return [(source, _text_field(source, data)) for source in _sources(path, data, "scoring")]


def scored_examples(
    path: str, data: DataConfig, left_out: set[str], use: Use = "scoring"
) -> Iterator[Example]:
    for source in _sources(path, data, use):
        yield from read_examples([source], _answer_fields(source, data), left_out)


def text_format(data: DataConfig) -> str:
    """What is scored is text, even if the run trains on token ids."""
    return "" if data.format == "bin" else data.format


def _sources(path: str, data: DataConfig, use: Use) -> list[Source]:
    """`data.format` overrules only a suffix that it overrules in the run's own data too."""
    sources = Finder(use, text_format(data)).find_all(path)
    overruled = [
        x for x in sources if x.kind == data.format and format_of(x.path) not in (None, x.kind)
    ]
    if not overruled:
        return sources
    own = find_sources(data.train, format=data.format, caller="train", quiet=True)
    suffixes = {format_suffix(source.path) for source in own}
    freed = {source for source in overruled if format_suffix(source.path) not in suffixes}
    return [replace(x, kind=format_of(x.path) or x.kind) if x in freed else x for x in sources]


def _questions(row: Mapping[str, Any]) -> Iterator[str]:
    for field, value in row.items():
        if field in _ASKING and isinstance(value, Mapping):
            yield from _questions(value)
        # One word, such as COPA's "cause", is a label.
        elif field in _ASKING and isinstance(value, str) and not value.isalpha():
            yield value.strip().removeprefix("Question: ").removesuffix("\nAnswer:")


def _text_field(source: Source, data: DataConfig) -> str:
    """The run's, unless it names the parts of an answer, or the file has `text` in its place."""
    if data.field == DEFAULT_FIELD or source.kind not in HAVE_FIELDS:
        return DEFAULT_FIELD
    row = _first_row(source, (data.field, DEFAULT_FIELD))
    if data.field in row:
        return DEFAULT_FIELD if isinstance(row[data.field], list) else data.field
    return DEFAULT_FIELD if row or "," in data.field else data.field


def _answer_fields(source: Source, data: DataConfig) -> str:
    """The run's, if the file has them as a chat or as a prompt and an answer. Or the usual ones."""
    if data.field == DEFAULT_FIELD or source.kind not in HAVE_FIELDS:
        return DEFAULT_FIELD
    names = [name.strip() for name in data.field.split(",")]
    row = _first_row(source, names)
    if len(names) == 1:
        return data.field if _is_chat(row.get(names[0])) else DEFAULT_FIELD
    return data.field if row.keys() == set(names) else DEFAULT_FIELD


def _first_row(source: Source, wanted: Sequence[str]) -> dict[str, Any]:
    rows = read_records(source, lambda names: [name for name in wanted if name in names])
    return next((dict(row) for _, row in rows), {})


def _is_chat(value: Any) -> bool:
    """A table's cell holds it as JSON."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return "".join(value.split()).startswith('[{"')
    return isinstance(value, list)


def task_sources(task: str, name: str, for_examples: bool = False) -> list[Source]:
    """A file, a glob of shards, or one split of a dataset: a held-out one, or the examples'."""
    finder = Finder("examples" if for_examples else "scoring", keep=partial(_data_files, task))
    sources = finder.find_all(_request_files(name) if task == "olmes" else [name])
    # A folder may hold variants of a benchmark, such as ARC's two parts, which must not be mixed.
    variants = {(x.path.parent, _SHARD_NUMBER.sub("", x.path.name)) for x in sources}
    is_matched = is_glob(name) and {x.path for x in sources} <= {*matching(as_path(name))}
    require(
        len(variants) == 1 or task in ("math", "olmes") or is_matched,
        f"{name} is a folder. Give '{task}' one file from it, such as: "
        f"{listing([source.name for source in sources])}.",
    )
    for source in sources:
        require(not source.is_tokenized, f"{source} holds tokens, and '{task}' needs rows.")
    return [replace(x, kind="jsonl") if x.kind == "text" else x for x in sources]


def training_split_of(task: str, name: str) -> str | None:
    return Finder("examples", keep=partial(_data_files, task)).training_split_beside(name)


def _data_files(task: str, files: list[Path]) -> list[Path]:
    """Publishers add notes and labels, and CSV copies that lack the choices."""
    data = [file for file in files if format_of(file) in _NESTED]
    if all(file.name in SAVED_RECORDS for file in data):
        data = [file for file in files if format_of(file) in ("csv", "tsv")]
    require(data, f"The folder for '{task}' holds no JSON, Parquet, Arrow, CSV or TSV file.")
    # MATH's card makes a subset of each subject, and all are read.
    return data + [file for file in files if file.name == CARD and task != "math"]


def _request_files(name: str) -> list[str]:
    """Each of OLMES's is a benchmark of its own, whatever split its path names."""
    folder, split = without_split(name)
    require(
        not name.startswith(HUB),
        "OLMES request files cannot be read from the hub. Download the request files of "
        f"{name}, and give their local path.",
    )
    require(not split, f"Request files have no splits. Name {folder} without @{split}.")
    path = as_path(name)
    if path.is_dir():
        named = (file for file in sorted(path.rglob("*requests*")) if file.is_file())
        files = [x for x in named if format_of(x) in _NESTED and not is_system_file(x, path)]
        require(files, f"The folder {path} holds no requests.jsonl file for 'olmes'.")
    else:
        files = [] if path.exists() else [file for file in matching(path) if file.is_file()]
    return [*map(str, files)] or [name]
