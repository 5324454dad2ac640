import json

import numpy as np
import pytest

import loopjax
from loopjax import UserError
from loopjax.data.config import DataConfig
from loopjax.tasks.order import Order
from loopjax.tasks.text_and_answers import TextAndAnswers


def test_weights_follow_their_schedule_and_no_row_comes_twice():
    later = ((10, (0, 1, 1)), (20, (1, 0, 3)))
    order = Order(DataConfig("a,b,c", weights=(3, 1, 0), later_weights=later), batch_size=4)
    places = [order[row] for row in range(120)]
    counts = [np.bincount([x.source for x in places[n : n + 40]], minlength=3) for n in (0, 40, 80)]
    assert np.array(counts).tolist() == [[30, 10, 0], [0, 20, 20], [10, 0, 30]]
    for source, total in enumerate(order.read_before(120)):
        assert [x.row for x in places if x.source == source] == list(range(total))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"later_weights": ((5, (1, 1)),)}, "data.weights needs one weight"),
        ({"weights": (1, 1), "later_weights": ((5, (1,)),)}, "later_weights needs one weight"),
        ({"weights": (1, 0)}, "would never be read"),
        ({"weights": (1, 1), "later_weights": ((5, (0, 0)),)}, "greater than 0"),
        ({"weights": (1, 1), "later_weights": ((5, (1, 2)), (5, (2, 1)))}, "must rise"),
        ({"weights": (1, 1), "answers": "c"}, "and one for data.answers"),
    ],
)
def test_a_mixture_that_has_no_meaning_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        DataConfig("a,b", **keys)


@pytest.fixture
def sums(tmp_path):
    rows = ({"prompt": f"{n}+1=", "completion": f"#{n + 1}"} for n in range(200))
    (path := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_answers_fill_their_share_of_rows_with_a_loss_on_the_answers_alone(corpus, sums, tmp_path):
    config = DataConfig(str(corpus), weights=(3, 1), answers=sums)
    sizes = {"length": 16, "batch_size": 8, "seed": 0, "cache": tmp_path / "cache"}
    task = TextAndAnswers(config, drops_long=False, **sizes)
    batch = task.batch(0)
    is_text = batch["weights"].all(1)
    assert is_text.sum() == 6 and (batch["segments"][is_text] == 1).all()
    scored = batch["targets"][~is_text][batch["weights"][~is_text] > 0]
    assert set(scored[scored < 256]) <= set(b"#0123456789")

    batches = list(task.validation_batches(4))
    weights = [
        sum((b["weights"].sum(1) * b[f"sources/{name}"]).sum() for b in batches)
        for name in ("text", "answers")
    ]
    assert weights[0] == pytest.approx(3 * weights[1])


@pytest.mark.interpreted
def test_a_run_on_text_and_answers_validates_on_both(small_run, sums, tmp_path):
    keys = {"data.answers": sums, "data.weights": "1,0", "data.later_weights": "((1,(1,1)),)"}
    loopjax.train("lm:smoke", tmp_path / "run", small_run | keys | {"train.steps": 2})
    last = loopjax.read_metrics(tmp_path / "run")[-1]
    text, answers = (last[f"valid/sources/{name}/loss"] for name in ("text", "answers"))
    assert last["valid/loss"] == pytest.approx(0.75 * text + 0.25 * answers, rel=1e-5)
