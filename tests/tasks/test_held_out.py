"""What is scored is never trained on, for text and for answers."""

import dataclasses
import gzip
import json
import logging
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopjax
from loopjax.config.run import parse_config
from loopjax.data import copies
from loopjax.data.config import DataConfig
from loopjax.data.scored import read_scored
from loopjax.data.sources import find_sources
from loopjax.data.stream import merged, without
from loopjax.errors import UserError
from loopjax.runs.folder import RunFolder
from loopjax.studies.definition import Run
from loopjax.studies.same_inputs import require_not_trained_on
from loopjax.tasks.answers import AnswerData
from loopjax.tasks.mixture import quotas, short_names
from loopjax.tasks.text import TextData
from loopjax.training.tasks import make_task


def words(letters, size, seed=0, breaks=" " * 5 + "\n"):
    draws, text = random.Random(seed), ""
    while len(text) < size:
        text += "".join(draws.choices(letters, k=draws.randint(3, 8))) + draws.choice(breaks)
    return text[: size - 1] + letters[0]


OWN, MORE, HELD = words("abcdef", 3000), words("ghijkl", 3000), words("UVWXYZ", 3000)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "loopjax")


def write(name, content):
    if not isinstance(content, str):
        rows = ({"text": row} if isinstance(row, str) else row for row in content)
        content = "".join(json.dumps(row) + "\n" for row in rows)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(content, newline="")
    return name


def text(train, *, tasks=(), given=None, read_only=False, for_search=False, **keys):
    config = DataConfig(train, **keys)
    options = {"tokenizer": given, "read_only": read_only, "for_search": for_search}
    sizes = {"length": 8, "batch_size": 4, "seed": 0}
    return TextData(config, **sizes, cache="run/data", scored=read_scored(tasks, config), **options)


def trained(data):
    return "".join(data.tokenizer.decode(own.read(0, len(own))) for own in data._streams)


def validated(data):
    targets = (batch["targets"][batch["weights"] > 0] for batch in data.validation_batches(3))
    return data.tokenizer.decode(np.concatenate(list(targets)))


def test_a_held_out_file_is_known_by_its_content(caplog):
    own, valid = write("own.txt", OWN), write("valid.txt", HELD)
    Path("copy.txt.gz").write_bytes(gzip.compress(HELD.replace("\n", "\r\n").encode()))
    loopjax.prepare(valid, "store")
    np.array([*HELD.encode()], "<u2").tofile("copy.bin")
    for copy in (valid, "copy.txt.gz", "store", "copy.bin", write("rows.jsonl", [HELD])):
        assert trained(text((own, copy), valid=valid)) == OWN
        assert trained(text((copy, own), tasks=[f"text={valid}"], valid=write("a.txt", "?"))) == OWN
    assert "Leaving out 3,001 tokens of data.train, in 1 place" in caplog.text
    assert "Leaving out 3,000 tokens" in caplog.text
    with pytest.raises(UserError, match=r"has 0 tokens.*never trained on"):
        text("store", valid=valid)


@pytest.mark.parametrize("size", [70, 300, 3000])
@pytest.mark.parametrize("breaks", [" ", "   \n"])
def test_a_file_is_cut_out_of_one_that_it_was_joined_to(size, breaks, monkeypatch):
    monkeypatch.setattr(copies, "_BLOCK", 1000)
    held = words("UVWXYZ", size, breaks=breaks)
    data = text(write("all.txt", OWN + held + MORE), valid=write("valid.txt", held + "\n"))
    assert trained(data) == OWN + MORE


def test_part_of_a_held_out_text_is_found_to_its_ends():
    held = words("UVWXYZ", 6000, breaks=" ")
    data = text(write("all.txt", OWN + held[777:2900] + MORE), valid=write("valid.txt", held))
    assert trained(data) == OWN + MORE


@pytest.mark.parametrize("size", [6, 40, 300])
@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300"])
def test_shared_rows_are_left_out_whole(size, tokenizer):
    own, held = ([words(x, size, n) for n in range(30)] for x in ("abcdef", "UVWXYZ"))
    keys = {"valid": write("valid.jsonl", held), "tokenizer": tokenizer}
    data = text(write("train.jsonl", [*own[:9], held[4], *own[9:]]), **keys)
    clean = text(write("clean.jsonl", own), **keys)
    assert data.tokenizer == clean.tokenizer and data.fingerprint != clean.fingerprint
    np.testing.assert_equal(data.batch(5), clean.batch(5))


def test_lines_that_were_drawn_from_the_training_file_are_left_out():
    lines = [f"line number {n} of the file" for n in range(200)]
    data = text(write("a.txt", "\n".join(lines)), valid=write("b.txt", "\n".join(lines[::-7])))
    assert set(trained(data).splitlines()) - {""} == set(lines) - set(lines[::-7])


@pytest.mark.parametrize("separator", ["", "\n"])
def test_headings_and_phrases_that_recur_are_no_overlap(separator):
    def article(letters):
        paragraphs = (words(letters, 400, n, breaks=" ") for n in range(9))
        return "\n = = Early life and career = = \n".join(paragraphs)

    train, valid = write("a.txt", article("abc")), write("b.txt", article("XYZ"))
    assert trained(text(train, valid=valid, separator=separator)).count("Early life") == 8
    assert len(trained(text(write("c.txt", "one two\n" * 1000)))) == 7600


def test_wikitext_shares_nothing_between_its_splits(public_data, caplog):
    train, valid, test = (
        str(public_data / f"text/wikitext-2/wiki.{split}.tokens")
        for split in ("train", "valid", "test")
    )
    text(train, valid=valid, tasks=[f"text={test}"])
    assert "Leaving out" not in caplog.text


def test_copies_of_the_automatically_held_out_text_are_left_out():
    twice = text((write("a.txt", OWN), "a.txt"))
    assert trained(twice) == 2 * OWN[:2850]
    doubled = text(write("b.txt", OWN + OWN))
    assert validated(doubled) == OWN[-300:] and trained(doubled) == 2 * OWN[:-300]
    rows = [words("abcdef", 40, n) for n in range(30)]
    data = text(write("c.jsonl", rows * 2))
    assert validated(data).endswith("".join(rows[-3:]))
    assert trained(data) == 2 * "".join(rows[:-3])


def test_the_search_for_copies_is_made_once_and_other_hosts_read_its_result(monkeypatch):
    keys = {"train": write("all.txt", OWN + HELD), "valid": write("valid.txt", HELD)}
    first = text(**keys)
    monkeypatch.delattr(copies.CopyFinder, "copies_in")
    for read_only in (False, True):
        again = text(**keys, read_only=read_only)
        assert again.fingerprint == first.fingerprint and trained(again) == OWN


def test_a_benchmarks_questions_are_left_out_with_their_answers():
    asked = ["HOW DO YOU OPEN A JAR THAT IS STUCK FAST?", "WHY IS IT SO?"]
    piqa = write("piqa.jsonl", [{"goal": x, "sol1": "A", "sol2": "B", "label": 0} for x in asked])
    sums = write("sums.jsonl", [{"prompt": "12+30=", "answer": "42"}])
    rows = [OWN, f"Q: {asked[0]} A: TWIST IT.", asked[1], f"{MORE}\n12+30=42\n"]
    keys = {"valid": write("valid.txt", "?"), "tasks": [f"piqa={piqa}", f"answers={sums}"]}
    assert trained(text(write("train.jsonl", rows), **keys)) == f"{OWN}{MORE}\n\n"


def test_a_glob_gives_one_split_and_a_named_file_is_taken_as_meant():
    for split, content in (("train", OWN), ("valid", MORE), ("test", HELD)):
        write(f"wiki.{split}.tokens", content)
        write(f"{split}/0.txt", content)
    for pattern in ("wiki.*.tokens", "*/0.txt"):
        data = text(pattern, valid=pattern)
        assert (trained(data), validated(data)) == (OWN, MORE)
        assert len(loopjax.prepare(pattern, "store")) == len(OWN) + 1
    assert trained(text("wiki.test.tokens", valid="wiki.valid.tokens")) == HELD
    with pytest.raises(UserError, match="none is for training"):
        find_sources("wiki.?[ae]*.tokens", caller="train")


@pytest.mark.parametrize("train", ["d/big.txt,d/mine.txt", "d", "d/*.txt", "store"])
def test_every_source_is_validated_and_a_small_one_is_trained_on(train):
    write("d/big.txt", OWN + MORE)
    write("d/mine.txt", HELD[:200])
    loopjax.prepare("d", "store")
    data = text(train)
    assert trained(data) == (OWN + MORE)[:5700] + HELD[:190]
    assert sorted(validated(data)) == sorted(MORE[-300:] + HELD[190:200])


def test_every_source_is_validated_under_a_cap_and_weighs_its_share():
    def shares(data):
        batches = list(data.validation_batches(3))
        names = [name for name in batches[0] if name.startswith("sources/")]
        sums = {n: sum(batch["weights"][batch[n]].sum() for batch in batches) for n in names}
        return pytest.approx({name: x / sum(sums.values()) for name, x in sums.items()})

    big, mine = write("big.txt", (OWN + MORE)[:5999]), write("mine.txt", HELD[:199])
    capped = text((big, mine), weights=(1, 3), valid_tokens=20)
    assert shares(capped) == {"sources/big.txt": 0.25, "sources/mine.txt": 0.75}
    assert sorted(validated(capped)) == sorted(MORE[2700:2715] + HELD[190:195])
    by_size = {"sources/big.txt": 30 / 31, "sources/mine.txt": 1 / 31}
    assert shares(text((big, mine), valid_tokens=20)) == by_size
    assert shares(text(write("a.txt", "?" * 20), valid=(big, mine), valid_tokens=20)) == by_size

    for name, own in (("a", OWN), ("b", MORE)):
        write(f"{name}/train.txt", own)
        write(f"{name}/valid.txt", name * 9)
    mixed = text("a,b", valid="b,a", weights=(1, 3))
    assert shares(mixed) == {"sources/a": 0.25, "sources/b": 0.75}


@pytest.mark.slow
def test_the_validation_loss_is_the_mixtures(small_run):
    sources = write("a.txt", OWN), write("valid", HELD[:900])
    keys = {"data.train": sources, "data.weights": (1, 3), "train.steps": 1}
    model = loopjax.train("lm:smoke", "run", small_run | keys | {"data.valid_tokens": 32})
    last = loopjax.read_metrics("run")[-1]
    first, second = (last[f"valid/sources/{name}/loss"] for name in sources)
    assert last["valid/loss"] == pytest.approx(0.25 * first + 0.75 * second)
    ids = np.array([256, *HELD[855:863].encode()])
    logits = np.asarray(model(ids[None, :-1]).logits[0], np.float64)
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(8), ids[1:]]
    assert second == pytest.approx(losses.mean(), 1e-4)


def test_sources_have_short_names_that_differ():
    assert short_names(["/home/me/web/*.parquet", "gs://b/code@train"]) == ["web", "code@train"]
    assert short_names(["/x/a/train.txt", "/x/b/train.txt"]) == ["a_train.txt", "b_train.txt"]
    assert len(set(short_names(["a.txt", "a.txt"]))) == 2


@given(st.lists(st.integers(1, 500), min_size=1, max_size=6), st.integers(6, 900))
def test_quotas_fill_the_cap_and_leave_no_source_out(sizes, cap):
    shares = quotas(sizes, cap)
    assert sum(shares) == min(cap, sum(sizes))
    assert all(0 < share <= size for share, size in zip(shares, sizes, strict=True))


SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)).map(sorted).map(tuple))


@given(SPANS, SPANS)
def test_spans_subtract_as_sets_do(spans, cuts):
    def members(spans):
        return [place for span in spans for place in range(*span)]

    left = members(without(merged(spans), merged(cuts)))
    assert left == sorted({*members(spans)} - {*members(cuts)})


def learnt_letters(data):
    merges = [data.tokenizer.decode([index]) for index in range(256, data.tokenizer.vocab_size)]
    return set("".join(merges)) - set(" \n")


def test_a_learnt_tokenizer_sees_no_held_out_text():
    def ending(name, own):
        return write(name, own + " ZZZZ" * 12)

    keys = {"tokenizer": "bpe:400"}
    assert "Z" in learnt_letters(text(ending("a.txt", OWN), valid=write("v.txt", HELD), **keys))
    loopjax.prepare("a.txt", "store", **keys)
    several = "a.txt", ending("b.txt", MORE)
    for data in (text("a.txt", **keys), text("store"), text(several, **keys)):
        assert "Z" not in trained(data) and "Z" not in learnt_letters(data)
    joined = text(write("all.txt", HELD + "\n" + OWN), valid="v.txt", **keys)
    assert learnt_letters(joined) == set("abcdef")


def test_a_store_whose_tokenizer_was_learnt_from_held_out_text_is_refused():
    write("valid.txt", HELD)
    store = loopjax.prepare(["valid.txt", write("own.txt", OWN)], "store", tokenizer="bpe:300")
    for train, valid in (("store", "valid.txt"), (write("more.txt", MORE), "store")):
        with pytest.raises(UserError, match="store was learnt from text that this run scores"):
            text(train, valid=valid)
    assert trained(text("store", valid="valid.txt", given=store.tokenizer)) == OWN


def test_a_search_validates_on_text_that_is_neither_trained_on_nor_reported():
    search = text(write("a.txt", OWN), for_search=True)
    assert validated(search) == OWN[2707:2850] and trained(search) == OWN[:2707]
    search = text(write("b.txt", OWN + HELD), valid=write("valid.txt", HELD), for_search=True)
    assert validated(search) == OWN[2850:] and trained(search) == OWN[:2850]


def test_a_study_is_refused_if_it_would_measure_what_it_trains_on():
    config = loopjax.load_config("lm:smoke", {"data.train": write("a.txt", HELD + OWN)})

    def check(content):
        options = {"tasks": f"text={write('test.txt', content)}"}
        require_not_trained_on(Run("plain", 0, config, options, Path("run")))

    check(MORE)
    with pytest.raises(UserError, match=r"scored by measure\.tasks \(text=test.txt\)"):
        check(HELD)


def pairs(name, numbers, answer="x"):
    return write(name, [{"prompt": f"{n:03}=", "answer": answer} for n in numbers])


def answers(train, *, tasks=(), for_search=False, length=5, **keys):
    config = DataConfig(train, **keys)
    options = {"scored": read_scored(tasks, config), "for_search": for_search}
    return AnswerData(config, length=length, batch_size=1, seed=0, **options)


def numbers(data):
    """Those that are trained on, and those that are validated on."""
    sides = map(data.batch, range(len(data._rows))), data.validation_batches(1)
    return tuple({int(bytes(batch["inputs"][0, :3].tolist())) for batch in own} for own in sides)


def test_a_held_out_prompt_is_not_trained_on_whatever_its_answer(caplog):
    train, valid = pairs("train.jsonl", range(10)), pairs("valid.jsonl", range(7, 12), "y")
    data = answers(train, valid=valid, tasks=[f"answers={pairs('test.jsonl', [0])}"])
    assert numbers(data) == (set(range(1, 7)), set(range(7, 12)))
    assert "Leaving out 4 of the 10 training examples" in caplog.text
    with pytest.raises(UserError, match="none is left to train on"):
        answers(train, valid=train)


def test_a_benchmarks_question_is_not_trained_on_in_another_wording():
    question = "Ann has three apples and buys two. How many has she?"
    test = write("gsm8k.jsonl", [{"question": question, "answer": "#### 5"}])
    rows = [{"prompt": f"Solve this. {x}", "answer": "5"} for x in (question, "2+3")]
    keys = {"length": 99, "valid": pairs("valid.jsonl", [1])}
    data = answers(write("a.jsonl", rows), tasks=[f"gsm8k_answers={test}"], **keys)
    assert data.fingerprint == answers(write("b.jsonl", rows[1:]), **keys).fingerprint


def test_chats_that_share_only_a_greeting_are_no_overlap():
    def chats(name, *questions):
        turns = [("Hi", "Hello", question, "Yes") for question in questions]
        roles = ("user", "assistant") * 2
        rows = [[{"role": r, "content": x} for r, x in zip(roles, t, strict=True)] for t in turns]
        return write(name, [{"messages": row} for row in rows])

    tokenizer = str(Path(__file__).parents[1] / "pretrained/folders/llama3")
    keys = {"valid": chats("valid.jsonl", "Why?"), "tokenizer": tokenizer, "length": 200}
    data = answers(chats("a.jsonl", "How?", "Why?"), **keys)
    assert data.fingerprint == answers(chats("b.jsonl", "How?"), **keys).fingerprint


def test_every_source_of_answers_is_trained_on_and_validated():
    sources = pairs("big.jsonl", range(200)), pairs("mine.jsonl", range(900, 903))
    for side in numbers(answers(sources, valid_tokens=12)):
        assert min(side) < 200 and max(side) >= 900
    assert numbers(answers(pairs("a.jsonl", [500]), valid=sources, valid_tokens=12))[1] >= {0, 900}


def test_a_search_validates_on_answers_that_are_neither_trained_on_nor_reported():
    path = pairs("a.jsonl", range(100))
    (train, reported), (fewer, apart) = (
        numbers(answers(path, for_search=x)) for x in (False, True)
    )
    assert len(reported) == 5 and len(apart) == 4 and fewer == train - apart and apart < train


def test_held_out_answers_that_are_too_long_are_counted_in_each_batch():
    rows = [{"prompt": "111=", "answer": "x" * size} for size in (1, 9, 9)]
    train = pairs("a.jsonl", [1])
    [batch] = answers(train, valid=write("valid.jsonl", rows)).validation_batches(1)
    assert batch["too_long"] == 2
    with pytest.raises(UserError, match=r"All the examples of long\.jsonl are longer"):
        answers(train, valid=(pairs("b.jsonl", [2]), write("long.jsonl", rows[1:])))


class Own(loopjax.Task):
    def __init__(self, batch_size, seed, tokenizer=None):
        self.tokenizer = tokenizer

    def validation_batches(self, batch_size):
        return ()


def own_task(keys, chosen=()):
    config = parse_config(loopjax.load_config("lm:smoke", {"task.kind": Own} | keys))
    config = dataclasses.replace(config, chosen=frozenset(chosen))
    return make_task(config, RunFolder("run"), None)[1]


def test_a_task_of_ones_own_must_say_what_a_search_validates_on():
    with pytest.raises(UserError, match="Give it a method validate_apart"):
        own_task({"train.for_search": True})


@pytest.mark.parametrize(
    "keys",
    [
        {"data.tokenizer": "bpe:300"},
        {"data.tokenizer": "bytes", "model.vocab_size": 10},
        {"data.tokenizer": "bytes", "task.tokenizer": "its own", "model.vocab_size": 300},
    ],
)
def test_a_tokenizer_that_cannot_apply_is_refused_if_the_user_set_it(keys):
    assert own_task(keys).tokenizer == keys.get("task.tokenizer")
    with pytest.raises(UserError, match=f"data.tokenizer={keys['data.tokenizer']} "):
        own_task(keys, chosen=keys)
