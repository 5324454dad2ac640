"""The forms in which preferences and prompts are saved."""

import json

import pytest

from loopjax.data.pairs import read_pairs
from loopjax.data.prompts import read_prompts
from loopjax.data.sources import find_sources
from loopjax.errors import UserError

ASKED, GOOD, BAD = (
    [{"role": role, "content": text}]
    for role, text in (("user", "Why so?"), ("assistant", " Rain."), ("assistant", " No."))
)


def sources(tmp_path, *rows):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return find_sources([str(tmp_path / "a.jsonl")], validation=False, caller="train")


def texts(example):
    return [message["content"] for message in example.messages]


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"prompt": "Why so?", "chosen": " Rain.", "rejected": " No."}, "text"),
        ({"Question": "Why so?", "Chosen": " Rain.", "Rejected": " No."}, "text"),
        ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, "text"),
        ({"chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "text"),
        ({"prompt": "Why so?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "text"),
        ({"chosen": "Why so? Rain.", "rejected": "Why so? No."}, "text"),
        ({"q": "Why so?", "a": " Rain.", "b": " No."}, "q,a,b"),
    ],
)
def test_every_form_gives_the_same_pair(row, fields, tmp_path):
    left_out = set()
    [pair] = read_pairs(sources(tmp_path, row | {"score": 1}), fields, left_out, False)
    assert (texts(pair), texts(pair.rejected)) == (["Why so?", " Rain."], ["Why so?", " No."])
    assert left_out == {"score"}


def test_a_tie_is_skipped_and_counted(tmp_path, caplog):
    rows = ({"prompt": "Why?", "chosen": "Rain.", "rejected": text} for text in ("Rain.", "No."))
    with caplog.at_level("INFO", "loopjax"):
        assert len(list(read_pairs(sources(tmp_path, *rows), "text", set(), False))) == 1
    assert "Skipped 1 row whose two answers are the same" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Why?", "answer": "Rain."}, "no `chosen` and `rejected`"),
        ({"prompt": "Why?", "chosen": "Rain."}, "no 'rejected'"),
        ({"chosen": ASKED + GOOD, "rejected": BAD}, "Write both in the same way"),
        ({"prompt": "How?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "two prompts"),
        ({"chosen": "Why so? Rain.", "rejected": "Why so? No."}, "cannot tell the question"),
        (
            {"chosen": ASKED + GOOD, "rejected": [{"role": "user", "content": "How?"}, *BAD]},
            "first differ at message 1",
        ),
    ],
)
def test_a_row_that_is_no_pair_is_refused(row, message, tmp_path):
    with pytest.raises(UserError, match=message):
        list(read_pairs(sources(tmp_path, row), "text", set(), True))


@pytest.mark.parametrize("row", [{"prompt": "Why so?"}, {"prompt": ASKED}, {"messages": ASKED}])
def test_a_prompt_needs_an_answer_only_if_the_reward_reads_one(row, tmp_path):
    files = sources(tmp_path, row | {"Level": 3})
    [example] = read_prompts(files, "text", set(), needs_answer=False, extra=["level"])
    assert texts(example)[0] == "Why so?" and example.fields == {"level": 3}
    with pytest.raises(UserError, match="no 'answer' to compare"):
        list(read_prompts(files, "text", set(), needs_answer=True))
    with pytest.raises(UserError, match="takes 'topic'"):
        list(read_prompts(files, "text", set(), needs_answer=False, extra=["topic"]))
