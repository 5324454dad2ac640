"""A start token is in training if it is in prompts."""

import json
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import loopjax
from loopjax.data import tokenizing
from loopjax.data.config import DataConfig
from loopjax.data.documents import Piece
from loopjax.data.tokenizer import Tokenizer
from loopjax.tasks.text import TextData

pytestmark = pytest.mark.interpreted

LLAMA = str(Path(__file__).parents[1] / "pretrained" / "folders" / "llama3")
START, END = 264, 266


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(LLAMA)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corpus(name, texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return name


def numbers(seed, count=8, length=5):
    return [
        "".join(random.Random(f"{seed} {n}").choices("0123456789", k=length)) for n in range(count)
    ]


def earlier_store(source, tokenizer):
    """As they were prepared before documents had a start token."""
    store = loopjax.prepare(source, f"{source}.store", tokenizer=tokenizer.without_start())
    tokenizer.save(store.folder)
    return str(store.folder)


def read(given=None, **settings):
    config = DataConfig(**({"tokenizer": LLAMA} | settings))
    return TextData(config, length=16, batch_size=8, seed=0, cache=Path("run/d"), tokenizer=given)


def scored(task):
    """Each input and target of validation that has a loss."""
    return [
        (int(batch["inputs"][place]), int(batch["targets"][place]))
        for batch in task.validation_batches(2)
        for place in zip(*np.nonzero(batch["weights"]), strict=True)
    ]


@pytest.mark.parametrize("special_tokens", [False, True])
def test_a_document_has_one_start_token_however_it_is_cut(special_tokens, tokenizer):
    long = "12 " * 400
    pieces = [Piece(long[:500], False), Piece(long[500:], True), Piece("<s>3", True)]
    with mock.patch.multiple(tokenizing, SPAN_CHARACTERS=200, _BATCH_CHARACTERS=300):
        blocks = list(tokenizing.encode_pieces(pieces, tokenizer, special_tokens, workers=3))
    second = b"3" if special_tokens else b"<s>3"
    expected = [START, *long.encode(), END, START, *second, END]
    assert np.concatenate([ids for ids, _ in blocks]).tolist() == expected


@pytest.mark.parametrize("is_earlier", [False, True])
def test_validation_reads_a_document_as_a_scored_text_is_read(is_earlier, tokenizer):
    valid = corpus("v.jsonl", ["12", "3"])
    valid = earlier_store(valid, tokenizer) if is_earlier else valid
    task = read(train=corpus("t.jsonl", numbers(0)), valid=valid)
    assert task.tokenizer.first_token == START
    assert scored(task) == [(START, 49), (49, 50), (50, END), (START, 51), (51, END)]


def test_a_masked_document_begins_as_a_prompt_does():
    batch = read(train=corpus("t.jsonl", numbers(0, 30)), mask_documents=True).batch(0)
    opens = batch["inputs"][:, 1:] == START
    assert opens.any()
    np.testing.assert_array_equal(batch["positions"][:, 1:] == 0, opens)
    np.testing.assert_array_equal(np.diff(batch["segments"]) == 1, opens)


def test_an_earlier_store_keeps_its_tokens_and_a_new_model_gets_no_start_token(tokenizer):
    train = earlier_store(corpus("t.jsonl", numbers(0)), tokenizer)
    sources = {"train": train, "valid": corpus("v.jsonl", ["12"])}
    new, tuned = read(**sources), read(tokenizer, **sources)
    assert new.fingerprint == tuned.fingerprint and START not in new.batch(0)["inputs"]
    assert scored(new) == scored(tuned) == [(END, 49), (49, 50), (50, END)]
    assert tuned.tokenizer.encode_prompts(["1"])[0].tolist() == [START, 49]
    new.tokenizer.save("saved")
    saved = Tokenizer.load("saved")
    assert (saved.encode_prompts(["1"])[0].tolist(), saved.first_token) == ([49], END)
    assert read(saved, **sources).valid_fingerprint == new.valid_fingerprint


def test_preparing_again_adds_the_start_tokens(tokenizer):
    store = earlier_store(corpus("t.jsonl", ["1"]), tokenizer)
    assert loopjax.prepare("t.jsonl", store, tokenizer=LLAMA).tokens.tolist() == [START, 49, END]


@pytest.mark.parametrize("is_earlier", [False, True])
@pytest.mark.parametrize("length", [20, 300])
def test_a_held_out_document_goes_whole_from_training(is_earlier, length, tokenizer):
    held, others = numbers(0, 2, length), numbers(1, 4, length)
    valid = corpus("v.jsonl", held)
    valid = earlier_store(valid, tokenizer) if is_earlier else valid
    task = read(train=corpus("t.jsonl", [held[1], *others[:2], held[0], *others[2:]]), valid=valid)
    [stream] = task._streams
    expected = [index for text in others for index in (START, *text.encode(), END)]
    assert stream.read(0, len(stream)).tolist() == expected


def test_a_start_token_that_no_file_names_opens_scored_texts_too():
    shutil.copy(Path(LLAMA, "tokenizer.json"), "alone.json")
    read(train=corpus("t.jsonl", numbers(0, 30)), tokenizer="alone.json").tokenizer.save("saved")
    assert Tokenizer.load("saved").first_token == START


def test_a_named_token_that_training_never_shows_opens_no_scored_text():
    shutil.copytree(LLAMA, "named")
    spec = json.loads(Path("named/tokenizer.json").read_text())
    Path("named/tokenizer.json").write_text(json.dumps(spec | {"post_processor": None}))
    assert Tokenizer.load("named").first_token == START
    task = read(train=corpus("t.jsonl", numbers(0, 30)), tokenizer="named")
    assert task.tokenizer.first_token == scored(task)[0][0] == END


def test_a_run_that_began_without_start_tokens_goes_on_without(tokenizer, small_run):
    settings = small_run | {
        "data.train": corpus("a.jsonl", numbers(0, 200)),
        "data.tokenizer": LLAMA,
    }
    with mock.patch.object(Tokenizer, "start_tokens", []):
        loopjax.train("lm:smoke", "run", settings | {"train.checkpoint_every": 5})
    tokenizer.save("run")
    record = json.loads(Path("run/config.json").read_text())
    digests = {"data_fingerprint": record["inputs"]["data.train"]}
    old = {"format": record["format"], "version": 2, "config": record["config"], **digests}
    Path("run/config.json").write_text(json.dumps(old))
    losses = [row["loss"] for row in loopjax.read_metrics("run")]
    shutil.rmtree("run/checkpoints/10")
    model = loopjax.train(workdir="run")
    assert [row["loss"] for row in loopjax.read_metrics("run")] == losses
    assert model.tokenizer.encode_prompts(["1"])[0][0] == START
